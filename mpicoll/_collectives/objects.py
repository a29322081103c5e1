"""Collectives of Python objects, which are those of arrays applied to their pickles."""

import pickle
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._base.pieces import cut
from mpicoll._collectives import from_root, joins
from mpicoll._collectives.call import Call, Settled
from mpicoll._transport.steps import Steps


def broadcast_object(call: Call, _obj: Any, root: Any) -> Steps[Any]:
    mine = pickled(call, _obj) if call.rank_in(root, "root") == call.rank else None
    return unpickled((yield from from_root.broadcast(call, mine, root, None)))


def allgather_object(call: Call, _obj: Any) -> Steps[list[Any]]:
    joined, sizes = yield from joins.allgather(call, pickled(call, _obj), 0, None, True)
    return [unpickled(piece) for piece in cut(joined, 0, sizes)]


def gather_object(call: Call, _obj: Any, root: Any) -> Steps[list[Any] | None]:
    joined, sizes = yield from joins.gather(call, pickled(call, _obj), 0, root, None, True)
    return None if joined is None else [unpickled(piece) for piece in cut(joined, 0, sizes)]


def scatter_object(call: Call, _objs: Any, root: Any) -> Steps[Any]:
    joined = sizes = None
    if call.rank_in(root, "root") == call.rank:
        if not np.iterable(_objs):
            raise TypeError(
                f"{call.name}: the root must pass one object per rank, not {_objs!r:.80}"
            )
        pieces = [pickled(call, obj) for obj in _objs]
        if len(pieces) != call.size:
            raise ValueError(
                f"{call.name}: the root passed {len(pieces)} objects for {call.size} ranks"
            )
        joined, sizes = np.concatenate(pieces), [len(piece) for piece in pieces]
    return unpickled((yield from from_root.scatter(call, joined, 0, root, sizes, None)))


def print(call: Call, _values: Sequence[Any], _sep: str) -> Steps[None]:
    """Rank 0 writes for all, because launchers do not keep the order of different ranks' output."""
    lines = yield from gather_object(call, line_of(_values, _sep), 0)
    if lines is not None:
        write("".join(lines))


def line_of(values: Sequence[Any], sep: str) -> str:
    return sep.join(map(str, values)) + "\n"


def write(text: str) -> None:
    """In one piece, so that another rank's output cannot cut into it."""
    sys.stdout.write(text)
    sys.stdout.flush()


def pickled(call: Call, obj: Any) -> np.ndarray[Any, Any]:
    try:
        return np.frombuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), np.uint8)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"{call.name}: the object cannot be pickled: {error}") from error


def unpickled(data: np.ndarray[Any, Any]) -> Any:
    """The data has arrived, so an object that this rank cannot load is its own affair."""
    try:
        return pickle.loads(data.data)
    except Exception as error:
        raise Settled(error) from None
