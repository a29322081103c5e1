"""Reads samples from a .npy file, of either memory order, without mapping or loading it."""

import contextlib
import io
import math
import shutil
import tempfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from mpicoll import strided
from mpicoll.io._readers.reader import Piece, Share, Variable
from mpicoll.io._readers.source import Source

MAGIC = np.lib.format.MAGIC_PREFIX

# In bytes: the rows of a Fortran-ordered file that are held at once, the longest read that is only
# partly kept, and the widest gap that is cheaper to read than to skip.
_WINDOW = 16 << 20
_SPAN = 1 << 20
_GAP = 16 << 10

_Bytes = NDArray[np.uint8]
_Fill = Callable[[int, _Bytes], None]  # fills a flat array from an offset in the data


class NpyReader:
    def __init__(
        self, variable: Variable, share: Share, source: Source, files: contextlib.ExitStack
    ) -> None:
        self.variable, self._share = variable, share
        self._shape, fortran, self._stored = _read_header(variable.path, source.stream)
        self._dtype = _result_dtype(variable, self._stored)
        self._samples = _count_samples(variable, self._shape)
        self.length: int | None = self._samples
        self._data = _Data(variable.path, source, self._shape, self._stored)
        self._fill: _Fill = self._data.fill
        if fortran and self._samples and len(self._shape) > 1:
            # Every window takes a little from all over the file.
            if self._data.nbytes > _WINDOW and not source.seeks_fast:
                self._data.copy_to(files.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
            self._fill = _Rows(self._data.fill, self._shape, self._stored.itemsize).fill

    def read(self, start: int, stop: int) -> Piece:
        share, width = self._share, self.variable.size * self._stored.itemsize
        stop = min(stop, self._samples)
        first, count = share.among(start), share.among(stop) - share.among(start)
        data = np.empty(count * width, np.uint8)
        whole = count - count % share.batch_size
        if whole:
            batches = data[: whole * width].reshape(-1, share.batch_size * width)
            _fill_strided(
                self._fill, share.in_file(first) * width, share.round_size * width, batches
            )
        if whole < count:
            self._fill(share.in_file(first + whole) * width, data[whole * width :])
        if stop == self._samples:
            self._data.check_end()

        stored = data.view(self._stored)
        values, misfit = _convert(stored, self._dtype)
        samples = values.reshape(count, *self.variable.dims)
        if misfit is None:
            return Piece(samples, stop)
        index, within = divmod(misfit, self.variable.size)
        sound = share.in_file(first + index)
        place = np.unravel_index(sound * self.variable.size + within, self._shape)
        message = (
            f"{self.variable.path}, element {[int(i) for i in place]}: {stored[misfit]} does not "
            f"fit {self._dtype}. Pass a dtype that holds it, or None for the file's own."
        )
        return Piece(samples[:index], sound, ValueError(message))

    def ending(self) -> str:
        return f"{self.variable.path}, of shape {self._shape},"


class _Data:
    """The bytes that follow the header, which must be just as many as it says."""

    def __init__(
        self, path: str, source: Source, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._path = path
        self._array = f"the {dtype} array of shape {shape} that its header describes"
        self._stream: io.BufferedIOBase = source.stream
        self._origin = self._stream.tell()
        if source.size is not None and source.size != self._origin + self.nbytes:
            raise self._wrong_size(short=source.size < self._origin + self.nbytes)

    def copy_to(self, scratch: io.BufferedIOBase) -> None:
        """Reads from a copy in ``scratch`` from now on."""
        shutil.copyfileobj(self._stream, scratch, _SPAN)
        self._stream, self._origin = scratch, 0

    def fill(self, offset: int, out: _Bytes) -> None:
        self._stream.seek(self._origin + offset)
        # In spans, because a decompressor reads into a copy.
        for at in range(0, out.size, _SPAN):
            span = out[at : at + _SPAN].data
            if self._stream.readinto(span) != len(span):
                raise self._wrong_size(short=True)

    def check_end(self) -> None:
        """Reading to the very end also makes a decompressor verify its checksum."""
        self._stream.seek(self._origin + self.nbytes)
        if self._stream.read(1):
            raise self._wrong_size(short=False)

    def _wrong_size(self, *, short: bool) -> ValueError:
        if short:
            return ValueError(f"{self._path} is cut short: it ends within {self._array}.")
        return ValueError(f"{self._path} goes on after {self._array}. Save one array per file.")


class _Rows:
    """Presents data in Fortran order as if it were in C order, a window of rows at a time."""

    def __init__(self, fill: _Fill, shape: tuple[int, ...], itemsize: int) -> None:
        self._fill, self._shape, self._itemsize = fill, shape, itemsize
        self._columns = math.prod(shape[1:])
        self._window = np.empty(0, np.uint8)
        self._start = 0

    def fill(self, offset: int, out: _Bytes) -> None:
        while out.size:
            if not 0 <= offset - self._start < self._window.size:
                self._move_to(offset)
            part = self._window[offset - self._start :][: out.size]
            out[: part.size] = part
            offset, out = offset + part.size, out[part.size :]

    def _move_to(self, offset: int) -> None:
        length, itemsize = self._shape[0], self._itemsize
        row_bytes = self._columns * itemsize
        most = max(1, _WINDOW // row_bytes)
        first = offset // row_bytes // most * most
        rows = min(most, length - first)
        self._window = np.empty(rows * row_bytes, np.uint8)
        self._start = first * row_bytes

        columns = np.empty((self._columns, rows * itemsize), np.uint8)
        _fill_strided(self._fill, first * itemsize, length * itemsize, columns)
        shape, element = (rows, *self._shape[1:]), np.dtype((np.void, itemsize))
        strided.copy(
            self._window.view(element).reshape(shape), columns.view(element).reshape(shape[::-1]).T
        )


def _fill_strided(fill: _Fill, offset: int, stride: int, out: _Bytes) -> None:
    """Fills the rows of ``out`` from places that are ``stride`` apart."""
    count, length = out.shape
    if stride == length:
        fill(offset, out.reshape(-1))
    elif stride - length > _GAP or 2 * stride > _SPAN:
        for index, row in enumerate(out):
            fill(offset + index * stride, row)
    else:
        span = np.empty((_SPAN // stride, stride), np.uint8)
        for index in range(0, count, len(span)):
            rows = out[index : index + len(span)]
            fill(offset + index * stride, span.reshape(-1)[: (len(rows) - 1) * stride + length])
            rows[...] = span[: len(rows), :length]


def _read_header(path: str, stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy: Any = np.lib.format
    try:
        major, minor = npy.read_magic(stream)
        # Version 3 differs only in the encoding of field names, and records are not read here.
        if major not in (1, 2, 3):
            raise ValueError(f"version {major}.{minor} is not known")
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran, dtype = read(stream)
        if any(length < 0 for length in shape):
            raise ValueError(f"its shape is {shape}")
    except OSError:
        raise
    except Exception as caught:  # NumPy lets the errors of Python's own tokenizer through.
        raise ValueError(f"{path} has a damaged .npy header: {caught}") from caught
    return shape, fortran, dtype


def _result_dtype(variable: Variable, stored: np.dtype[Any]) -> np.dtype[Any]:
    if stored.kind not in "biufc":
        raise TypeError(f"{variable.path} holds {stored}, not numbers. Save an array of numbers.")
    if variable.dtype is None:
        return stored.newbyteorder("=")
    if stored.kind == "c" and variable.dtype.kind != "c":
        raise TypeError(
            f"{variable.path} holds {stored}, whose imaginary parts {variable.dtype} would lose. "
            "Pass a complex dtype, or None for the file's own."
        )
    return variable.dtype


def _count_samples(variable: Variable, shape: tuple[int, ...]) -> int:
    """A sample is the array's last axes, perhaps flattened or unflattened, or a run of a vector."""
    values, size = math.prod(shape), variable.size
    axes, dims = (tuple(n for n in lengths if n != 1) for lengths in (shape, variable.dims))
    tails = (axes[k:] for k in range(len(axes) + 1))
    if len(axes) > 1 and not any(
        tail == dims or (math.prod(tail) == size and 1 in (len(tail), len(dims))) for tail in tails
    ):
        raise ValueError(
            f"{variable.path} has shape {shape}, whose last axes do not make samples of "
            f"{variable.dims}. For one sample per row, dims is {shape[1:]}."
        )
    if values % size:
        raise ValueError(
            f"{variable.path} has shape {shape}, which leaves {values % size} of the {size} values "
            f"of a last sample of {variable.dims}. Check dims."
        )
    return values // size


def _convert(stored: NDArray[Any], dtype: np.dtype[Any]) -> tuple[NDArray[Any], int | None]:
    """The values as ``dtype``, and the index of the first that more than rounding has changed."""
    with np.errstate(all="ignore"):
        values = stored.astype(dtype, copy=False)
        if np.can_cast(stored.dtype, dtype):
            return values, None
        if dtype.kind in "fc":
            changed = np.isfinite(stored) & ~np.isfinite(values)
        else:
            changed = values != stored
            if stored.dtype.kind == "f" and dtype.kind != "b":
                # A cast that saturates at 2**63 - 1 compares equal to the float 2**63.
                changed |= stored >= np.float64(np.iinfo(dtype).max + 1)
    return values, int(changed.argmax()) if changed.any() else None
