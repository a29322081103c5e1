"""Buffers that are no plain NumPy arrays: their lengths, their datatypes, and their data."""

import ctypes
import functools
import math
import threading
from typing import Any

import numpy as np
from mpi4py import MPI

_CPU = 1
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}  # By DLPack's codes.
_VERSIONED_HEAD = 32  # Bytes before the tensor, from DLPack 1.0 on.
_repacking = threading.Lock()
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of DLPack's ``DLTensor``."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


def examine(memory: Any, datatype: MPI.Datatype | str | None) -> tuple[MPI.Datatype | str, int]:
    """The datatype, which is mpi4py's choice unless it is given, and the length in bytes."""
    if memory is None or memory is MPI.BOTTOM:
        return datatype or MPI.DATATYPE_NULL, 0
    code, nbytes = _read(memory)
    if datatype is not None:
        return datatype, nbytes
    raw = code == "B" and not isinstance(memory, np.ndarray)  # As of bytes and bytearray.
    return MPI.BYTE if raw else MPI.Datatype.fromcode(code), nbytes


def repack(
    memory: Any, count: int, skipped: int, datatype: int, packed: bytearray, packs: bool
) -> None:
    """Has MPI copy a buffer's elements to ``packed``, or back."""
    ends: tuple[Any, Any] = (
        [memory, count, skipped, MPI.Datatype.fromhandle(datatype)],
        [packed, MPI.PACKED],
    )
    source, target = ends if packs else ends[::-1]
    with _repacking:
        _alone().Sendrecv(source, 0, 0, target)


@functools.cache
def _alone() -> MPI.Intracomm:
    """Unlike a duplicate, it calls none of the program's functions that copy attributes."""
    alone: Any = MPI.COMM_SELF.Split()
    return alone  # type: ignore[no-any-return]


def _read(memory: Any) -> tuple[str, int]:
    try:
        with memoryview(memory) as view:
            return view.format.lstrip("@<" if np.little_endian else "@>"), view.nbytes
    except (TypeError, ValueError, BufferError):
        interface = getattr(memory, "__cuda_array_interface__", None)
    if interface is None:
        return _read_dlpack(memory)
    dtype = np.dtype(interface["typestr"])
    return dtype.char, dtype.itemsize * math.prod(interface["shape"])


def _read_dlpack(memory: Any) -> tuple[str, int]:
    unsynchronised = {} if memory.__dlpack_device__()[0] == _CPU else {"stream": -1}
    try:
        capsule = memory.__dlpack__(max_version=(1, 0), **unsynchronised)
    except TypeError:
        capsule = memory.__dlpack__(**unsynchronised)
    try:
        address = _pointer_in(capsule, b"dltensor_versioned") + _VERSIONED_HEAD
    except ValueError:
        address = _pointer_in(capsule, b"dltensor")
    tensor = _Tensor.from_address(address)
    kind, itemsize = _KINDS.get(tensor.code), (tensor.bits * tensor.lanes + 7) // 8
    if tensor.lanes != 1:
        kind = "c" if (kind, tensor.lanes) == ("f", 2) else None
    nbytes = itemsize * math.prod(tensor.shape[axis] for axis in range(tensor.ndim))
    return np.dtype(f"{kind}{itemsize}").char if kind else "B", nbytes
