"""Python's plain values as strict JSON. What JSON lacks is an object with one ``$`` key."""

import base64
import json
import math
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

_KINDS = (type(None), bool, int, float, complex, str, bytes)
_NESTS = (dict, list, tuple, Mapping)
DEEPEST = 32
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")


class Key(NamedTuple):
    """Where an array is: a value's name, and the indices that lead to it within that value."""

    name: str
    path: tuple[Hashable, ...] = ()

    @property
    def indices(self) -> str:
        return "".join(f"[{index!r}]" for index in self.path)

    def __str__(self) -> str:
        return f"{self.name!r}{self.indices}" if self.path else repr(self.name)


def checked_text(text: str) -> str:
    """An enum's value, not its name. Raises for the only strings that JSON would change."""
    text = str.__str__(text)
    if pair := _SURROGATE_PAIR.search(text):
        raise ValueError(
            f"{text!r:.80} has the surrogates {pair[0]!r}, which would come back as one character. "
            'Join them with .encode("utf-16", "surrogatepass").decode("utf-16")'
        )
    return text


def has_surrogates(text: str) -> bool:
    """Whether UTF-8 cannot hold it."""
    return bool(re.search("[\ud800-\udfff]", text))


def map_arrays(value: Any, key: Key, change: Callable[[Key, Any], Any]) -> Any:
    """A copy of nested lists, tuples and dicts, with ``change`` applied to what is not plain."""
    if isinstance(value, Key) or not isinstance(value, _NESTS):
        is_plain = isinstance(value, _KINDS) and not isinstance(value, np.generic)
        return value if is_plain else change(key, value)
    if len(key.path) > DEEPEST:
        raise ValueError(
            f"{key.name!r} cannot be stored: it holds itself, or is nested more than {DEEPEST} deep"
        )

    def inner(index: Hashable, part: Any) -> Any:
        if isinstance(_item(part), _KINDS):
            return part
        return map_arrays(part, Key(key.name, (*key.path, index)), change)

    if isinstance(value, Mapping):
        return {index: inner(index, part) for index, part in value.items()}
    parts = [inner(index, part) for index, part in enumerate(value)]
    return parts if isinstance(value, list) else tuple(parts)


def arrays_in(value: Any, key: Key) -> dict[Key, Any]:
    found: dict[Key, Any] = {}
    map_arrays(value, key, found.__setitem__)
    return found


def _item(value: Any) -> Any:
    return (
        value.item() if isinstance(value, np.generic) and value.dtype.kind in "biufcSU" else value
    )


def encode(
    value: Any,
    array: Callable[[Any], Any] | None = None,
    *,
    ordered: bool = True,
    as_is: Callable[[Any], bool] = lambda _: False,
) -> Any:
    """``array`` spells what is not plain. What ``as_is`` picks is left as it is.

    Without ``ordered``, dicts that differ only in the order of their keys encode alike.
    """

    def inner(part: Any) -> Any:
        return encode(part, array, ordered=ordered, as_is=as_is)

    if as_is(value := _item(value)):
        return value
    match value:
        case None | bool():
            return value
        case str():
            return checked_text(value)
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
        case tuple() if not isinstance(value, Key):
            return {"$tuple": [inner(part) for part in value]}
        case Mapping():
            pairs = [[encode(key), inner(part)] for key, part in value.items()]
            if not ordered:
                pairs.sort(key=lambda pair: json.dumps(pair[0]))
            if all(isinstance(key, str) and not key.startswith("$") for key, _ in pairs):
                return dict(pairs)
            return {"$dict": pairs}
    if array is None:
        raise TypeError(f"it has a key of type {type(value).__name__}, which is not a plain value")
    return {"$array": array(value)}


def decode(stored: Any, array: Callable[[Any], Any] | None = None) -> Any:
    match stored:
        case list():
            return [decode(part, array) for part in stored]
        case {"$int": str(digits)}:
            return int(digits, 16)
        case {"$float": "nan" | "inf" | "-inf" as word}:
            return float(word)
        case {"$complex": [real, imag]}:
            return complex(decode(real), decode(imag))
        case {"$bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"$tuple": list(parts)}:
            return tuple(decode(parts, array))
        case {"$dict": list(pairs)}:
            return {decode(key): decode(part, array) for key, part in pairs}
        case {"$array": spelled} if array is not None:
            return array(spelled)
        case dict():
            if any(key.startswith("$") for key in stored):
                raise ValueError(f"{stored!r:.80} is not a value")
            return {key: decode(part, array) for key, part in stored.items()}
    return stored
