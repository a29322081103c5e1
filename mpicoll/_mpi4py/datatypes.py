"""What MPI's datatypes are made of."""

import contextlib
import functools
from collections import defaultdict
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from mpicoll._base import locations
from mpicoll._core import engine
from mpicoll._diagnosis import reports
from mpicoll._schedule.dtypes import digest
from mpicoll._schedule.ops import reduction

# The predefined ops. For the first, the engine's name and the kinds of dtype for which its result
# is MPI's.
OPS = {
    "SUM": ("sum", "iufc"),
    "PROD": ("prod", "iufc"),
    "MIN": ("min", "iuf"),
    "MAX": ("max", "iuf"),
    "BAND": ("and", "iu"),
    "BOR": ("or", "iu"),
    "BXOR": ("xor", "iu"),
    "LAND": ("and", "b"),
    "LOR": ("or", "b"),
    "LXOR": ("xor", "b"),
    "MINLOC": ("", ""),
    "MAXLOC": ("", ""),
}
_REDUCIBLE = "?bhilqBHILQfdFD"
# They match any other, as programs expect of them.
_UNTYPED = (MPI.BYTE, MPI.PACKED, MPI.CHAR, MPI.WCHAR)
_CONSTANTS = {id(each) for each in vars(MPI).values() if isinstance(each, MPI.Datatype)}

_names: dict[int, str] = {}  # Of the elements that this process has seen.


class Type(NamedTuple):
    size: int
    extent: int
    element: int  # A digest of the basic types in it and their shares, or 0 if it matches any.
    predefined: bool
    dtype: np.dtype[Any] | None
    ops: int
    handle: int
    constant: bool = False  # This very object will always stand for it.


def describe(given: MPI.Datatype | str) -> Type:
    if isinstance(given, str):
        return _describe(MPI.Datatype.fromcode(given))._replace(constant=len(given) == 1)
    if not given:
        raise ValueError("the datatype is null")
    if given.is_predefined:
        return _describe(given)._replace(constant=id(given) in _CONSTANTS)
    known: Type | None = given.Get_attr(_keyval())  # type: ignore[assignment]
    if known is None:
        given.Set_attr(_keyval(), known := _describe(given))
    return known


def spell(nbytes: int, element: int) -> str:
    """``24 bytes of float64``."""
    return f"{nbytes:,} bytes" + (f" of {_names[element]}" if element else "")


def reducer(op: str, dtype: np.dtype[Any]) -> engine.Reducer:
    return reduction("Reduce", op, dtype).reducer


def compare(held: np.dtype[Any], named: MPI.Datatype | str) -> None:
    """Warns if MPI is told to take an array's numbers for others.

    Bytes are storage for anything, complex numbers are pairs, and a sign changes no bits.
    """
    taken = describe(named).dtype
    if taken is None or min(held.itemsize, taken.itemsize) == 1:
        return
    if len({(t.kind in "iu", t.itemsize // (1 + (t.kind == "c"))) for t in (held, taken)}) > 1:
        name = repr(named) if isinstance(named, str) else named.name.replace("MPI_", "MPI.", 1)
        reports.say(
            f"mpicoll: warning: on rank {MPI.COMM_WORLD.Get_rank()}, an array of {held} is passed "
            f"as {name} at {locations.caller()}. MPI does not convert it, but takes its bytes for "
            f"{taken}. Leave the datatype out, or convert the array."
        )


@functools.cache
def _keyval() -> int:
    return MPI.Datatype.Create_keyval()


def _describe(datatype: MPI.Datatype) -> Type:
    shares = _shares(datatype)
    element = 0 if None in shares else digest(sorted((n, str(s)) for n, s in shares.items()))
    if element:
        _names[element] = " and ".join(sorted(map(str, shares)))
    dtype = _dtype(datatype) if datatype.is_named else None
    if dtype is None or dtype.char not in _REDUCIBLE:
        dtype, ops = None, 0
    else:
        ops = sum((dtype.kind in kinds) << bit for bit, (_, kinds) in enumerate(OPS.values()))
    size, extent = datatype.size, datatype.extent
    return Type(size, extent, element, datatype.is_named, dtype, ops, datatype.handle)


def _shares(datatype: MPI.Datatype) -> dict[str | None, Fraction]:
    """The part of its bytes that each basic type has. None stands for any."""
    if datatype.is_predefined:
        dtype = _dtype(datatype) if datatype.is_named else None
        return {None if dtype is None else dtype.name: Fraction(1)}
    _, combiner, made_of = datatype.decode()
    if combiner != "STRUCT":
        return _shares(datatype.Get_contents()[-1][0])
    shares: dict[str | None, Fraction] = defaultdict(Fraction)
    for length, member in zip(made_of["blocklengths"], made_of["datatypes"], strict=True):
        for name, share in _shares(member).items() if length * member.size else ():
            shares[name] += share * length * member.size / datatype.size
    return shares


def _dtype(named: MPI.Datatype) -> np.dtype[Any] | None:
    if named not in _UNTYPED:
        with contextlib.suppress(TypeError, ValueError):  # Such as the pairs for MINLOC.
            dtype = np.dtype(named.typestr or "V")
            if dtype.kind in "biufc" and dtype.itemsize == named.size == named.extent:
                return dtype
    return None
