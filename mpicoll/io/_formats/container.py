"""A file of named arrays."""

import importlib
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from mpicoll.io import _together
from mpicoll.io._arrays.dataset import Dataset, Info

# By the CF conventions, which netCDF follows, these change what stored numbers mean.
_PACKING = {"scale_factor": 1, "add_offset": 0, "_FillValue": math.nan, "missing_value": math.nan}


class Container(ABC):
    def __init__(self, path: str) -> None:
        self.path = path

    @abstractmethod
    def describe(self) -> dict[str, Info]: ...

    @abstractmethod
    def find(self, name: str) -> Dataset | None: ...

    def attributes(self, name: str | None) -> Mapping[str, Any]:
        """An array's, or the file's."""
        return {}

    def open(self, name: str | None, how_to_name: str, *, warn: bool) -> Dataset:
        """The array of this name, or the only one. ``warn`` tells of packed or missing values."""
        if name is None:
            if len(names := list(self.describe())) != 1:
                choice = f" Choose one with {how_to_name}." if names else ""
                raise ValueError(f"{self.path} holds {_together.listing(names)}.{choice}")
            [name] = names
        if (dataset := self.find(name)) is None:
            remark = ", only an attribute" if name in list(self.attributes(None)) else ""
            raise ValueError(
                f"{self.path} has no array named {name!r}{remark}. "
                f"It holds {_together.listing(self.describe())}."
            )
        if dataset.dtype.hasobject:
            raise TypeError(
                f"{self.path} holds {dataset.dtype} in {name!r}: strings of varying length or "
                "Python objects, which mpicoll does not read. Use the format's own library."
            )
        if warn and (packing := _packing(self.attributes(name))):
            warnings.warn(
                f"{name!r} in {self.path} has {packing}. mpicoll gives the stored numbers: it "
                "neither scales them nor masks any.",
                stacklevel=1,
            )
        return dataset


def _packing(attributes: Mapping[str, Any]) -> str:
    found = []
    for name, harmless in _PACKING.items():
        if name in attributes:
            value = np.squeeze(attributes[name])
            # xarray spells a float's bits in base64 for Zarr, and this is NaN.
            is_harmless = value.dtype.kind in "iuf" and np.array_equal(
                value, harmless, equal_nan=True
            )
            if not is_harmless and str(value) != "AAAAAAAA+H8=":
                found.append(f"{name}={value}")
    return ", ".join(found)


def need(package: str, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"this format needs {package}: pip install 'mpicoll[{extra}]', or 'mpicoll[export]' "
            "for all formats"
        ) from error
