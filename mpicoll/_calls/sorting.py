"""sort: a stable sort of all ranks' keys, into pieces of exactly even length.

Each rank sorts its own keys. Together they then find where each piece of the whole begins in each
rank's sorted keys, route the runs between those cuts, and merge what arrives. A row moves once, and
no rank holds more than its own rows and about one key for each rank.

That takes many rounds. So if there are few rows in all, every rank gathers and sorts them instead.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._base import labels
from mpicoll._base.arrays import as_array
from mpicoll._calls import adoption, gathers, routing
from mpicoll._schedule import results
from mpicoll._schedule.plan import TOTAL, Plan
from mpicoll._schedule.turn import Turn
from mpicoll._schedule.values import Values

_Indices = NDArray[np.intp]

# A round of the search for cuts has a pivot for each rank, but about this many in a small job, and
# at most this many for each cut.
_LEAST_PIVOTS, _PIVOTS_OF_CUT = 256, 32
_PACKED_FROM = 1 << 10  # Keys from which `stable_order` does better than NumPy's stable sort.
_GATHERED_BELOW = 256 << 10  # Bytes of keys and values, on all ranks together.
_SIGN = np.uint64(1 << 63)


def sort(plan: Plan, keys: Any, values: Any) -> None:
    own, carried = _read(plan.name, keys, values)
    plan.same("use of values", carried is not None)
    plan.same("keys", None if carried is None else carried.names())
    if carried is None:
        x, columns = plan.input(own), own
    else:
        carried, listed = carried.emptied(), [*own, *carried]
        columns = Values(
            "x", range(len(listed)), [v._replace(place=i) for i, v in enumerate(listed)]
        )
        make = partial(_columns, plan.name, [value.dtype for value in columns], carried)
        x = plan.made(make, ["keys", "values"], columns.form())
    gathers.same_pieces(plan, x, columns, None, 0)
    plan.reconcile = _sort
    plan.note_lengths(x, 0)
    sends, cut = gathers.agree_to_gather(plan, x, None), plan.lengths(x, 0)
    whole = plan.shaped(x, (0, TOTAL, cut))
    with plan.when_shorter(whole, _GATHERED_BELOW):
        gathers.collect(plan, x, sends, plan.confirm(None, whole).pieces(cut, plan.size), flat=True)
    with plan.otherwise():
        plan.call_reconcile()
    finish = partial(_own_piece, plan.rank, plan.size, carried)
    plan.result = results.arrays(whole, columns.form(), then=finish)


def sorted_keys(keys: NDArray[Any]) -> NDArray[Any]:
    """The keys in stable order, by NumPy's faster sort where equal keys cannot be told apart."""
    if keys.dtype.char not in "iIlLqQfd":
        return keys.take(stable_order(keys))
    (ordered := keys.copy()).sort()
    if keys.dtype.kind == "f" and len(keys):  # Zeros have a sign, and NaNs a payload.
        if (first := ordered.searchsorted(0)) < len(keys) and not ordered[first]:
            zeros = keys[keys == 0]
            ordered[first : first + len(zeros)] = zeros
        if ordered[-1] != ordered[-1]:
            nans = keys[keys != keys]
            ordered[-len(nans) :] = nans
    return ordered


def stable_order(keys: NDArray[Any]) -> _Indices:
    """``np.argsort(keys, kind="stable")``, by NumPy's vectorised sort of integers where possible.

    Each key's leading bits and its index are packed into one word. Only keys that those bits do not
    tell apart are then sorted again.
    """
    keys = _comparable(keys)
    if len(keys) < _PACKED_FROM or (words := _as_ordered_words(keys)) is None:
        return np.argsort(keys, kind="stable")
    index_bits = (len(keys) - 1).bit_length()
    words -= words.min()
    lost = max(int(words.max()).bit_length() + index_bits - 64, 0)
    words >>= lost
    words <<= index_bits
    words |= np.arange(len(keys), dtype=np.uint64)
    words.sort()
    tied = np.flatnonzero((words[1:] ^ words[:-1]) < 1 << index_bits) if lost else ()
    words &= (1 << index_bits) - 1
    order = words.view(np.int64)
    if len(tied):
        unsure = np.zeros(len(keys), bool)
        unsure[tied] = unsure[np.add(tied, 1)] = True
        among = order[unsure]
        order[unsure] = among[np.argsort(keys[among], kind="stable")]
    return order


def _comparable(keys: NDArray[Any]) -> NDArray[Any]:
    """The comparisons of these narrow floats misplace NaN."""
    narrow = keys.dtype.isbuiltin == 2 and keys.dtype.name.startswith(("bfloat16", "float8"))
    return keys.astype(np.float32) if narrow else keys


def _as_ordered_words(keys: NDArray[Any]) -> NDArray[np.uint64] | None:
    """New unsigned integers that compare as NumPy sorts the keys: NaN and NaT last, -0 as 0."""
    kind = keys.dtype.kind
    if not 4 <= keys.itemsize <= 8 or kind not in "iufmM":
        return None
    if kind == "u":
        return keys.astype(np.uint64)
    if kind != "f":
        words = keys.astype(np.int64).view(np.uint64)
        words ^= _SIGN
        if kind != "i":
            words -= np.uint64(1)  # NaT is the least integer, and wraps round.
        return words
    floats = keys.astype(np.float64)
    bits, words = floats.view(np.int64), floats.view(np.uint64)
    nans, negative = np.isnan(floats), bits >> 63
    bits &= 2**63 - 1
    bits ^= negative  # With the next line, from sign and magnitude to two's complement.
    bits -= negative
    words ^= _SIGN
    words[nans] = 0xFFF8 << 48
    return words


def _read(call: str, keys: Any, values: Any) -> tuple[Values, Values | None]:
    own = Values.read(call, "keys", keys)
    if own[0].array.ndim != 1:
        raise ValueError(
            f"{call}: keys has shape {own[0].array.shape}, but must have one axis. To sort by "
            "several columns, pass them as the fields of records."
        )
    own.require_host(call)
    count = routing.row_count(call, own)
    if values is None:
        return own, None
    carried = Values.read(call, "values", values, dicts=True)
    carried.require_host(call)
    if (length := routing.row_count(call, carried)) not in (None, count):
        raise ValueError(f"{call}: keys has {count} entries, but values has {length} rows")
    labels.check(call, own.rows() | carried.rows())
    return own, carried


def _columns(call: str, dtypes: list[Any], carried: Values, keys: Any, values: Any) -> Any:
    """The keys and then the values, as one dict."""
    given = [values] if carried.keys is None else [values[carried.key(v)] for v in carried]
    arrays = [as_array(each, call) for each in (keys, *given)]
    if len(set(map(len, arrays))) > 1:
        _read(call, keys, values)
    return {at: array.astype(dtypes[at], copy=False) for at, array in enumerate(arrays)}


def _own_piece(rank: int, size: int, carried: Values | None, whole: Any) -> Any:
    keys = whole if carried is None else whole[0]
    least, longer = divmod(len(keys), size)
    start = rank * least + min(rank, longer)
    piece = slice(start, start + least + (rank < longer))
    if carried is None:
        return sorted_keys(keys)[piece].copy()
    order = stable_order(keys)[piece]
    return keys.take(order), carried.replaced(lambda at, _: whole[at + 1].take(order, 0))


def _sort(turn: Turn) -> Any:
    own, carried = turn.confirm(
        lambda: _read(turn.name, turn.arguments["keys"], turn.arguments["values"])
    )
    (adopted,) = adoption.adopt(turn, own, 0)
    keys = adopted.array.astype(adopted.dtype, copy=False)
    values = None if carried is None else adoption.adopt(turn, carried, 0).plain()

    order = None if values is None else turn.confirm(lambda: stable_order(keys))
    keys = turn.confirm(lambda: sorted_keys(keys)) if order is None else keys.take(order)
    counts = np.diff(_cuts(turn, _comparable(keys)), prepend=0, append=len(keys))
    dest = np.repeat(np.arange(turn.size, dtype=np.min_scalar_type(turn.size)), counts)
    keys = turn.comm.route(keys, dest)
    if values is None:
        return sorted_keys(keys)
    values = turn.comm.route(values, dest, rows=order)
    del order, dest

    order = np.argsort(_comparable(keys), kind="stable")  # It merges the runs.
    if isinstance(values, dict):
        return keys.take(order), {key: values.pop(key).take(order, 0) for key in list(values)}
    return keys.take(order), values.take(order, 0)


def _cuts(turn: Turn, keys: NDArray[Any]) -> _Indices:
    """How many of this rank's sorted keys belong before each rank's piece but the first.

    It is a quickselect for all cuts at once. Each cut has a range of candidates, from which the
    ranks draw pivots. Every pivot's place in the whole is counted, and narrows the range of any cut
    that it lies in, until some pivot's place is the cut's.
    """
    comm, random = turn.comm, np.random.default_rng(turn.rank)
    total = comm.allreduce(len(keys))
    ranks = np.arange(1, turn.size)
    targets = ranks * (total // turn.size) + np.minimum(ranks, total % turn.size)
    unknown = np.flatnonzero(targets < total)
    # Places come in pairs: among this rank's keys, and in the whole.
    start, end = np.zeros((2, 1), np.intp), np.array([[len(keys)], [total]])
    low, high = start.repeat(len(targets), 1), end.repeat(len(targets), 1)
    low[:, len(unknown) :] = end
    while len(unknown):
        target, lows, highs = targets[unknown], low[:, unknown], high[:, unknown]
        each = min(max(turn.size, _LEAST_PIVOTS) / len(unknown), _PIVOTS_OF_CUT)
        drawn = _draw(random, lows, highs, target, each)
        pivots = np.sort(comm.allgather(keys[drawn]))
        own = np.stack([keys.searchsorted(pivots, "left"), keys.searchsorted(pivots, "right")])
        first, past = np.stack([own, comm.allreduce(own)], axis=1)
        first, past = np.hstack([start, first, end]), np.hstack([start, past])

        at = first[1].searchsorted(target, "right") - 1  # The last pivot that is not past the cut.
        found = target < past[1, at]
        # The range of a cut that is found holds the keys that equal its pivot.
        low[:, unknown] = np.where(found, first[:, at], np.maximum(lows, past[:, at]))
        high[:, unknown] = np.where(found, past[:, at], np.minimum(highs, first[:, at + 1]))
        unknown = unknown[~found]

    equal = high[0] - low[0]  # Of these, the lower ranks' come first.
    owed = targets - low[1] - comm.scan(equal, exclusive=True)
    cuts: _Indices = low[0] + np.clip(owed, 0, equal)
    return cuts


def _draw(
    random: "np.random.Generator", low: _Indices, high: _Indices, target: _Indices, each: float
) -> _Indices:
    """Where this rank's pivots lie. All ranks together draw about ``each`` for a cut.

    Half are aimed where the cut would be if the rank's candidates were a random sample of all,
    which closes in fast where they are. The rest are uniform, which serves any order of the keys.
    """
    own, everyones = high - low
    counts = (each * own / everyones + random.random(len(own))).astype(np.intp)
    cut = np.repeat(np.arange(len(own)), counts)
    own, everyones = own[cut], everyones[cut]
    fraction = ((target - low[1])[cut] + 0.5) / everyones
    deviation = np.sqrt(own * fraction * (1 - fraction) * (1 - own / everyones))
    aimed = own * fraction + deviation * random.standard_normal(len(cut))
    uniform, coin = random.random((2, len(cut)))
    offsets = np.where(coin < 0.5, aimed, own * uniform).astype(np.intp)
    drawn: _Indices = low[0, cut] + np.clip(offsets, 0, own - 1)
    return drawn
