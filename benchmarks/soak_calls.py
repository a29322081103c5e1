"""Random calls for soak.py, each with the result that serial NumPy gives.

Every rank draws every rank's input, as cheap views of one pool of random numbers, so no result is
checked by the library under test. The numbers are small integers, so floating sums are exact.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np

import mpicoll

REAL = list(map(np.dtype, ["f8", "f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u1"]))
NUMERIC = [*REAL, *map(np.dtype, ["c16", "c8", "bool"])]
MOVABLE = [*NUMERIC, np.dtype("M8[s]"), np.dtype("S3"), np.dtype([("a", "i2"), ("b", "f8")])]
UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
OPS = {
    "f": ["sum", "sum", "mean", "min", "max", np.fmax],
    "c": ["sum", "mean"],
    "b": ["sum", "and", "or", "xor", "max"],
    "i": list(UFUNCS),
    "u": list(UFUNCS),
}
POOL = 100_003  # a prime, so that no chunk of a longer array repeats another


@functools.cache
def pool(dtype: np.dtype) -> np.ndarray:
    numbers, others = np.random.default_rng(0).integers(-100, 100, (2, POOL))
    if dtype.kind == "c":
        numbers = numbers + 1j * others
    return numbers > 0 if dtype.kind == "b" else numbers.astype(dtype)


def reduced(xs: Sequence[np.ndarray], op: Any) -> np.ndarray:
    dtype = working = xs[0].dtype
    if op == "mean" and dtype.kind in "iu":
        dtype = working = np.dtype(np.float64)
    elif op == "sum" and dtype.kind == "b":
        dtype = working = np.dtype(np.int64)
    elif dtype == np.float16:
        working = np.dtype(np.float32)
    total = functools.reduce(UFUNCS.get(op, op), (x.astype(working) for x in xs))
    return np.asarray(total / len(xs) if op == "mean" else total, dtype)


def _larger(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(a > b, a, b)


def same(found: Any, expected: Any, rounded: bool = False) -> bool:
    if isinstance(expected, dict):
        return (
            isinstance(found, dict)
            and found.keys() == expected.keys()
            and all(same(found[key], expected[key], rounded) for key in expected)
        )
    if isinstance(expected, tuple | list) and isinstance(found, type(expected)):
        return len(found) == len(expected) and all(map(same, found, expected))
    if not isinstance(expected, np.ndarray):
        return type(found) is type(expected) and bool(found == expected)
    if not isinstance(found, np.ndarray) or found.shape != expected.shape:
        return False
    if found.dtype.newbyteorder("=") != expected.dtype.newbyteorder("="):
        return False
    if rounded:
        return np.allclose(found, expected, rtol=4 * np.finfo(expected.dtype).eps, atol=0)
    return bool((found == expected).all())


def brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)} with strides {value.strides}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {brief(each)}" for key, each in value.items()) + "}"
    return f"{value!r:.200}"


@dataclass
class Call:
    """One rank's part in a call. ``expected`` is its result, or the errors that it may raise."""

    method: str
    args: tuple[Any, ...]
    options: dict[str, Any]
    expected: Any
    #: Arrays that the call must leave alone, each with its right contents.
    untouched: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    startable: bool = True
    fails: bool = False
    #: The plan of ghosts or halos whose method it is, which ends with the call.
    plan: Any = None
    kind: str = ""
    where: str = ""

    def run(self, comm: mpicoll.Communicator) -> None:
        self.check(lambda: getattr(self.plan or comm, self.method)(*self.args, **self.options))

    def start(self, comm: mpicoll.Communicator) -> mpicoll.Handle:
        return getattr((self.plan or comm).start, self.method)(*self.args, **self.options)

    def check(self, finish: Callable[[], Any]) -> None:
        try:
            found = finish()
        except Exception as error:
            if not (self.fails and isinstance(error, self.expected)):
                error.add_note(f"in {self}")
                raise
        else:
            if self.fails or not same(found, self.expected, self.options.get("op") == "mean"):
                raise AssertionError(f"{self}\ngave {found!r}\nnot {self.expected!r}")
            if found is not self.options.get("out", found) and not isinstance(found, dict):
                raise AssertionError(f"{self}\ndid not return its out")
        if self.plan:
            self.plan.close()
        if not all(same(array, contents) for array, contents in self.untouched):
            raise AssertionError(f"{self}\nchanged an array that it should have left alone")

    def __str__(self) -> str:
        words = [*map(brief, self.args), *(f"{k}={brief(v)}" for k, v in self.options.items())]
        return f"{self.where}: {self.method}({', '.join(words)})"


class Draw:
    """Draws one call. ``rng`` runs alike on all of ``comm``'s ranks, and ``whim`` does not."""

    def __init__(self, comm: mpicoll.Communicator, rng: Random, whim: Random, largest: int) -> None:
        self.comm, self.rng, self.whim, self.largest = comm, rng, whim, largest
        self.rank, self.size = comm.rank, comm.size
        self.root = rng.randrange(comm.size)
        self.at_root = self.rank == self.root
        self.untouched: list[tuple[np.ndarray, np.ndarray]] = []

    def call(self) -> Call:
        [kind] = self.rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
        call: Call = getattr(self, kind)()
        call.kind, call.untouched = kind, self.untouched
        return call

    # Ingredients

    def shape(self, dtype: np.dtype, least: int = 0) -> list[int]:
        [most] = self.rng.choices([256, 16 << 10, 512 << 10, self.largest], [600, 340, 56, 4])
        count = max(1, int(min(most, self.largest) / 32 ** self.rng.random()) // dtype.itemsize)
        shape = [self.rng.randint(1, 7) for _ in range(self.rng.choice([0, 0, 1, 2]))]
        shape.insert(self.rng.randint(0, len(shape)), max(1, count // math.prod(shape)))
        if self.rng.random() < 0.02:
            shape[self.rng.randrange(len(shape))] = 0
        return [max(least, length) for length in shape]

    def array(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        start, count = self.rng.randrange(POOL), math.prod(shape)
        flat = pool(dtype)[start : start + count]
        if len(flat) < count:
            flat = np.resize(np.roll(pool(dtype), -start), count)
        return flat.reshape(shape)

    def arrays(self, dtypes: Sequence[np.dtype]) -> list[np.ndarray]:
        """One for each rank, all of one shape."""
        dtype = self.rng.choice(dtypes)
        shape = self.shape(dtype)
        return [self.array(shape, dtype) for _ in range(self.size)]

    def uneven(self, shape: Sequence[int], dtype: np.dtype, axis: int) -> list[np.ndarray]:
        """One for each rank, in half of all draws with different lengths on an axis."""
        lengths = [shape[axis]] * self.size
        if self.rng.random() < 0.5:
            lengths = [self.rng.randint(0, length) for length in lengths]
        return [self.array([*shape[:axis], n, *shape[axis + 1 :]], dtype) for n in lengths]

    def sizes(self, length: int) -> list[int] | None:
        if self.rng.random() < 0.7:
            return None
        cuts = sorted(self.rng.randint(0, length) for _ in range(self.size - 1))
        return list(map(operator.sub, [*cuts, length], [0, *cuts]))

    def piece(self, x: np.ndarray, axis: int, sizes: list[int] | None) -> np.ndarray:
        cuts = self.size if sizes is None else np.cumsum(sizes[:-1], dtype=int)
        return np.array_split(x, cuts, axis)[self.rank]

    def buffer(self, like: np.ndarray) -> np.ndarray:
        """A zeroed array in a memory layout of this rank's own choice."""
        shape, dtype, choice = like.shape, like.dtype, self.whim.random()
        if choice < 0.6 or not shape:
            return np.zeros(shape, dtype)
        if choice < 0.7:
            shared = self.comm.shared_empty(shape, dtype)
            shared[...] = np.zeros((), dtype)
            return shared
        if choice < 0.8:
            return np.zeros(shape, dtype, order="F")
        if choice < 0.9:
            return np.zeros((*shape, 2), dtype)[..., 1]
        if choice < 0.95:
            return np.zeros(shape, dtype)[::-1]
        return np.zeros(shape, dtype.newbyteorder())

    def copy(self, contents: np.ndarray) -> np.ndarray:
        x = self.buffer(contents)
        x[...] = contents
        return x

    def input(self, contents: np.ndarray) -> np.ndarray:
        x = self.copy(contents)
        self.untouched.append((x, contents))
        return x

    def make(self, method: str, x: Any, expected: Any, *args: Any, **options: Any) -> Call:
        """A call on a copy of ``x``, with or without ``out``, and sometimes in place."""
        choice = self.whim.random()
        if expected is not None and choice < 0.6:
            fits = x is not None and (x.shape, x.dtype) == (expected.shape, expected.dtype)
            if fits and choice < 0.15:
                x = self.copy(x)
                return Call(method, (x, *args), {**options, "out": x}, expected)
            options["out"] = self.buffer(expected)
        return Call(method, (None if x is None else self.input(x), *args), options, expected)

    def reduction(self) -> tuple[list[np.ndarray], Any]:
        xs = self.arrays(NUMERIC)
        return xs, self.rng.choice(OPS[xs[0].dtype.kind])

    # Calls

    def allreduce(self) -> Call:
        xs, op = self.reduction()
        return self.make("allreduce", xs[self.rank], reduced(xs, op), op=op)

    def reduce(self) -> Call:
        xs, op = self.reduction()
        expected = reduced(xs, op) if self.at_root else None
        return self.make("reduce", xs[self.rank], expected, op=op, root=self.root)

    def scan(self) -> Call:
        xs, op = self.reduction()
        op = "sum" if op == "mean" else op
        exclusive = op in ("sum", "or", "xor") and self.rng.random() < 0.5
        before = xs[: self.rank + (not exclusive)] or [np.zeros_like(xs[0])]
        return self.make("scan", xs[self.rank], reduced(before, op), op=op, exclusive=exclusive)

    def reduce_scatter(self) -> Call:
        xs, op = self.reduction()
        axis = self.rng.randrange(xs[0].ndim)
        sizes = self.sizes(xs[0].shape[axis])
        expected = self.piece(reduced(xs, op), axis, sizes)
        return self.make("reduce_scatter", xs[self.rank], expected, op=op, axis=axis, sizes=sizes)

    def broadcast(self) -> Call:
        x = self.arrays(MOVABLE)[self.root]
        return self.make("broadcast", x if self.at_root else None, x, root=self.root)

    def _gathered(self) -> tuple[np.ndarray, np.ndarray, int]:
        dtype = self.rng.choice(MOVABLE)
        shape = self.shape(dtype)
        axis = self.rng.randrange(len(shape))
        xs = self.uneven(shape, dtype, axis)
        return xs[self.rank], np.concatenate(xs, axis), axis

    def allgather(self) -> Call:
        x, whole, axis = self._gathered()
        return self.make("allgather", x, whole, axis=axis)

    def gather(self) -> Call:
        x, whole, axis = self._gathered()
        return self.make("gather", x, whole if self.at_root else None, axis=axis, root=self.root)

    def scatter(self) -> Call:
        x = self.arrays(MOVABLE)[self.root]
        axis = self.rng.randrange(x.ndim)
        sizes = self.sizes(x.shape[axis])
        options = {"axis": axis, "root": self.root, "sizes": sizes}
        return self.make(
            "scatter", x if self.at_root else None, self.piece(x, axis, sizes), **options
        )

    def alltoall(self) -> Call:
        dtype = self.rng.choice(MOVABLE)
        shape = self.shape(dtype)
        split, concat = self.rng.randrange(len(shape)), self.rng.randrange(len(shape))
        xs = self.uneven(shape, dtype, concat)
        sizes = [self.sizes(x.shape[split]) for x in xs]
        if split != concat or None in sizes:
            sizes = [sizes[0] if split != concat else None] * self.size
        pieces = [self.piece(x, split, each) for x, each in zip(xs, sizes, strict=True)]
        options = {"split_axis": split, "concat_axis": concat, "sizes": sizes[self.rank]}
        return self.make("alltoall", xs[self.rank], np.concatenate(pieces, concat), **options)

    def argmax(self) -> Call:
        method, dtype = self.rng.choice(["argmax", "argmin"]), self.rng.choice(REAL)
        shape = self.shape(dtype, least=1)
        xs = np.stack([self.array(shape, dtype) for _ in range(self.size)])
        best = int(getattr(xs, method)())
        expected = (xs.flat[best], *divmod(best, xs[0].size))
        return Call(method, (self.input(xs[self.rank]),), {}, expected)

    def barrier(self) -> Call:
        return Call("barrier", (), {}, None)

    def scalar(self) -> Call:
        kind = self.rng.choice([int, float, np.float32, np.int64])
        values = [kind(self.rng.randint(-1000, 1000)) for _ in range(self.size)]
        op = self.rng.choice([sum, min, max])
        return Call("allreduce", (values[self.rank], op.__name__), {}, op(values))

    def many(self) -> Call:
        """A dict of arrays, with the keys in an order of this rank's own."""
        named = {f"key{index}": self.arrays(REAL) for index in range(self.rng.randint(1, 5))}
        x = {
            key: self.input(named[key][self.rank]) for key in self.whim.sample([*named], len(named))
        }
        method, serial = self.rng.choice(
            [
                ("allreduce", lambda xs: reduced(xs, "sum")),
                ("allgather", np.concatenate),
                ("broadcast", operator.itemgetter(0)),
                ("alltoall", lambda xs: np.concatenate([self.piece(x, 0, None) for x in xs])),
            ]
        )
        given = None if method == "broadcast" and self.rank else x
        return Call(method, (given,), {}, {key: serial(xs) for key, xs in named.items()})

    def sendrecv(self) -> Call:
        xs, shift = self.arrays(MOVABLE), self.rng.randrange(self.size)
        dest, source = (self.rank + shift) % self.size, (self.rank - shift) % self.size
        return self.make("sendrecv", xs[self.rank], xs[source], dest, source, tag=shift)

    def send(self) -> Call:
        """One rank sends to another. The rest have None for a peer."""
        x, tag = self.arrays(MOVABLE)[0], self.rng.randrange(3)
        dest = self.rng.choice([rank for rank in range(self.size) if rank != self.root] or [None])
        if self.rank == dest:
            options = {"out": self.buffer(x)} if self.whim.random() < 0.5 else {}
            return Call("recv", (self.root,), {"tag": tag, **options}, x)
        return Call("send", (self.input(x), dest if self.at_root else None), {"tag": tag}, None)

    def objects(self) -> Call:
        values = [(rank, x) for rank, x in enumerate(self.arrays(REAL))]
        mine, root = values[self.rank], {"root": self.root}
        choices = [
            ("allgather_object", (mine,), {}, values),
            ("gather_object", (mine,), root, values if self.at_root else None),
            ("broadcast_object", (mine,), root, values[self.root]),
            ("scatter_object", (values if self.at_root else None,), root, mine),
            ("alltoall_object", (values,), {}, [mine] * self.size),
        ]
        return Call(*self.rng.choice(choices), startable=False)

    def share(self) -> Call:
        x = self.arrays(MOVABLE)[self.root]
        given = self.input(x) if self.at_root else None
        return Call("share", (given,), {"root": self.root}, x, startable=False)

    def exact(self) -> Call:
        dtype = np.dtype(self.rng.choice(["f4", "f8"]))
        xs = self.uneven(self.shape(dtype), dtype, 0)
        x, whole = self.input(xs[self.rank]), np.concatenate(xs, dtype=np.float64)
        if (choice := self.rng.random()) < 0.2:
            return Call("exact_sum", (x, 0), {}, np.asarray(whole.sum(0)))
        if choice < 0.6:
            return Call("exact_sum", (x,), {}, float(whole.sum()))
        return Call("exact_dot", (x, x), {}, float((whole * whole).sum()))

    def _layout(self, shape: Sequence[int]) -> mpicoll.Layout:
        grid, left = [1] * len(shape), self.size
        while left > 1:
            factor = next(each for each in range(2, left + 1) if left % each == 0)
            grid[self.rng.randrange(len(shape))] *= factor
            left //= factor
        return mpicoll.Layout(shape, grid)

    def blocks(self) -> Call:
        whole = self.arrays(MOVABLE)[0]
        src, dst = self._layout(whole.shape), self._layout(whole.shape)
        mine = whole[src.slices(self.rank)]
        choice = self.rng.random()
        if choice < 0.5:
            return self.make("redistribute", mine, whole[dst.slices(self.rank)], src, dst)
        if choice < 0.75:
            return self.make("assemble", mine, whole, src)
        return self.make("distribute", whole if self.at_root else None, mine, src, root=self.root)

    def part(self) -> Call:
        """``assemble`` with an index."""
        whole = self.arrays(MOVABLE)[0]
        layout, rng = self._layout(whole.shape), self.rng

        def entry(n: int) -> int | slice:
            if n and rng.random() < 0.3:
                return rng.randrange(-n, n)
            ends = (rng.choice([None, rng.randint(-n, n)]) for _ in range(2))
            return slice(*ends, rng.choice([None, 2, -1, -3]))

        index, root = (*map(entry, whole.shape), ...), rng.choice([None, self.root])
        expected = whole[index] if root in (None, self.rank) else None
        mine = whole[layout.slices(self.rank)]
        return self.make("assemble", mine, expected, layout, root=root, index=index)

    def reduce_axes(self) -> Call:
        dtype, op = np.dtype(self.rng.choice(["f8", "i4", "u1"])), self.rng.choice([np.sum, np.max])
        whole = self.array(self.shape(dtype, least=1), dtype)
        layout = self._layout(whole.shape)
        axes = tuple(self.rng.sample(range(whole.ndim), self.rng.randint(1, whole.ndim)))
        mine = self.input(whole[layout.slices(self.rank)])
        return Call("reduce_axes", (mine, layout, axes, op.__name__), {}, op(whole, axes))

    def partition(self) -> Call:
        """Points on a line, as many for each rank, which so go to the ranks in their order."""
        each = self.rng.randint(1, 500)
        places = np.array(self.rng.sample(range(each * self.size), each * self.size))
        mine = self.piece(places, 0, self.sizes(len(places)))
        points = self.input(np.outer(mine, [3.0, 1.0][: self.rng.randint(1, 2)]))
        return Call("partition", (points,), {}, mine // each)

    def halo(self) -> Call:
        dtype, width = self.rng.choice(NUMERIC), self.rng.randint(1, 2)
        whole = self.array(self.shape(dtype, least=self.size), dtype)
        layout = self._layout(whole.shape)
        box = layout.slices(self.rank)
        expected = np.pad(whole, width, "wrap")[
            tuple(slice(each.start, each.stop + 2 * width) for each in box)
        ]
        x = self.copy(np.pad(whole[box], width))
        return Call("exchange_halo", (x, layout, width), {"periodic": True}, expected)

    def function(self) -> Call:
        xs = self.arrays([np.dtype("i8")])
        return Call("allreduce", (self.input(xs[self.rank]), _larger), {}, reduced(xs, "max"))

    def _rows(self, dtypes: Sequence[np.dtype]) -> list[np.ndarray]:
        dtype = self.rng.choice(dtypes)
        return self.uneven(self.shape(dtype), dtype, 0)

    def _integers(self, low: int, high: int, count: int) -> np.ndarray:
        return low + (self.array([count], np.dtype("u4")) * 7919 % (high - low)).astype(np.int64)

    def route(self) -> Call:
        xs = self._rows(MOVABLE)
        dests = [self._integers(-1, self.size, len(x)) for x in xs]
        arrived = np.concatenate([x[d == self.rank] for x, d in zip(xs, dests, strict=True)])
        return Call("route", (self.input(xs[self.rank]), dests[self.rank]), {}, arrived)

    def sort(self) -> Call:
        xs = self._rows(MOVABLE)
        keys = [self.array([len(x)], REAL[0]) for x in xs]
        order = self.piece(np.argsort(np.concatenate(keys), kind="stable"), 0, None)
        expected = np.concatenate(keys)[order], np.concatenate(xs)[order]
        return Call("sort", (self.input(keys[self.rank]), self.input(xs[self.rank])), {}, expected)

    def ghosts(self) -> Call:
        xs = self._rows([np.dtype(name) for name in ("f8", "i4", "c16")])
        whole, mine = np.concatenate(xs), xs[self.rank]
        wanted = [self._integers(0, max(len(whole), 1), len(x)) for x in xs]
        first = sum(map(len, xs[: self.rank]))
        if self.rng.random() < 0.5:
            plan = self.comm.ghosts(len(mine), wanted[self.rank])
        else:
            plan = self.comm.ghosts((first + np.arange(len(mine))) << 40, wanted[self.rank] << 40)
        if self.rng.random() < 0.5:
            call = self.make("forward", mine, whole[wanted[self.rank]])
        else:
            np.add.at(whole, np.concatenate(wanted), whole.copy())
            expected = whole[first : first + len(mine)]
            call = Call("reverse", (self.input(mine), self.copy(mine)), {}, expected)
        call.plan = plan
        return call

    def halo_plan(self) -> Call:
        exchange = self.halo()
        x, layout, width = exchange.args
        plan = self.comm.halo(layout, width, periodic=True)
        return Call("forward", (x,), {}, exchange.expected, plan=plan)

    def mistake(self) -> Call:
        """One rank disagrees with the rest, or passes a bad argument. No output may change."""
        x = self.array(self.shape(REAL[0], least=1), REAL[0])
        usual = "allreduce", x, {}
        mistakes = [
            (usual, ("allreduce", np.append(x, 0), {})),
            (usual, ("allreduce", x[np.newaxis], {})),
            (usual, ("allreduce", x.astype(np.int64), {})),
            (usual, ("allreduce", x, {"op": "max"})),
            (usual, ("scan", x, {})),
            (usual, ("barrier", None, {})),
            (("broadcast", x, {"root": 0}), ("broadcast", x, {"root": self.size - 1})),
        ]
        odd_error: Any = mpicoll.MismatchError
        error: Any = mpicoll.MismatchError
        if self.size == 1 or self.rng.random() < 0.3:
            mistakes = [
                (usual, ("allreduce", x, {"op": "median"})),
                (usual, ("allreduce", x.astype("S3"), {})),
                (usual, ("reduce", x, {"root": self.size})),
            ]
            odd_error, error = (TypeError, ValueError), mpicoll.PeerError
        method, given, options = self.rng.choice(mistakes)[self.at_root]
        args = ()
        if given is not None:
            args, options = (
                (self.input(given),),
                {**options, "out": self.input(np.ones_like(given))},
            )
        return Call(method, args, options, odd_error if self.at_root else error, fails=True)


#: How often each of Draw's calls comes up.
WEIGHTS = {
    "allreduce": 20,
    "reduce": 5,
    "scan": 5,
    "reduce_scatter": 5,
    "broadcast": 8,
    "allgather": 7,
    "gather": 5,
    "scatter": 5,
    "alltoall": 6,
    "argmax": 3,
    "barrier": 4,
    "scalar": 6,
    "many": 3,
    "sendrecv": 3,
    "send": 3,
    "objects": 2,
    "share": 1,
    "exact": 2,
    "blocks": 3,
    "part": 1,
    "reduce_axes": 1,
    "partition": 1,
    "halo": 1,
    "function": 1,
    "route": 3,
    "sort": 1,
    "ghosts": 2,
    "halo_plan": 1,
    "mistake": 4,
}
