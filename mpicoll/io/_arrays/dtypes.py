"""NumPy dtypes as JSON, with nothing lost: padding, titles and ml_dtypes' types included."""

import importlib
import re
import sys
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from mpicoll.io._arrays import long_doubles
from mpicoll.io._arrays.plain import checked_text

DType: TypeAlias = np.dtype[Any]

_SIMPLE = re.compile(r"[<>|][biufcmMSUV]\d+(\[\w+\])?")
_NATIVE = "<" if sys.byteorder == "little" else ">"
_X87_BYTES = 10  # What x86's long double uses of its 12 or 16.


def encode(dtype: DType) -> Any:
    if dtype.isbuiltin == 1 and dtype.kind in "biufc":
        return dtype.str
    if dtype.subdtype is not None:
        return {"base": encode(dtype.base), "shape": list(dtype.shape)}
    if dtype.names is not None and dtype.fields is not None:
        fields = []
        for name in dtype.names:
            kind, offset, *title = dtype.fields[name]
            fields.append({"name": checked_text(name), "dtype": encode(kind), "offset": offset})
            if title and isinstance(title[0], str):
                fields[-1]["title"] = checked_text(title[0])
        return {"fields": fields, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}
    if dtype.type.__module__.partition(".")[0] == "ml_dtypes":
        order = _NATIVE if dtype.byteorder in "=|" else dtype.byteorder
        return {"ml_dtypes": dtype.type.__name__, "itemsize": dtype.itemsize, "byteorder": order}
    if not _SIMPLE.fullmatch(dtype.str) or np.dtype(dtype.str) != dtype:
        raise TypeError(f"dtype {dtype} cannot be stored; save a view of its bytes instead")
    return dtype.str


def decode(spec: Any, *, opaque: bool = False) -> DType:
    """The dtype that ``encode`` was given. ``opaque`` puts void in place of ml_dtypes' types."""
    match spec:
        case str() if _SIMPLE.fullmatch(spec):
            return np.dtype(spec)
        case {"base": base, "shape": list(shape)}:
            return np.dtype((decode(base, opaque=opaque), tuple(shape)))
        case {"fields": list(fields), "itemsize": int(itemsize), "aligned": bool(aligned)}:
            parts: Any = {
                "names": [field["name"] for field in fields],
                "formats": [decode(field["dtype"], opaque=opaque) for field in fields],
                "offsets": [field["offset"] for field in fields],
                "titles": [field.get("title") for field in fields],
                "itemsize": itemsize,
            }
            record: DType = np.dtype(parts, align=aligned and not opaque)
            return record
        case {"ml_dtypes": str(name), "itemsize": int(itemsize), "byteorder": "<" | ">" as order}:
            return np.dtype(f"V{itemsize}") if opaque else _extension(name, itemsize, order)
    raise ValueError(f"{spec!r:.80} is not a dtype")


def _extension(name: str, itemsize: int, order: Any) -> DType:
    try:
        kind = getattr(importlib.import_module("ml_dtypes"), name)
    except (ImportError, AttributeError):
        raise ImportError(f"dtype {name} needs `pip install --upgrade ml_dtypes`") from None
    dtype: DType = np.dtype(kind)
    if dtype.itemsize != itemsize:
        raise ValueError(f"dtype {name} has {dtype.itemsize} bytes, not {itemsize}")
    return dtype if order == _NATIVE else dtype.newbyteorder(order)


def significant(dtype: DType) -> npt.NDArray[np.uint8]:
    """0xFF for each byte of a native item that holds data, and 0 for padding."""
    if dtype.subdtype is not None:
        return np.resize(significant(dtype.base), dtype.itemsize)
    mask = np.zeros(dtype.itemsize, np.uint8)
    if dtype.fields is not None:
        for kind, offset, *_ in dtype.fields.values():
            mask[offset : offset + kind.itemsize] |= significant(kind)
    elif dtype.type in (np.longdouble, np.clongdouble) and long_doubles.NATIVE == "x87":
        mask.reshape(-1, np.dtype(np.longdouble).itemsize)[:, :_X87_BYTES] = 0xFF
    else:
        mask[:] = 0xFF
    return mask
