"""The types of the calls, which ``methods.py`` declares and describes.

tools/generate.py makes ``Starter`` from ``ArrayMethods``, by putting each result in a ``Handle``.
"""

# The last overload of a call takes any array at all, and so overlaps the others.
# mypy: disable-error-code="overload-overlap, overload-cannot-match"
# pyright: reportOverlappingOverload=false

from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, Literal, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mpicoll._api.patterns import Ghosts, Halo
from mpicoll._api.started import Starter as Starter
from mpicoll._base.wildcard import Wildcard
from mpicoll._calls.messages import Message
from mpicoll._core import engine
from mpicoll._layout import Layout
from mpicoll._schedule.ops import AnyOp, KeepingOp

_T = TypeVar("_T")
_Key = TypeVar("_Key")
_Number = TypeVar("_Number", bool, int, float, complex)
_Item = TypeVar("_Item", bound=np.generic)
_Other = TypeVar("_Other", bound=np.generic)
_Inexact = TypeVar("_Inexact", bound=np.inexact[Any])
_Integer = TypeVar("_Integer", bound=np.integer[Any])
_Real: TypeAlias = np.floating[Any] | np.integer[Any]
_Sizes: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
_Source: TypeAlias = int | Wildcard | None
_Axes: TypeAlias = int | Sequence[int] | None
_Entry: TypeAlias = SupportsIndex | slice | EllipsisType
_Index: TypeAlias = _Entry | tuple[_Entry, ...] | None
_Boundary: TypeAlias = Literal["edge", "reflect", "symmetric"] | complex | None
_Boundaries: TypeAlias = _Boundary | Sequence[_Boundary]

class ArrayMethods(engine.Caller):
    @overload
    def allreduce(self, x: int, op: KeepingOp = "sum", *, out: object = None) -> int: ...
    @overload
    def allreduce(self, x: int, op: Literal["mean"], *, out: object = None) -> float: ...
    @overload
    def allreduce(self, x: float, op: AnyOp = "sum", *, out: object = None) -> float: ...
    @overload
    def allreduce(
        self, x: NDArray[_Inexact], op: AnyOp = "sum", *, out: object = None
    ) -> NDArray[_Inexact]: ...
    @overload
    def allreduce(
        self, x: NDArray[_Integer], op: KeepingOp = "sum", *, out: object = None
    ) -> NDArray[_Integer]: ...
    @overload
    def allreduce(
        self, x: NDArray[Any], op: AnyOp = "sum", *, out: object = None
    ) -> NDArray[Any]: ...
    @overload
    def allreduce(
        self, x: Mapping[_Key, Any], op: AnyOp | Mapping[_Key, AnyOp] = "sum", *, out: object = None
    ) -> dict[_Key, Any]: ...
    @overload
    def allreduce(self, x: object, op: AnyOp = "sum", *, out: object = None) -> Any: ...
    @overload
    def reduce(
        self, x: int, op: KeepingOp = "sum", *, root: int = 0, out: object = None
    ) -> int | None: ...
    @overload
    def reduce(
        self, x: int, op: Literal["mean"], *, root: int = 0, out: object = None
    ) -> float | None: ...
    @overload
    def reduce(
        self, x: float, op: AnyOp = "sum", *, root: int = 0, out: object = None
    ) -> float | None: ...
    @overload
    def reduce(
        self, x: NDArray[_Inexact], op: AnyOp = "sum", *, root: int = 0, out: object = None
    ) -> NDArray[_Inexact] | None: ...
    @overload
    def reduce(
        self, x: NDArray[_Integer], op: KeepingOp = "sum", *, root: int = 0, out: object = None
    ) -> NDArray[_Integer] | None: ...
    @overload
    def reduce(
        self, x: NDArray[Any], op: AnyOp = "sum", *, root: int = 0, out: object = None
    ) -> NDArray[Any] | None: ...
    @overload
    def reduce(
        self,
        x: Mapping[_Key, Any],
        op: AnyOp | Mapping[_Key, AnyOp] = "sum",
        *,
        root: int = 0,
        out: object = None,
    ) -> dict[_Key, Any] | None: ...
    @overload
    def reduce(
        self, x: object, op: AnyOp = "sum", *, root: int = 0, out: object = None
    ) -> Any | None: ...
    @overload
    def scan(
        self, x: int, op: KeepingOp = "sum", *, exclusive: bool = False, out: object = None
    ) -> int: ...
    @overload
    def scan(
        self, x: int, op: Literal["mean"], *, exclusive: bool = False, out: object = None
    ) -> float: ...
    @overload
    def scan(
        self, x: float, op: AnyOp = "sum", *, exclusive: bool = False, out: object = None
    ) -> float: ...
    @overload
    def scan(
        self,
        x: NDArray[_Inexact],
        op: AnyOp = "sum",
        *,
        exclusive: bool = False,
        out: object = None,
    ) -> NDArray[_Inexact]: ...
    @overload
    def scan(
        self,
        x: NDArray[_Integer],
        op: KeepingOp = "sum",
        *,
        exclusive: bool = False,
        out: object = None,
    ) -> NDArray[_Integer]: ...
    @overload
    def scan(
        self, x: NDArray[Any], op: AnyOp = "sum", *, exclusive: bool = False, out: object = None
    ) -> NDArray[Any]: ...
    @overload
    def scan(
        self,
        x: Mapping[_Key, Any],
        op: AnyOp | Mapping[_Key, AnyOp] = "sum",
        *,
        exclusive: bool = False,
        out: object = None,
    ) -> dict[_Key, Any]: ...
    @overload
    def scan(
        self, x: object, op: AnyOp = "sum", *, exclusive: bool = False, out: object = None
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self,
        x: NDArray[_Inexact],
        op: AnyOp = "sum",
        *,
        axis: int = 0,
        sizes: _Sizes | Mapping[Any, _Sizes] | None = None,
        out: object = None,
    ) -> NDArray[_Inexact]: ...
    @overload
    def reduce_scatter(
        self,
        x: NDArray[_Integer],
        op: KeepingOp = "sum",
        *,
        axis: int = 0,
        sizes: _Sizes | Mapping[Any, _Sizes] | None = None,
        out: object = None,
    ) -> NDArray[_Integer]: ...
    @overload
    def reduce_scatter(
        self,
        x: NDArray[Any],
        op: AnyOp = "sum",
        *,
        axis: int = 0,
        sizes: _Sizes | Mapping[Any, _Sizes] | None = None,
        out: object = None,
    ) -> NDArray[Any]: ...
    @overload
    def reduce_scatter(
        self,
        x: Mapping[_Key, Any],
        op: AnyOp | Mapping[_Key, AnyOp] = "sum",
        *,
        axis: int = 0,
        sizes: _Sizes | Mapping[Any, _Sizes] | None = None,
        out: object = None,
    ) -> dict[_Key, Any]: ...
    @overload
    def reduce_scatter(
        self,
        x: object,
        op: AnyOp = "sum",
        *,
        axis: int = 0,
        sizes: _Sizes | Mapping[Any, _Sizes] | None = None,
        out: object = None,
    ) -> Any: ...
    @overload
    def broadcast(self, x: _Number, *, root: int = 0, out: object = None) -> _Number: ...
    @overload
    def broadcast(
        self, x: NDArray[_Item], *, root: int = 0, out: object = None
    ) -> NDArray[_Item]: ...
    @overload
    def broadcast(
        self, x: Mapping[_Key, Any], *, root: int = 0, out: object = None
    ) -> dict[_Key, Any]: ...
    @overload
    def broadcast(self, x: object = None, *, root: int = 0, out: object = None) -> Any: ...
    @overload
    def allgather(
        self,
        x: NDArray[_Item],
        *,
        axis: int = 0,
        out: object = None,
        return_sizes: Literal[False] = False,
    ) -> NDArray[_Item]: ...
    @overload
    def allgather(
        self,
        x: Mapping[_Key, Any],
        *,
        axis: int = 0,
        out: object = None,
        return_sizes: Literal[False] = False,
    ) -> dict[_Key, Any]: ...
    @overload
    def allgather(
        self, x: object, *, axis: int = 0, out: object = None, return_sizes: Literal[False] = False
    ) -> Any: ...
    @overload
    def allgather(
        self, x: NDArray[_Item], *, axis: int = 0, out: object = None, return_sizes: Literal[True]
    ) -> tuple[NDArray[_Item], Any]: ...
    @overload
    def allgather(
        self,
        x: Mapping[_Key, Any],
        *,
        axis: int = 0,
        out: object = None,
        return_sizes: Literal[True],
    ) -> tuple[dict[_Key, Any], Any]: ...
    @overload
    def allgather(
        self, x: object, *, axis: int = 0, out: object = None, return_sizes: Literal[True]
    ) -> tuple[Any, Any]: ...
    @overload
    def allgather(
        self, x: object, *, axis: int = 0, out: object = None, return_sizes: bool
    ) -> Any: ...
    @overload
    def gather(
        self,
        x: NDArray[_Item],
        *,
        axis: int = 0,
        root: int = 0,
        out: object = None,
        return_sizes: Literal[False] = False,
    ) -> NDArray[_Item] | None: ...
    @overload
    def gather(
        self,
        x: Mapping[_Key, Any],
        *,
        axis: int = 0,
        root: int = 0,
        out: object = None,
        return_sizes: Literal[False] = False,
    ) -> dict[_Key, Any] | None: ...
    @overload
    def gather(
        self,
        x: object,
        *,
        axis: int = 0,
        root: int = 0,
        out: object = None,
        return_sizes: Literal[False] = False,
    ) -> Any | None: ...
    @overload
    def gather(
        self,
        x: NDArray[_Item],
        *,
        axis: int = 0,
        root: int = 0,
        out: object = None,
        return_sizes: Literal[True],
    ) -> tuple[NDArray[_Item] | None, Any]: ...
    @overload
    def gather(
        self,
        x: Mapping[_Key, Any],
        *,
        axis: int = 0,
        root: int = 0,
        out: object = None,
        return_sizes: Literal[True],
    ) -> tuple[dict[_Key, Any] | None, Any]: ...
    @overload
    def gather(
        self,
        x: object,
        *,
        axis: int = 0,
        root: int = 0,
        out: object = None,
        return_sizes: Literal[True],
    ) -> tuple[Any | None, Any]: ...
    @overload
    def gather(
        self, x: object, *, axis: int = 0, root: int = 0, out: object = None, return_sizes: bool
    ) -> Any: ...
    @overload
    def scatter(
        self,
        x: NDArray[_Item],
        *,
        axis: int = 0,
        root: int = 0,
        sizes: _Sizes | None = None,
        out: object = None,
    ) -> NDArray[_Item]: ...
    @overload
    def scatter(
        self,
        x: Mapping[_Key, Any],
        *,
        axis: int = 0,
        root: int = 0,
        sizes: _Sizes | None = None,
        out: object = None,
    ) -> dict[_Key, Any]: ...
    @overload
    def scatter(
        self,
        x: object = None,
        *,
        axis: int = 0,
        root: int = 0,
        sizes: _Sizes | None = None,
        out: object = None,
    ) -> Any: ...
    @overload
    def alltoall(
        self,
        x: NDArray[_Item],
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        sizes: _Sizes | Mapping[Any, _Sizes] | None = None,
        out: object = None,
        return_sizes: Literal[False] = False,
    ) -> NDArray[_Item]: ...
    @overload
    def alltoall(
        self,
        x: Mapping[_Key, Any],
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        sizes: _Sizes | Mapping[Any, _Sizes] | None = None,
        out: object = None,
        return_sizes: Literal[False] = False,
    ) -> dict[_Key, Any]: ...
    @overload
    def alltoall(
        self,
        x: object,
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        sizes: _Sizes | Mapping[Any, _Sizes] | None = None,
        out: object = None,
        return_sizes: Literal[False] = False,
    ) -> Any: ...
    @overload
    def alltoall(
        self,
        x: NDArray[_Item],
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        sizes: _Sizes | Mapping[Any, _Sizes] | None = None,
        out: object = None,
        return_sizes: Literal[True],
    ) -> tuple[NDArray[_Item], Any]: ...
    @overload
    def alltoall(
        self,
        x: Mapping[_Key, Any],
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        sizes: _Sizes | Mapping[Any, _Sizes] | None = None,
        out: object = None,
        return_sizes: Literal[True],
    ) -> tuple[dict[_Key, Any], Any]: ...
    @overload
    def alltoall(
        self,
        x: object,
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        sizes: _Sizes | Mapping[Any, _Sizes] | None = None,
        out: object = None,
        return_sizes: Literal[True],
    ) -> tuple[Any, Any]: ...
    @overload
    def alltoall(
        self,
        x: object,
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        sizes: _Sizes | Mapping[Any, _Sizes] | None = None,
        out: object = None,
        return_sizes: bool,
    ) -> Any: ...
    @overload
    def route(
        self,
        x: NDArray[_Item],
        dest: ArrayLike,
        *,
        rows: ArrayLike | None = None,
        return_sizes: Literal[False] = False,
    ) -> NDArray[_Item]: ...
    @overload
    def route(
        self,
        x: Mapping[_Key, Any],
        dest: ArrayLike,
        *,
        rows: ArrayLike | None = None,
        return_sizes: Literal[False] = False,
    ) -> dict[_Key, Any]: ...
    @overload
    def route(
        self,
        x: object,
        dest: ArrayLike,
        *,
        rows: ArrayLike | None = None,
        return_sizes: Literal[False] = False,
    ) -> Any: ...
    @overload
    def route(
        self,
        x: NDArray[_Item],
        dest: ArrayLike,
        *,
        rows: ArrayLike | None = None,
        return_sizes: Literal[True],
    ) -> tuple[NDArray[_Item], list[int]]: ...
    @overload
    def route(
        self,
        x: Mapping[_Key, Any],
        dest: ArrayLike,
        *,
        rows: ArrayLike | None = None,
        return_sizes: Literal[True],
    ) -> tuple[dict[_Key, Any], list[int]]: ...
    @overload
    def route(
        self,
        x: object,
        dest: ArrayLike,
        *,
        rows: ArrayLike | None = None,
        return_sizes: Literal[True],
    ) -> tuple[Any, list[int]]: ...
    @overload
    def route(
        self, x: object, dest: ArrayLike, *, rows: ArrayLike | None = None, return_sizes: bool
    ) -> Any: ...
    @overload
    def sort(self, keys: NDArray[_Item], values: None = None) -> NDArray[_Item]: ...
    @overload
    def sort(
        self, keys: NDArray[_Item], values: NDArray[_Other]
    ) -> tuple[NDArray[_Item], NDArray[_Other]]: ...
    @overload
    def sort(
        self, keys: NDArray[_Item], values: Mapping[_Key, Any]
    ) -> tuple[NDArray[_Item], dict[_Key, Any]]: ...
    @overload
    def sort(self, keys: object, values: object = None) -> Any: ...
    def ghosts(self, owned: ArrayLike, wanted: ArrayLike) -> Ghosts: ...
    def halo(
        self,
        layout: Layout | Mapping[Any, Layout],
        width: ArrayLike | Mapping[int, ArrayLike] = 1,
        periodic: bool | Sequence[bool] = False,
        *,
        corners: bool = True,
        boundary: _Boundaries | Mapping[Any, _Boundaries] = None,
    ) -> Halo: ...
    def partition(self, points: object, weights: object = None) -> NDArray[np.intp]: ...
    def alltoall_object(self, objs: Iterable[_T]) -> list[_T]: ...
    @overload
    def argmax(self, x: Mapping[_Key, Any]) -> dict[_Key, tuple[Any, int, int]]: ...
    @overload
    def argmax(self, x: object) -> tuple[Any, int, int]: ...
    @overload
    def argmin(self, x: Mapping[_Key, Any]) -> dict[_Key, tuple[Any, int, int]]: ...
    @overload
    def argmin(self, x: object) -> tuple[Any, int, int]: ...
    @overload
    def exact_sum(self, x: Mapping[_Key, Any], axis: int | None = None) -> dict[_Key, Any]: ...
    @overload
    def exact_sum(self, x: NDArray[_Real], axis: None = None) -> float: ...
    @overload
    def exact_sum(self, x: NDArray[Any], axis: int) -> NDArray[Any]: ...
    @overload
    def exact_sum(self, x: object, axis: int | None = None) -> Any: ...
    @overload
    def exact_dot(
        self, x: Mapping[_Key, Any], y: object, axis: int | None = None
    ) -> dict[_Key, Any]: ...
    @overload
    def exact_dot(self, x: NDArray[_Real], y: NDArray[_Real], axis: None = None) -> float: ...
    @overload
    def exact_dot(self, x: NDArray[Any], y: object, axis: int) -> NDArray[Any]: ...
    @overload
    def exact_dot(self, x: object, y: object, axis: int | None = None) -> Any: ...
    @overload
    def exact_vdot(
        self, x: Mapping[_Key, Any], y: object, axis: int | None = None
    ) -> dict[_Key, Any]: ...
    @overload
    def exact_vdot(self, x: NDArray[_Real], y: NDArray[_Real], axis: None = None) -> float: ...
    @overload
    def exact_vdot(self, x: NDArray[Any], y: object, axis: int) -> NDArray[Any]: ...
    @overload
    def exact_vdot(self, x: object, y: object, axis: int | None = None) -> Any: ...
    def barrier(self, *, timeout: float | None = ...) -> None: ...
    def send(self, x: object, dest: int | None, *, tag: int = 0) -> None: ...
    def recv(
        self,
        source: _Source,
        *,
        tag: int | Wildcard = 0,
        out: object = None,
        timeout: float | None = ...,
    ) -> Any: ...
    def sendrecv(
        self, x: object, dest: int | None, source: _Source, *, tag: int = 0, out: object = None
    ) -> Any: ...
    @overload
    def distribute(
        self, x: NDArray[_Item], layout: Layout, *, root: int = 0, out: object = None
    ) -> NDArray[_Item]: ...
    @overload
    def distribute(
        self, x: Mapping[_Key, Any], layout: Layout, *, root: int = 0, out: object = None
    ) -> dict[_Key, Any]: ...
    @overload
    def distribute(
        self, x: object, layout: Layout, *, root: int = 0, out: object = None
    ) -> Any: ...
    @overload
    def assemble(
        self,
        x: NDArray[_Item],
        layout: Layout,
        *,
        root: None = None,
        index: _Index = None,
        out: object = None,
    ) -> NDArray[_Item]: ...
    @overload
    def assemble(
        self,
        x: Mapping[_Key, Any],
        layout: Layout,
        *,
        root: None = None,
        index: _Index = None,
        out: object = None,
    ) -> dict[_Key, Any]: ...
    @overload
    def assemble(
        self,
        x: object,
        layout: Layout,
        *,
        root: None = None,
        index: _Index = None,
        out: object = None,
    ) -> Any: ...
    @overload
    def assemble(
        self,
        x: NDArray[_Item],
        layout: Layout,
        *,
        root: int | None,
        index: _Index = None,
        out: object = None,
    ) -> NDArray[_Item] | None: ...
    @overload
    def assemble(
        self,
        x: Mapping[_Key, Any],
        layout: Layout,
        *,
        root: int | None,
        index: _Index = None,
        out: object = None,
    ) -> dict[_Key, Any] | None: ...
    @overload
    def assemble(
        self,
        x: object,
        layout: Layout,
        *,
        root: int | None,
        index: _Index = None,
        out: object = None,
    ) -> Any | None: ...
    @overload
    def reduce_axes(
        self, x: NDArray[Any], layout: Layout, axis: _Axes = None, op: AnyOp = "sum"
    ) -> Any: ...
    @overload
    def reduce_axes(
        self,
        x: Mapping[_Key, Any],
        layout: Layout,
        axis: _Axes = None,
        op: AnyOp | Mapping[_Key, AnyOp] = "sum",
    ) -> dict[_Key, Any]: ...
    @overload
    def reduce_axes(
        self, x: object, layout: Layout, axis: _Axes = None, op: AnyOp = "sum"
    ) -> Any: ...
    @overload
    def redistribute(
        self, x: NDArray[_Item], src: Layout, dst: Layout, *, out: object = None
    ) -> NDArray[_Item]: ...
    @overload
    def redistribute(
        self, x: Mapping[_Key, Any], src: Layout, dst: Layout, *, out: object = None
    ) -> dict[_Key, Any]: ...
    @overload
    def redistribute(self, x: object, src: Layout, dst: Layout, *, out: object = None) -> Any: ...
    def exchange_halo(
        self,
        x: _T,
        layout: Layout,
        width: int | Sequence[int] = 1,
        periodic: bool | Sequence[bool] = False,
    ) -> _T: ...

class Methods(ArrayMethods):
    def broadcast_object(self, obj: Any = None, *, root: int = 0) -> Any: ...
    def allgather_object(self, obj: _T) -> list[_T]: ...
    def gather_object(self, obj: _T, *, root: int = 0) -> list[_T] | None: ...
    def scatter_object(self, objs: Iterable[Any] | None = None, *, root: int = 0) -> Any: ...
    def send_object(self, obj: Any, dest: int | None, *, tag: int = 0) -> None: ...
    def recv_object(
        self, source: int | Wildcard | None, *, tag: int | Wildcard = 0, timeout: float | None = ...
    ) -> Any: ...
    def share(self, x: Any = None, *, root: int = 0) -> Any: ...

class OwnCalls(Methods):
    def probe(self, source: int | Wildcard | None, tag: int | Wildcard) -> Message | None: ...
    def send_bytes(self, obj: bytes, dest: int, tag: int) -> Any: ...
    def recv_bytes(self, source: int | Wildcard, tag: int) -> Any: ...
    def print(
        self, values: Iterable[Any], sep: str | None, end: str | None
    ) -> list[str] | None: ...
    def allgather_pickles(self, obj: Any) -> list[bytes]: ...
    def split(self, color: Any, key: Any, board: tuple[int, int, int]) -> bytes: ...
    def failed_cell(self, failure: object) -> None: ...
    def guard(self, depth: int, failed: bool, error: Exception | None) -> bool | None: ...
