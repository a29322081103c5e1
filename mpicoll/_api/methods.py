"""The calls that exist twice: on a communicator, and on its ``start``, where they give a handle."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mpicoll._base.wildcard import Wildcard
from mpicoll._collectives import agreements, blocks, from_root, joins, messages, reductions, totals
from mpicoll._launch.settings import UNSET
from mpicoll._layout import Layout

_Op = str | np.ufunc


class ArrayMethods:
    """Below, ``xs`` stands for the ranks' inputs in rank order."""

    _submit: Callable[..., Any]

    def allreduce(self, x: Any, op: _Op = "sum", *, out: Any = None) -> Any:
        """``xs`` reduced element by element. ``x`` may be a dict of arrays.

        ``op`` is "sum", "prod", "min", "max", "mean", "and", "or", "xor" or a binary NumPy ufunc.
        """
        return self._submit(reductions.allreduce, x=x, op=op, out=out)

    def reduce(self, x: Any, op: _Op = "sum", *, root: int = 0, out: Any = None) -> Any:
        """What ``allreduce`` gives, on ``root``, and None elsewhere."""
        return self._submit(reductions.reduce, x=x, op=op, root=root, out=out)

    def scan(self, x: Any, op: _Op = "sum", *, exclusive: bool = False, out: Any = None) -> Any:
        """``xs[:rank + 1]`` reduced, or ``xs[:rank]`` if exclusive, which needs an identity."""
        return self._submit(reductions.scan, x=x, op=op, exclusive=exclusive, out=out)

    def reduce_scatter(
        self,
        x: Any,
        op: _Op = "sum",
        *,
        axis: int = 0,
        sizes: Sequence[int] | None = None,
        out: Any = None,
    ) -> Any:
        """This rank's piece of the reduction, cut as ``np.array_split`` does or into ``sizes``."""
        return self._submit(reductions.reduce_scatter, x=x, op=op, axis=axis, sizes=sizes, out=out)

    def broadcast(self, x: Any = None, *, root: int = 0, out: Any = None) -> Any:
        """The root's array, or dict of arrays. The other ranks need pass nothing."""
        return self._submit(from_root.broadcast, x=x, root=root, out=out)

    def allgather(
        self, x: Any, *, axis: int = 0, out: Any = None, return_sizes: bool = False
    ) -> Any:
        """``np.concatenate(xs, axis)``. Lengths on ``axis`` may differ, and ``x`` may be a dict.

        Scalars give shape ``(size,)``. ``return_sizes`` gives ``(result, lengths by source)``.
        """
        return self._submit(joins.allgather, x=x, axis=axis, out=out, return_sizes=return_sizes)

    def gather(
        self, x: Any, *, axis: int = 0, root: int = 0, out: Any = None, return_sizes: bool = False
    ) -> Any:
        """What ``allgather`` gives, on ``root``. Elsewhere None takes the place of the result."""
        return self._submit(
            joins.gather, x=x, axis=axis, root=root, out=out, return_sizes=return_sizes
        )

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
        return self._submit(from_root.scatter, x=x, axis=axis, root=root, sizes=sizes, out=out)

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

        ``sizes[j]`` is the length sent to rank ``j``. If ``x`` is a dict, ``sizes`` may be one too.
        ``return_sizes`` gives ``(result, lengths by source)``.
        """
        return self._submit(
            joins.alltoall,
            x=x,
            split_axis=split_axis,
            concat_axis=concat_axis,
            sizes=sizes,
            out=out,
            return_sizes=return_sizes,
        )

    def argmax(self, x: Any) -> Any:
        """``(value, rank, local flat index)`` of the largest element on any rank.

        NaN wins, and then the lowest rank. Ranks with empty arrays are skipped.
        """
        return self._submit(totals.argmax, x=x)

    def argmin(self, x: Any) -> Any:
        """Like ``argmax``, for the smallest element."""
        return self._submit(totals.argmin, x=x)

    def exact_sum(self, x: Any) -> Any:
        """The sum of all elements on all ranks, rounded once: the same on any number of ranks."""
        return self._submit(totals.exact_sum, x=x)

    def exact_dot(self, x: Any, y: Any) -> Any:
        """The sum of ``x * y`` over all ranks, with exact products, rounded once."""
        return self._submit(totals.exact_dot, x=x, y=y)

    def exact_vdot(self, x: Any, y: Any) -> Any:
        """Like ``exact_dot``, with ``x`` conjugated."""
        return self._submit(totals.exact_vdot, x=x, y=y)

    def barrier(self, *, timeout: float | None = UNSET) -> Any:
        """Returns once all ranks have called it. ``timeout`` replaces the communicator's."""
        return self._submit(agreements.barrier, timeout=timeout)

    def send(self, x: Any, dest: int | None, *, tag: int = 0) -> Any:
        """Sends an array with its shape and dtype. It may wait for its ``recv``, at any size."""
        return self._submit(messages.send, x=x, dest=dest, tag=tag)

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
        return self._submit(messages.recv, source=source, tag=tag, out=out, timeout=timeout)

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
        return self._submit(messages.sendrecv, x=x, dest=dest, source=source, tag=tag, out=out)

    def distribute(self, x: Any, layout: Layout, *, root: int = 0, out: Any = None) -> Any:
        """This rank's block of the root's whole array. The other ranks may pass None."""
        return self._submit(from_root.distribute, x=x, layout=layout, root=root, out=out)

    def assemble(self, x: Any, layout: Layout, *, root: int | None = None, out: Any = None) -> Any:
        """The whole array from the ranks' blocks: on all, or on ``root`` and None elsewhere."""
        return self._submit(blocks.assemble, x=x, layout=layout, root=root, out=out)

    def redistribute(self, x: Any, src: Layout, dst: Layout, *, out: Any = None) -> Any:
        """This rank's block in ``dst``, given its block in ``src``."""
        return self._submit(blocks.redistribute, x=x, src=src, dst=dst, out=out)

    def exchange_halo(
        self,
        x: Any,
        layout: Layout,
        width: int | Sequence[int] = 1,
        periodic: bool | Sequence[bool] = False,
    ) -> Any:
        """Fills the halo of ``x``, this rank's block padded by ``width``, and gives ``x``.

        Corners are filled too. Cells outside a boundary that is not periodic are left alone.
        """
        return self._submit(
            blocks.exchange_halo, x=x, layout=layout, width=width, periodic=periodic
        )
