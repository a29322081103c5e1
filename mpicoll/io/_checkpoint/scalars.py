"""Python's plain values as strict JSON. What JSON lacks is an object with one ``$`` key."""

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

KINDS = (type(None), bool, int, float, complex, str, bytes, list, tuple, Mapping)
_DEEPEST = 32


def encode(value: Any, *, ordered: bool = True, depth: int = 0) -> Any:
    """Without ``ordered``, dicts that differ only in the order of their keys encode alike."""
    if depth > _DEEPEST:
        raise ValueError(f"it holds itself, or is nested more than {_DEEPEST} deep")

    def inner(part: Any) -> Any:
        return encode(part, ordered=ordered, depth=depth + 1)

    if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
        value = value.item()
    match value:
        case None | bool():
            return value
        case str():
            return str.__str__(value)  # An enum's value, not its name.
        case int():
            return int(value) if value.bit_length() < 64 else {"$int": hex(value)}
        case float():
            return float(value) if math.isfinite(value) else {"$float": repr(float(value))}
        case complex():
            return {"$complex": [inner(value.real), inner(value.imag)]}
        case bytes():
            return {"$bytes": base64.b64encode(value).decode()}
        case list():
            return [inner(part) for part in value]
        case tuple():
            return {"$tuple": [inner(part) for part in value]}
        case Mapping():
            pairs = [[inner(key), inner(part)] for key, part in value.items()]
            if not ordered:
                pairs.sort(key=lambda pair: json.dumps(pair[0]))
            if all(isinstance(key, str) and not key.startswith("$") for key, _ in pairs):
                return dict(pairs)
            return {"$dict": pairs}
    raise TypeError(
        f"it holds a value of type {type(value).__name__}. Lists, tuples and dicts may hold None, "
        "bools, numbers, strings, bytes and each other; give each array a name of its own"
    )


def decode(stored: Any) -> Any:
    match stored:
        case list():
            return [decode(part) for part in stored]
        case {"$int": str(digits)}:
            return int(digits, 16)
        case {"$float": "nan" | "inf" | "-inf" as word}:
            return float(word)
        case {"$complex": [real, imag]}:
            return complex(decode(real), decode(imag))
        case {"$bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"$tuple": list(parts)}:
            return tuple(decode(parts))
        case {"$dict": list(pairs)}:
            return dict(decode(pairs))
        case dict():
            if any(key.startswith("$") for key in stored):
                raise ValueError(f"{stored!r:.80} is not a value")
            return {key: decode(part) for key, part in stored.items()}
    return stored
