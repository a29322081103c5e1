"""The physical units that some arrays carry. They never travel with the numbers, and so have to be
equal wherever numbers meet."""

import contextlib
import numbers
from functools import lru_cache
from typing import Any


class Unit(str):
    """Equal for two spellings of one unit, where its library can tell. Empty for none."""

    name = ""


NONE = Unit()


def of(x: Any) -> Unit:
    """That of a quantity from astropy, pint, unyt or the like, or in xarray's attributes."""
    for attribute in "unit", "units":
        unit = getattr(x, attribute, None)
        # A field, a column or a row's label may have the same name.
        if unit is None or isinstance(unit, numbers.Number) or getattr(unit, "ndim", 0) != 0:
            continue
        if getattr(getattr(x, "dtype", None), "kind", "") in ("m", "M"):
            break  # The dtype has it.
        try:
            return _known(unit)
        except TypeError:  # It has no hash.
            return _read(unit)
    if hasattr(x, "attrs") and hasattr(x, "variable"):  # An xarray around a quantity.
        return of(getattr(x.variable, "_data", None))
    return NONE


def conflict(one: Unit, other: Unit) -> bool:
    """Plain numbers may be written to a quantity, and a quantity's to a plain array."""
    return bool(one and other and one != other)


def _read(given: Any) -> Unit:
    text = name = str(given)
    with contextlib.suppress(AttributeError):
        parts = given.decompose()
        powers = [f"{base}^{power}" for base, power in zip(parts.bases, parts.powers, strict=True)]
        text = " ".join([f"{parts.scale:.14g}", *sorted(powers)])
    if text in ("", "1", "dimensionless"):
        return NONE
    unit = Unit(text)
    unit.name = name
    return unit


_known = lru_cache(maxsize=256, typed=True)(_read)


def spell(unit: Unit) -> str:
    return f"is in {unit.name}" if unit else "has no unit"
