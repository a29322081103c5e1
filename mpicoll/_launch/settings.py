"""The keywords of ``init``: each comes from its argument, its variable or its default."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable
from typing import Any

import numpy as np


class _Unset:
    def __repr__(self) -> str:
        return "<default>"


UNSET: Any = _Unset()

TRANSPORTS = ("auto", "shm", "mpi")
GPU_TRANSPORTS = ("auto", "nccl", "ipc", "host")
_TRUTHS = dict.fromkeys(("1", "true", "yes", "on"), True)
_TRUTHS |= dict.fromkeys(("0", "false", "no", "off"), False)


@dataclasses.dataclass(frozen=True)
class Settings:
    timeout: float | None = 1800.0
    init_timeout: float | None = 300.0
    check: bool = True
    same_line: bool = False
    strict: bool = False  # For mpi4py's calls. It has a variable, but no keyword.
    abort_on_error: bool | None = None
    transport: str = "auto"
    gpu_transport: str = "auto"
    gpu_sync: bool = True
    gpu_half: str = "float32"
    algorithm: str = ""  # It has a variable, but no keyword.
    iface: str | None = None
    address: str | None = None
    rank: int | None = None
    size: int | None = None


def resolve(**given: Any) -> Settings:
    """Checked settings. ``UNSET`` means not given, and so does ``None`` where it is the default."""
    values = {}
    for field in dataclasses.fields(Settings):
        parse, check = _RULES[field.name]
        value = given.pop(field.name, UNSET)
        variable = f"MPICOLL_{field.name.upper()}"
        if value is not UNSET and not (value is None and field.default is None):
            values[field.name] = check(value, f"init: {field.name}")
        elif text := os.environ.get(variable, "").strip():
            try:
                values[field.name] = check(parse(text), f"init: {variable}")
            except TypeError as error:
                raise ValueError(*error.args) from None
    if given:
        raise TypeError(f"init: no such setting: {', '.join(given)}")
    settings = Settings(**values)
    _check_place(settings)
    return settings


def checked_timeout(value: Any, call: str) -> float | None:
    """A call's ``timeout`` in seconds, zero included, or ``None`` for no limit."""
    return _seconds(value, f"{call}: timeout")


def seconds(timeout: Any, call: str) -> float:
    """How long to wait: zero only polls, and None has no end."""
    limit = checked_timeout(timeout, call)
    return math.inf if limit is None else limit


def switch(variable: str) -> bool:
    """A variable that is on or off, and off by default."""
    text = os.environ.get(variable, "").strip() or "0"
    if text.lower() not in _TRUTHS:
        raise ValueError(f"init: {variable} must be 1 or 0, not {text!r}")
    return _TRUTHS[text.lower()]


def split_address(address: str, name: str = "init: address") -> tuple[str, int]:
    """The host and port of ``host:port`` or ``[IPv6 address]:port``."""
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    host = host[1:-1] if bracketed else host
    if not host or "/" in host or (":" in host and not bracketed) or not port.isdecimal():
        raise ValueError(f'{name} must look like "node1:29500" or "[::1]:29500", not {address!r}')
    if not 0 < int(port) < 65536:
        raise ValueError(f"{name} needs a port from 1 to 65535, not {port}")
    return host, int(port)


def _check_place(settings: Settings) -> None:
    place = {"address": settings.address, "rank": settings.rank, "size": settings.size}
    absent = [name for name, value in place.items() if value is None]
    if 0 < len(absent) < len(place):
        raise ValueError(
            f"init: address, rank and size go together, but {' and '.join(absent)} "
            f"{'is' if len(absent) == 1 else 'are'} not set. Give all three, as arguments or as "
            "MPICOLL_ADDRESS, MPICOLL_RANK and MPICOLL_SIZE, or none of them under a launcher."
        )
    if settings.rank is not None and settings.size is not None and settings.rank >= settings.size:
        raise ValueError(
            f"init: rank must be from 0 to {settings.size - 1} when size is {settings.size}, "
            f"not {settings.rank}"
        )


# Checks take a value and its name for messages.


def _seconds(value: Any, name: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, or None for no limit, not {value!r}")
    seconds = float(value)
    if not seconds >= 0:
        raise ValueError(f"{name} cannot be {value!r} seconds. For no limit, use None.")
    return None if math.isinf(seconds) else seconds


def _deadline(value: Any, name: str) -> float | None:
    seconds = _seconds(value, name)
    if seconds == 0:
        raise ValueError(f"{name} must be more than 0 seconds. For no limit, use None.")
    return seconds


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False (1 or 0), not {value!r}")
    return bool(value)


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    return value


def _address(value: Any, name: str) -> str:
    split_address(_text(value, name), name)
    return str(value)


def _one_of(choices: tuple[str, ...]) -> Callable[[Any, str], str]:
    def check(value: Any, name: str) -> str:
        if _text(value, name) not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        return str(value)

    return check


def _at_least(lowest: int) -> Callable[[Any, str], int]:
    def check(value: Any, name: str) -> int:
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise TypeError(f"{name} must be an integer, not {value!r}")
        if value < lowest:
            raise ValueError(f"{name} must be at least {lowest}, not {value}")
        return int(value)

    return check


# Parsers hand on text that they cannot read, for the check to refuse.


def _parse_number(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def _parse_seconds(text: str) -> Any:
    return None if text.lower() == "none" else _parse_number(text)


def _parse_flag(text: str) -> Any:
    return _TRUTHS.get(text.lower(), text)


_RULES: dict[str, tuple[Callable[[str], Any], Callable[[Any, str], Any]]] = {
    "timeout": (_parse_seconds, _deadline),
    "init_timeout": (_parse_seconds, _deadline),
    "check": (_parse_flag, _flag),
    "same_line": (_parse_flag, _flag),
    "strict": (_parse_flag, _flag),
    "abort_on_error": (_parse_flag, _flag),
    "transport": (str.lower, _one_of(TRANSPORTS)),
    "gpu_transport": (str.lower, _one_of(GPU_TRANSPORTS)),
    "gpu_sync": (_parse_flag, _flag),
    "gpu_half": (str.lower, _one_of(("float32", "native"))),
    "algorithm": (str.lower, _text),
    "iface": (str, _text),
    "address": (str, _address),
    "rank": (_parse_number, _at_least(0)),
    "size": (_parse_number, _at_least(1)),
}
