"""Sizes and times, read from the command line and spelled for tables."""

import re

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

_PREFIXES = {"G": GiB, "M": MiB, "K": KiB}


def parse_bytes(text: str) -> int:
    """The bytes in ``8``, ``64K`` or ``16MiB``. Prefixes are binary."""
    match = re.fullmatch(r"(\d+) *(?:([KMG])I?)?B?", text.strip().upper())
    if not match or not int(match[1]):
        raise ValueError(f"{text!r} is not a size such as 8, 64KiB or 16MiB")
    return int(match[1]) * _PREFIXES.get(match[2], 1)


def spell_number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    exponent = int(f"{value:.2e}".partition("e")[2] or 0)
    return f"{value:,.{max(0, 2 - exponent)}f}"


def spell_bytes(nbytes: float) -> str:
    for prefix, unit in _PREFIXES.items():
        if nbytes >= unit:
            count = nbytes / unit
            return f"{int(count) if count.is_integer() else spell_number(count)} {prefix}iB"
    return f"{nbytes:.0f} B"


def spell(value: float, unit: str) -> str:
    """A figure in seconds (``s``), bytes (``B``) or any other unit."""
    if unit == "B":
        return spell_bytes(value)
    if unit == "s" and value < 1:
        value, unit = (value * 1e6, "µs") if value < 1e-3 else (value * 1e3, "ms")
    return f"{spell_number(value)} {unit}"
