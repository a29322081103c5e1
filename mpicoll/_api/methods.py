"""The calls. Each is a signature, its documentation, and the planner that gives it its meaning.

``methods.pyi`` has their types.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mpicoll._api import patterns
from mpicoll._api.planned import ARRAY, DEST, OP, OPAQUE, SIZES, SOURCE, TAG, TIMEOUT, planned
from mpicoll._base.wildcard import Wildcard
from mpicoll._calls import (
    agreements,
    axes,
    blocks,
    exact_sums,
    extremes,
    gathers,
    messages,
    objects,
    partitioning,
    reductions,
    rooted,
    routing,
    sharing,
    sorting,
)
from mpicoll._core import engine
from mpicoll._launch.settings import UNSET
from mpicoll._layout import Layout


class ArrayMethods(engine.Caller):
    """Each of these also exists under ``comm.start``. All but the messages are collective.

    ``xs`` stands for the list of all ranks' ``x``, in rank order. ``x`` may be a dict of arrays,
    and ``op`` and ``sizes`` may then be dicts too. ``out`` is an array to hold the result.
    ``return_sizes=True`` gives ``(result, the length that came from each rank)``.
    """

    @planned(reductions.allreduce, x=ARRAY, op=OP, out=ARRAY)
    def allreduce(self, x: Any, op: Any = "sum", *, out: Any = None) -> Any:
        """``xs`` reduced element by element.

        ``op`` is "sum", "prod", "min", "max", "mean", "and", "or", "xor", a binary NumPy ufunc,
        one of mpi4py's predefined ops, or an associative function of two whole arrays.
        """

    @planned(reductions.reduce, x=ARRAY, op=OP, out=ARRAY)
    def reduce(self, x: Any, op: Any = "sum", *, root: int = 0, out: Any = None) -> Any:
        """What ``allreduce`` gives, on ``root``, and None elsewhere."""

    @planned(reductions.scan, x=ARRAY, op=OP, out=ARRAY)
    def scan(self, x: Any, op: Any = "sum", *, exclusive: bool = False, out: Any = None) -> Any:
        """``xs[:rank + 1]`` reduced, or ``xs[:rank]`` if exclusive.

        An exclusive scan gives rank 0 the op's identity, so it refuses min, max and mean.
        """

    @planned(reductions.reduce_scatter, x=ARRAY, op=OP, sizes=SIZES, out=ARRAY)
    def reduce_scatter(
        self,
        x: Any,
        op: Any = "sum",
        *,
        axis: int = 0,
        sizes: Sequence[int] | None = None,
        out: Any = None,
    ) -> Any:
        """This rank's piece of the reduction, cut as ``np.array_split`` does or into ``sizes``."""

    @planned(rooted.broadcast, x=ARRAY, out=ARRAY)
    def broadcast(self, x: Any = None, *, root: int = 0, out: Any = None) -> Any:
        """The root's array. The other ranks need pass nothing."""

    @planned(gathers.allgather, x=ARRAY, out=ARRAY)
    def allgather(
        self, x: Any, *, axis: int = 0, out: Any = None, return_sizes: bool = False
    ) -> Any:
        """``np.concatenate(xs, axis)``. Lengths on ``axis`` may differ. Scalars give a vector."""

    @planned(gathers.gather, x=ARRAY, out=ARRAY)
    def gather(
        self, x: Any, *, axis: int = 0, root: int = 0, out: Any = None, return_sizes: bool = False
    ) -> Any:
        """What ``allgather`` gives, on ``root``, and None elsewhere."""

    @planned(rooted.scatter, x=ARRAY, sizes=SIZES, out=ARRAY)
    def scatter(
        self,
        x: Any = None,
        *,
        axis: int = 0,
        root: int = 0,
        sizes: Sequence[int] | None = None,
        out: Any = None,
    ) -> Any:
        """This rank's piece of the root's array, cut as by ``np.array_split`` or ``sizes``."""

    @planned(gathers.alltoall, x=ARRAY, sizes=SIZES, out=ARRAY)
    def alltoall(
        self,
        x: Any,
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        sizes: Sequence[int] | Mapping[Any, Sequence[int]] | None = None,
        out: Any = None,
        return_sizes: bool = False,
    ) -> Any:
        """Sends piece ``j`` of ``x`` to rank ``j``, and concatenates the arrivals in rank order.

        ``sizes[j]`` is the length sent to rank ``j``. By default ``np.array_split`` cuts ``x``.
        """

    @planned(routing.route, x=ARRAY, dest=ARRAY, rows=ARRAY)
    def route(self, x: Any, dest: Any, *, rows: Any = None, return_sizes: bool = False) -> Any:
        """Sends row ``i`` of ``x`` to rank ``dest[i]``, or drops it if that is -1.

        With ``rows``, ``x[rows[i]]`` goes there instead, so a row can go to several ranks. Rows
        arrive in the order of their senders' ranks, and then in the order that each sender gave.
        """

    @planned(sorting.sort, keys=ARRAY, values=ARRAY)
    def sort(self, keys: Any, values: Any = None) -> Any:
        """This rank's piece of all ranks' keys in stable order, cut as ``np.array_split`` does.

        With ``values``, which has a row for each key, it gives ``(keys, values)``.
        """

    @planned(patterns.ghosts, owned=ARRAY, wanted=ARRAY)
    def ghosts(self, owned: Any, wanted: Any) -> Any:
        """A plan for fetching the rows with the ids ``wanted``, and for reducing into them.

        ``owned`` holds the global id of each of this rank's rows. If the ids run from 0 through the
        ranks in order, all ranks may pass their number of rows instead.
        """

    @planned(patterns.halo)
    def halo(
        self,
        layout: Layout | Mapping[Any, Layout],
        width: Any = 1,
        periodic: Any = False,
        *,
        corners: bool = True,
        boundary: Any = None,
    ) -> Any:
        """A plan for the halos of blocks that are padded as ``np.pad`` does with ``width``.

        Past an edge that is not periodic, ``boundary`` fills the halo as ``np.pad`` would: "edge",
        "reflect", "symmetric" or a number, or one for each axis. A dict of layouts is for a dict of
        arrays, and may have a dict of boundaries.
        """

    @planned(partitioning.partition, points=ARRAY, weights=ARRAY)
    def partition(self, points: Any, weights: Any = None) -> Any:
        """A rank for each point, to pass to ``route``: compact regions of about equal weight."""

    @planned(objects.alltoall_object, objs=OPAQUE)
    def alltoall_object(self, objs: Iterable[Any]) -> Any:
        """Sends ``objs[j]`` to rank ``j``, by pickle, and lists the arrivals in rank order."""

    @planned(extremes.argmax, x=ARRAY)
    def argmax(self, x: Any) -> Any:
        """``(value, rank, local flat index)`` of the largest element on any rank.

        NaN wins, and then the lowest rank. Ranks with empty arrays are skipped.
        """

    @planned(extremes.argmin, x=ARRAY)
    def argmin(self, x: Any) -> Any:
        """Like ``argmax``, for the smallest element."""

    @planned(exact_sums.exact_sum, x=ARRAY)
    def exact_sum(self, x: Any, axis: int | None = None) -> Any:
        """The sum of all elements on all ranks, rounded once: the same on any number of ranks.

        With ``axis``, which must be the axis that is split among the ranks, it sums only along it.
        """

    @planned(exact_sums.exact_dot, x=ARRAY, y=ARRAY)
    def exact_dot(self, x: Any, y: Any, axis: int | None = None) -> Any:
        """The sum of ``x * y`` over all ranks, with exact products, rounded once."""

    @planned(exact_sums.exact_vdot, x=ARRAY, y=ARRAY)
    def exact_vdot(self, x: Any, y: Any, axis: int | None = None) -> Any:
        """Like ``exact_dot``, with ``x`` conjugated."""

    @planned(agreements.barrier, timeout=TIMEOUT)
    def barrier(self, *, timeout: float | None = UNSET) -> Any:
        """Returns once all ranks have called it. ``timeout`` replaces the communicator's."""

    @planned(messages.send, x=ARRAY, dest=DEST, tag=TAG)
    def send(self, x: Any, dest: int | None, *, tag: int = 0) -> Any:
        """Sends an array with its shape and dtype. It may wait for its ``recv``, at any size."""

    @planned(messages.recv, source=SOURCE, tag=TAG, out=ARRAY, timeout=TIMEOUT)
    def recv(
        self,
        source: int | Wildcard | None,
        *,
        tag: int | Wildcard = 0,
        out: Any = None,
        timeout: float | None = UNSET,
    ) -> Any:
        """The next array from ``source`` with ``tag``, either of which may be ``mpicoll.ANY``.

        An ``out`` that does not fit consumes the message, and raises on this rank alone.
        """

    @planned(messages.sendrecv, x=ARRAY, dest=DEST, source=SOURCE, tag=TAG, out=ARRAY)
    def sendrecv(
        self,
        x: Any,
        dest: int | None,
        source: int | Wildcard | None,
        *,
        tag: int = 0,
        out: Any = None,
    ) -> Any:
        """Sends and receives at once, so it cannot deadlock. A peer of None skips its half."""

    @planned(rooted.distribute, x=ARRAY, out=ARRAY, exact_shapes=True)
    def distribute(self, x: Any, layout: Layout, *, root: int = 0, out: Any = None) -> Any:
        """This rank's block of the root's whole array. The other ranks may pass None."""

    @planned(blocks.assemble, x=ARRAY, out=ARRAY, exact_shapes=True)
    def assemble(
        self, x: Any, layout: Layout, *, root: int | None = None, index: Any = None, out: Any = None
    ) -> Any:
        """The whole array from the ranks' blocks: on all, or on ``root`` and None elsewhere.

        With an ``index`` of integers and slices it gives ``whole[index]``, and moves only that.
        """

    @planned(axes.reduce_axes, x=ARRAY, op=OP, exact_shapes=True)
    def reduce_axes(self, x: Any, layout: Layout, axis: Any = None, op: Any = "sum") -> Any:
        """``np.sum(whole, axis)`` on every rank, from the ranks' blocks, or the same for ``op``.

        "mean" is over the cells, and not over the ranks.
        """

    @planned(blocks.redistribute, x=ARRAY, out=ARRAY, exact_shapes=True)
    def redistribute(self, x: Any, src: Layout, dst: Layout, *, out: Any = None) -> Any:
        """This rank's block in ``dst``, given its block in ``src``."""

    @planned(blocks.exchange_halo, x=ARRAY, exact_shapes=True)
    def exchange_halo(
        self,
        x: Any,
        layout: Layout,
        width: int | Sequence[int] = 1,
        periodic: bool | Sequence[bool] = False,
    ) -> Any:
        """Fills the halo of ``x``, this rank's block padded by ``width``, and gives ``x``.

        ``width`` and ``periodic`` are one value, or one for each axis. Corners are filled too.
        Cells outside a boundary that is not periodic are left alone.
        """


class Starter(ArrayMethods):
    """``comm.start``: the same calls, which return a ``Handle`` at once."""


class Methods(ArrayMethods):
    """The calls that end in ``_object`` move anything that can be pickled, of any size."""

    @planned(objects.broadcast_object, obj=OPAQUE)
    def broadcast_object(self, obj: Any = None, *, root: int = 0) -> Any:
        """A copy of the root's object, by pickle."""

    @planned(objects.allgather_object, obj=OPAQUE)
    def allgather_object(self, obj: Any) -> list[Any]:
        """The ranks' objects, in rank order."""

    @planned(objects.gather_object, obj=OPAQUE)
    def gather_object(self, obj: Any, *, root: int = 0) -> list[Any] | None:
        """The ranks' objects on ``root``, and None elsewhere."""

    @planned(objects.scatter_object, objs=OPAQUE)
    def scatter_object(self, objs: Iterable[Any] | None = None, *, root: int = 0) -> Any:
        """The root's ``objs[rank]``."""

    @planned(messages.send_object, obj=OPAQUE, dest=DEST, tag=TAG)
    def send_object(self, obj: Any, dest: int | None, *, tag: int = 0) -> None:
        """Like ``send``, for any object that can be pickled."""

    @planned(messages.recv_object, source=SOURCE, tag=TAG, timeout=TIMEOUT)
    def recv_object(
        self,
        source: int | Wildcard | None,
        *,
        tag: int | Wildcard = 0,
        timeout: float | None = UNSET,
    ) -> Any:
        """Like ``recv``, for what ``send_object`` sent."""

    @planned(sharing.share, x=ARRAY)
    def share(self, x: Any = None, *, root: int = 0) -> Any:
        """The root's array, read-only, in host memory that each node holds once."""


class OwnCalls(Methods):
    """All public calls, and those from which mpicoll makes its others."""

    @planned(messages.probe, source=SOURCE, tag=TAG)
    def probe(self, source: int | Wildcard | None, tag: int | Wildcard) -> messages.Message | None:
        """The next message that suits, once it has come."""

    @planned(messages.send_bytes, obj=OPAQUE, dest=DEST, tag=TAG)
    def send_bytes(self, obj: bytes, dest: int, tag: int) -> Any:
        """Like ``send_object``, for what needs no pickling."""

    @planned(messages.recv_bytes, source=SOURCE, tag=TAG)
    def recv_bytes(self, source: int | Wildcard, tag: int) -> Any:
        """The sender and the bytes."""

    @planned(objects.print, values=OPAQUE, sep=OPAQUE, end=OPAQUE)
    def print(self, values: Iterable[Any], sep: str | None, end: str | None) -> list[str] | None:
        """The ranks' lines on rank 0."""

    @planned(objects.allgather_pickles, obj=OPAQUE)
    def allgather_pickles(self, obj: Any) -> list[bytes]:
        """The ranks' objects, still pickled."""

    @planned(agreements.split, color=OPAQUE, key=OPAQUE, board=OPAQUE)
    def split(self, color: Any, key: Any, board: tuple[int, int, int]) -> bytes:
        """What ``agreements.group_of`` reads."""

    @planned(agreements.guard, error=OPAQUE)
    def guard(self, depth: int, failed: bool, error: Exception | None) -> bool | None:
        """Ends a guard. A rank that has failed early meets the collectives that the others still
        make in the block, which makes each of them raise. It is then told to come again.
        """

    @planned(agreements.failed_cell, failure=OPAQUE)
    def failed_cell(self, failure: object) -> None:
        """Stands for the collectives that this rank has missed in a notebook's failed cell."""
