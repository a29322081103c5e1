"""Objects as bytes. Their long arrays are not copied into the pickle, nor out of it (PEP 574).

A message is a plain pickle unless the object has such buffers. Then it is a table of lengths, the
pickle, and the buffers, each padded so that the arrays which come to lie in it are aligned.
"""

import pickle
from functools import partial
from typing import Any

import numpy as np

# Bytes. From this length on the executor lets a result keep the memory in which it has arrived.
_APART_FROM = 64 << 10
_ALIGNMENT = 16
_PADDING = [bytes(-length % _ALIGNMENT) for length in range(_ALIGNMENT)]

Parts = list[bytes | memoryview]  # They travel end to end.


def plain(call: str, obj: Any, in_band: Any = None) -> bytes:
    try:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL, buffer_callback=in_band)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"{call}: the object cannot be pickled: {error}") from error


def dumps(call: str, padded: bool, obj: Any) -> bytes | Parts:
    """A message that arrives beside others has to be ``padded``, to keep those aligned."""
    buffers: list[memoryview] = []
    data = plain(call, obj, partial(_is_in_band, buffers))
    if not buffers:
        return data + _PADDING[len(data) % _ALIGNMENT] if padded else data
    table = np.array([0, 1 + len(buffers), len(data), *map(len, buffers)], np.int64).tobytes()
    parts: Parts = [table, data, *buffers]
    return [each for part in parts for each in (part, _PADDING[len(part) % _ALIGNMENT])]


def dumps_each(call: str, size: int, who: str, objs: Any) -> tuple[bytes | Parts, list[int]]:
    """A message for each rank, and their lengths."""
    messages: list[Any]
    if isinstance(objs, list | tuple):
        messages = [dumps(call, True, obj) for obj in objs]
    elif np.iterable(objs):  # A generator may fill one array again and again.
        messages = [
            data + _PADDING[len(data) % _ALIGNMENT] for data in map(partial(plain, call), objs)
        ]
    else:
        raise TypeError(f"{call}: {who} must pass one object per rank, not {objs!r:.80}")
    if len(messages) != size:
        raise ValueError(f"{call}: {who} passed {len(messages)} objects for {size} ranks")
    if list not in map(type, messages):
        return b"".join(messages), list(map(len, messages))
    listed = [each if type(each) is list else [each] for each in messages]
    return [part for each in listed for part in each], [sum(map(len, each)) for each in listed]


def loads(message: memoryview) -> Any:
    if message[0]:
        return pickle.loads(message)
    count = message[8:16].cast("q")[0]
    parts, at = [], 16 + 8 * count
    for length in message[16:at].cast("q"):
        at += -at % _ALIGNMENT
        parts.append(message[at : (at := at + length)])
    return pickle.loads(parts[0], buffers=parts[1:])


def _is_in_band(apart: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    if not (short := len(raw := buffer.raw()) < _APART_FROM):
        apart.append(raw)
    return short
