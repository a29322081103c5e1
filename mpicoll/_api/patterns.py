"""``Ghosts`` and ``Halo``: plans that all ranks make together, and only neighbours then use."""

from __future__ import annotations

import contextlib
import os
import pickle
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from mpicoll._api.planned import ARRAY, DEST, OP, OPAQUE, SOURCE, TAG, planned
from mpicoll._base import locations
from mpicoll._calls import composed, messages, neighbors, star_forest
from mpicoll._core import engine
from mpicoll._diagnosis.neighbors import Side, side, verdict
from mpicoll._schedule.ops import KeepingOp
from mpicoll._schedule.plan import Plan
from mpicoll._schedule.turn import Turn
from mpicoll._schedule.values import Values
from mpicoll.errors import Error

if TYPE_CHECKING:
    from collections.abc import Mapping

    import numpy as np
    from numpy.typing import NDArray

    from mpicoll._runtime.handles import Handle
    from mpicoll._runtime.state import CommState

    _T = TypeVar("_T")
    _Item = TypeVar("_Item", bound=np.generic)
    _Ops = KeepingOp | Mapping[Any, KeepingOp]

_REPORT_TIME = 10.0  # Seconds for a neighbour's side of a mismatch, if it is held up by a third.


class _Reports(engine.Caller):
    @planned(messages.send_bytes, obj=OPAQUE, dest=DEST, tag=TAG)
    def send(self, obj: bytes, dest: int, tag: int) -> Any: ...

    @planned(messages.recv_bytes, source=SOURCE, tag=TAG)
    def recv(self, source: int, tag: int) -> Any: ...


class _Hooks:
    """The hooks of one pattern's calls. Those that it lacks are the communicator's."""

    def __init__(
        self, comm: CommState, pattern: star_forest.Pattern, kind: str, number: int
    ) -> None:
        self.comm, self.kind, self.number = comm, kind, number
        self.pattern: star_forest.Pattern | None = pattern
        made = locations.caller()
        self._origin = f"(plan from {os.path.basename(made.file)}:{made.line})"
        self.neighbors = tuple(peer for peer in neighbors.peers(pattern) if peer != comm.rank)
        self._on_gpu = False  # The latest arrays that it has planned for.
        self.plans = engine.PlanCache()  # They hold the lists of rows, and so go with the pattern.
        self.callback = comm.callback  # Only calls on a GPU come to it.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.comm, name)

    def close(self) -> None:
        self.pattern = None
        self.plans.clear()

    def watch(self, call: engine.Call, timed: bool) -> None:
        own = f"{self.kind}.{call.method.planner.__name__}"
        self.comm.watch(call, timed, f"{own} {self._origin}")

    def plan(self, call: engine.Call, cached: engine.Plan | None) -> engine.Plan:
        with contextlib.suppress(Exception):  # The planner says what is wrong.
            self._on_gpu = any(Values.read("", "x", call.arguments["x"], dicts=True).form().devices)
        # The signature rides with the data for free, and so is always checked.
        return cached or self._compiled(Plan.of(call, self.comm.site.table, True, self._open()))

    @property
    def refusal(self) -> engine.Plan:
        plan = Plan("refusal", {}, self.comm.site.table, True)
        neighbors.refusal(plan, self._open(), self._on_gpu)
        return self._compiled(plan)

    def differ(self, call: engine.Call, _: None) -> None:
        """This rank's arguments are bad, or some neighbours differ. Each pair trades statements."""
        own = side(call, call.refusal)
        for peer in call.differing:
            self._reports.send(pickle.dumps(own), peer, 0)
        if call.refusal is not None:
            for peer in call.differing:
                self._reports.recv(peer, 0)
            raise call.refusal
        statements = {self.comm.rank: own}
        for peer, answer in [(peer, self._reports.recv(peer, 0)) for peer in call.differing]:
            try:
                statements[peer] = pickle.loads(answer.wait(_REPORT_TIME)[1])
            except TimeoutError:
                statements[peer] = Side((), "gave no answer", "", None)
        raise verdict(call, self.comm.rank, statements)

    @cached_property
    def _reports(self) -> _Reports:
        comm = self.comm
        return _Reports(comm, comm.context, starts=True, quiet=True, channel=2 * self.number + 1)

    def _open(self) -> star_forest.Pattern:
        if self.pattern is None:
            raise Error(f"this plan from comm.{self.kind} is closed")
        return self.pattern

    def _compiled(self, plan: Plan) -> engine.Plan:
        if plan.device:
            plan.same("plan", self.number)
        plan.origin = self.kind, self._origin
        return plan.compile()


class _Caller(engine.Caller):
    def __init__(self, state: _Hooks, starts: bool = False) -> None:
        context, channel = state.comm.context, 2 * state.number
        super().__init__(state, context, starts, plans=state.plans, channel=channel)


class _Persistent(_Caller):
    @property
    def neighbors(self) -> tuple[int, ...]:
        """The other ranks that this one sends to or receives from, in rising order."""
        found: tuple[int, ...] = self._hooks.neighbors
        return found

    def close(self) -> None:
        """Frees the plan on this rank. Calls that have been started still finish."""
        self._hooks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = self._hooks
        what = "closed" if state.pattern is None else f"neighbours {list(state.neighbors)}"
        return f"<mpicoll.{type(self).__name__} of rank {state.comm.rank}, {what}>"

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise TypeError(
            f"a {type(self).__name__} plan belongs to its process, and cannot be pickled"
        )


class GhostCalls(_Caller):
    @planned(neighbors.forward, x=ARRAY, out=ARRAY, exact_shapes=True)
    def forward(self, x: Any, *, out: Any = None) -> Any:
        """``whole[wanted]``, from each rank's own rows ``x``, which may be a dict of arrays."""

    @planned(neighbors.reverse, values=ARRAY, x=ARRAY, op=OP, exact_shapes=True)
    def reverse(self, values: Any, x: Any, op: Any = "sum") -> Any:
        """Reduces ``values[i]`` into the owner's row of ``wanted[i]``, in place, and gives ``x``.

        The order is that of the ranks and then of their lists, so the result repeats bit for bit.
        """


class HaloCalls(_Caller):
    @planned(neighbors.forward, x=ARRAY, exact_shapes=True)
    def forward(self, x: Any) -> Any:
        """Fills the halo of ``x``, this rank's padded block or a dict of them, and gives ``x``."""

    @planned(neighbors.reverse, x=ARRAY, op=OP, exact_shapes=True)
    def reverse(self, x: Any, op: Any = "sum") -> Any:
        """Reduces the halo's cells into their owners' cells, in place, and gives ``x``."""


class GhostStarter(GhostCalls):
    if TYPE_CHECKING:

        @overload
        def forward(self, x: NDArray[_Item], *, out: object = None) -> Handle[NDArray[_Item]]: ...
        @overload
        def forward(self, x: object, *, out: object = None) -> Handle[Any]: ...
        def forward(self, x: Any, *, out: Any = None) -> Any: ...
        def reverse(self, values: object, x: _T, op: _Ops = "sum") -> Handle[_T]: ...


class HaloStarter(HaloCalls):
    if TYPE_CHECKING:

        def forward(self, x: _T) -> Handle[_T]: ...
        def reverse(self, x: _T, op: _Ops = "sum") -> Handle[_T]: ...


class Ghosts(GhostCalls, _Persistent):
    """Copies of rows that other ranks own. It comes from ``comm.ghosts``."""

    __module__ = "mpicoll"

    start: GhostStarter
    """``ghosts.start.forward(x)`` and ``ghosts.start.reverse(...)`` give a ``Handle`` at once."""

    def __init__(self, state: _Hooks) -> None:
        super().__init__(state)
        self.start = GhostStarter(state, starts=True)

    if TYPE_CHECKING:

        @overload
        def forward(self, x: NDArray[_Item], *, out: object = None) -> NDArray[_Item]: ...
        @overload
        def forward(self, x: object, *, out: object = None) -> Any: ...
        def forward(self, x: Any, *, out: Any = None) -> Any: ...
        def reverse(self, values: object, x: _T, op: _Ops = "sum") -> _T: ...


class Halo(HaloCalls, _Persistent):
    """The cells around each rank's block. It comes from ``comm.halo``."""

    __module__ = "mpicoll"

    start: HaloStarter
    """``halo.start.forward(x)`` and ``halo.start.reverse(x)`` give a ``Handle`` at once."""

    def __init__(self, state: _Hooks) -> None:
        super().__init__(state)
        self.start = HaloStarter(state, starts=True)

    if TYPE_CHECKING:

        def forward(self, x: _T) -> _T: ...
        def reverse(self, x: _T, op: _Ops = "sum") -> _T: ...


def ghosts(plan: Plan, owned: Any, wanted: Any) -> None:
    composed.in_python(plan, lambda turn: Ghosts(_state(turn, star_forest.find_ghosts(turn))))


def halo(plan: Plan, layout: Any, width: Any, periodic: Any, corners: Any, boundary: Any) -> None:
    pattern = star_forest.find_halo(plan, layout, width, periodic, corners, boundary)
    composed.in_python(plan, partial(_make_halo, pattern))


def _make_halo(pattern: star_forest.HaloPattern, turn: Turn) -> Halo:
    return Halo(_state(turn, pattern))


def _state(turn: Turn, pattern: star_forest.Pattern) -> _Hooks:
    return _Hooks(turn.comm._hooks, pattern, turn.name, turn.call.number)
