"""The plan that a planner writes."""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np

from mpicoll._base import devices, labels
from mpicoll._base.arrays import DType
from mpicoll._core import engine
from mpicoll._core.engine import Condition, Flag, Hazard, Length, Role
from mpicoll._schedule import instructions as ins
from mpicoll._schedule import results
from mpicoll._schedule.data import NOTHING, Data, Pieces, scratch, whole
from mpicoll._schedule.dtypes import digest, element
from mpicoll._schedule.instructions import Change, Instruction, Section, Transfers
from mpicoll._schedule.topology import Topology
from mpicoll._schedule.turn import Turn
from mpicoll._schedule.values import Form, Value, Values

DISAGREED, REFUSED, IRREGULAR = Flag.DISAGREED, Flag.REFUSED, Flag.IRREGULAR
INLINED, UNEVEN, DIFFERING = Condition.INLINED, Condition.UNEVEN, Condition.DIFFERING
CONSTANT, PIECE, TOTAL = Length.CONSTANT, Length.PIECE, Length.TOTAL
FORM, AXIS, SIZES = range(3)  # What ranks may leave open, but must not contradict each other in.

Terms = list[tuple[str, Hashable]]  # What ranks must agree on, by name.
Task = int  # Its number in its round.


class Table(Protocol):
    """What a plan needs of the table that chooses its algorithms."""

    topology: Topology
    early_limit: int

    def inline_limit(self, collected: bool) -> int: ...
    def sends_early(self, peers: int) -> bool: ...


class Plan:
    def __init__(self, name: str, roles: Mapping[str, Role], table: Table, check: bool):
        self.name, self._roles, self.table = name, roles, table
        self.topology = topology = table.topology
        self.rank, self.size, self.ranks = topology.rank, topology.size, range(topology.size)
        self.terms: Terms = []
        self.result = results.NONE
        # Gives the result where ranks have different optional fields, or one is irregular.
        self.reconcile: Callable[[Turn], Any] | None = None
        self.callbacks: list[Any] = []
        self.instructions: list[Instruction] = []
        self.given: dict[int, tuple[str, list[int]]] = {}  # By operand, its argument and order.
        self.forms: dict[int, Form] = {}  # Of the operands whose forms are known here.
        self.provided: set[int] = set()  # The operands whose shapes this rank alone decides.
        self.device = False  # Some array is on a GPU.
        self.may_get_device = False  # The result's form comes from a peer, and so may be.
        self.origin = "", ""  # Of a pattern's call: the kind of pattern, and where it was made.
        self.detached: tuple[Data, Data, tuple[Data, Data] | None] | None = None

        self._check = check
        self.gpus: dict[int, str] = {}
        self._signature: list[Any] = [name]
        self._optional_fields, self._flags = [0, 0, 0], 0
        self._operands: list[tuple[Any, ...]] = []
        self._inputs: list[tuple[Any, ...]] = []
        self._result_like: list[tuple[int, int, int]] = []  # See ``devices.capture_started``.
        self._hooks: list[tuple[Any, ...]] = []
        self._cuts, self._scratches, self._counted = 0, 0, -1
        self._sizes: tuple[int, tuple[Hashable, ...] | None] = -1, None
        self._local: int | None = None
        self._collective = False
        self._early: Mapping[int, Data] | None = None
        self._branch = self._round = 0  # Where the latest of each has begun.

    @classmethod
    def of(cls, call: engine.Call, table: Table, check: bool, *first: Any) -> Self:
        """What the call's planner writes. It gets ``first`` before the call's arguments."""
        planner, roles = call.method.planner, call.method.roles
        plan, unseen = cls(planner.__name__, roles, table, check), (Role.OPAQUE, Role.TIMEOUT)
        planner(plan, *first, **{k: v for k, v in call.arguments.items() if roles[k] not in unseen})
        return plan

    # Arguments.

    def rank_in(self, value: Any, name: str) -> int:
        try:
            rank = operator.index(value)
        except TypeError:
            raise TypeError(f"{self.name}: {name} must be a rank, not {value!r}") from None
        if not 0 <= rank < self.size:
            raise ValueError(
                f"{self.name}: {name} is {rank}, but the ranks are 0 to {self.size - 1}"
            )
        return rank

    def has(self, argument: str) -> bool:
        return argument in self._roles

    def argument(self, name: str, role: Role | None = None) -> int:
        if role not in (None, self._roles[name]):
            raise TypeError(f"{self.name}: its plan needs {name} to be declared as {role}")
        return list(self._roles).index(name)

    def input(
        self,
        values: Values,
        wires: Sequence[DType] | None = None,
        *,
        written: bool = False,
        at_least_1d: bool = False,
    ) -> Data:
        """The arrays of an argument, which travel in the dtypes ``wires``, or else in their own."""
        wires = [value.dtype for value in values] if wires is None else wires
        elements = [element(v.array.dtype, w, written) for v, w in zip(values, wires, strict=True)]
        data = self._operand(elements, values.form())
        order = [value.place for value in values]
        argument = self.argument(values.argument, Role.ARRAY)
        self._inputs.append((argument, data.operand, order, at_least_1d))
        self.given[data.operand] = values.argument, order
        if values.argument == "x":
            self._counted = data.operand
        if any(value.device for value in values):
            self._use_device(values)
        return data

    def made(
        self,
        function: Callable[..., Any],
        arguments: Sequence[str],
        form: Form,
        counted: bool = True,
    ) -> Data:
        """An operand that ``function`` makes of these arguments whenever the call is made."""
        data = self._operand([element(dtype, dtype, False) for dtype in form.dtypes], form)
        self._hooks.append((function, list(map(self.argument, arguments)), data.operand, False))
        if counted:
            self._counted = data.operand
        return data

    def fit_as(self, data: Data, form: Form | None) -> None:
        """Changes the form that an ``out`` and its result must share. None fits any."""
        elements, _, *rest = self._operands[data.operand]
        fit = form.fit(form.units, form.labels) if form else 0
        self._operands[data.operand] = (elements, fit, *rest)

    def may_meet_device(self) -> None:
        """A peer may send an array for the GPU, so a started call notes its caller's stream."""
        self.may_get_device = True
        self._hooks.append((devices.capture, [], -1, True))

    def capture_device(self, *arguments: str) -> None:
        self._hooks.append((devices.capture, list(map(self.argument, arguments)), -1, False))

    def use_sizes(self, keys: tuple[Hashable, ...] | None = None) -> None:
        """Cuts follow the argument ``sizes``, which if there are ``keys`` is a dict."""
        self._sizes = self.argument("sizes", Role.SIZES), keys

    # What the ranks agree on.

    def same(self, term: str, value: Hashable) -> None:
        self.terms.append((term, value))
        self._signature.append(value)

    def same_kind(self, value: Value, dtype: Hashable = None, cut: Collection[int] = ()) -> None:
        """Its dtype, or what stands for that, its side of the bus, its unit, and its labels.

        Along the axes in ``cut``, each rank has other elements, and so other labels.
        """
        self.same(value.term("dtype"), value.dtype if dtype is None else dtype)
        self.same(value.term("device"), value.device)
        self.same(value.term("unit"), value.unit)
        self.same(value.term("labels"), labels.shared(value.axes, cut))

    def same_shape(self, value: Value, off_axis: int | None = None) -> None:
        """The lengths differ from call to call, so ``sign_shapes`` has to follow."""
        shape: list[int | None] = list(value.array.shape)
        if off_axis is not None and shape:
            shape[off_axis] = None
        term = "shape" if off_axis is None else "shape off the axis"
        self.terms.append((value.term(term), tuple(shape)))
        self._signature.append(len(shape))

    def sign_shapes(self, x: Data, off_axis: int | None = None, field: int | None = None) -> None:
        if self._check:
            self.add(ins.Sign(x.operand, off_axis, field))

    def same_cut(self, cut: int, sizes: Hashable) -> None:
        self.terms.append(("sizes", sizes))
        if self._check:
            self.add(ins.SignCut(cut, None))

    def sign_optional(self, which: int, value: Any) -> None:
        """Ranks need not set this field, but where two differ the call is left to ``reconcile``."""
        self._optional_fields[which] = digest(value, 32)

    def sign_optional_sizes(self, cut: int = -1) -> None:
        self.add(ins.SignCut(cut, SIZES))

    def sign_digest(self, words: Data) -> None:
        """Adds the caller's own digest to the signature, and takes its balance."""
        self.add(ins.SignDigest(words.operand))

    def flag(self, flag: Flag) -> None:
        self._flags |= flag

    def queue(self) -> None:
        """What follows waits for the communicator's earlier collectives."""
        if self.device and self._local is None:
            self.flag(Flag.NOT_INLINE)
            self.capture_device(*(argument for argument, _ in self.given.values()))
            at_start = functools.partial(devices.capture_started, self._result_like)
            self._hooks.append((at_start, self._hooks[-1][1], -1, True))
        self._begin(collective=True)

    def agree(
        self,
        inline: Data | None = None,
        *,
        collected: bool = False,
        sections: Sequence[Section] = (),
        early: Mapping[int, Data] | None = None,
    ) -> None:
        """Meets the other ranks. Short ``inline`` data comes along, or else ``early`` pieces do.

        Among many ranks, ``sections`` may reduce the inline data on its way.
        """
        self.queue()
        if self.device:
            inline, sections, early = None, (), None
        table = self.table
        self._early = early if early and table.sends_early(len(early)) else None
        pieces = None if self._early is None else self.transfers(self._early, 1)
        limit = table.inline_limit(collected) if inline is not None or pieces else 0
        self.add(ins.Agree(inline, limit, sections, pieces, table.early_limit))

    # Shapes.

    def cut(self, x: Data, axis: int) -> int:
        """One piece for each rank: by ``sizes`` if the plan uses them, and otherwise even."""
        return self._new_cut(ins.Cut, x.operand, axis)

    def cut_by(self, x: Data, words: Data, first: int) -> int:
        """The cut of the first axis into the lengths in ``words``, from word ``first`` on."""
        self.add(ins.ReadSizes(words.operand, first))
        return self.cut(x, 0)

    def partition(
        self, x: Data, dest: tuple[Data, bool], rows: tuple[Data, bool] | None, most_noted: int
    ) -> int:
        """The cut of rows by their destinations. ``dest`` and ``rows`` say if they are signed."""
        named, signed = (-1, False) if rows is None else (rows[0].operand, rows[1])
        fields = dest[0].operand, named, dest[1], signed, most_noted
        return self._new_cut(ins.Partition, x.operand, *fields)

    def counts(self, x: Data) -> int:
        """The cut into the rows that the ranks' partitions have noted for this one."""
        return self._new_cut(ins.ReadCounts, x.operand)

    def note_lengths(self, x: Data, axis: int) -> None:
        self.add(ins.NoteLengths(x.operand, axis, self.size))

    def lengths(self, x: Data, axis: int) -> int:
        """The cut into the lengths that the ranks have noted."""
        return self._new_cut(ins.ReadLengths, x.operand, axis)

    def divide(self, cut: int, evenly: bool) -> None:
        self.add(ins.Divide(cut, evenly))

    def describe(self, x: Data, cut: int = -1) -> None:
        self._attach_form(x)
        self.add(ins.Describe(x.operand, cut))

    def adopt(self, rank: int, axis: int | None = None) -> tuple[Data, int]:
        """The shapes that a rank has described, and with an ``axis`` its cut."""
        shaped, cut = self._operand(), -1 if axis is None else self._cuts
        self._cuts += axis is not None
        self.add(ins.Adopt(shaped.operand, rank, cut, axis or 0))
        return shaped, cut

    def shaped(self, like: Data, *changes: Change) -> Data:
        data = self._operand()
        if like.operand in self.forms:
            self.forms[data.operand] = self.forms[like.operand].of_arrays()
        self.add(ins.Shape(data.operand, like.operand, changes))
        return data

    def provide(
        self, outs: Values | None, like: Data, form: Form, wires: Sequence[DType] | None = None
    ) -> Data:
        """Room for a result of this form and these shapes, which becomes the call's result."""
        wires = form.dtypes if wires is None else wires
        if outs is None:
            elements = [element(d, w, True) for d, w in zip(form.dtypes, wires, strict=True)]
            out = self._operand(elements, form, fit=0)
            self.result = results.arrays(out, form)
            if self.device and like.operand in self.given:
                at, (_, order) = list(self.given).index(like.operand), self.given[like.operand]
                each = zip(order, form.dtypes, strict=True)
                self._result_like += [(at, place, dtype.itemsize) for place, dtype in each]
        else:
            out = self.input(outs, wires, written=True)
            self.fit_as(out, None)  # The planner has checked it.
            self.result = results.argument(self.argument("out"))
        self.add(ins.Provide(out.operand, like.operand))
        if self._local is None:
            self.provided.add(out.operand)
        return out

    def claim(self, outs: Values | None) -> Data | None:
        """Comes before the agreement where a result's shape depends on peers."""
        out = self._operand() if outs is None else self.input(outs, written=True)
        self.add(ins.Claim(out.operand))
        return None if outs is None else out

    def confirm(self, claimed: Data | None, like: Data, alike: bool = True) -> Data:
        """Follows ``claim`` and the agreement, and does what ``provide`` does."""
        out = claimed or like
        self.add(ins.Confirm(out.operand, like.operand, alike))
        if claimed:
            self.result = results.argument(self.argument("out"))
        else:
            self.result = results.arrays(out, self.forms.get(out.operand))
        return out

    def await_confirmation(self, like: Data, alike: bool = True) -> None:
        """Takes the place of ``confirm`` on a rank that needs no room, or has it already."""
        self.add(ins.Confirm(-1, like.operand, alike))

    def detach(self, x: Data, out: Data, own: tuple[Data, Data] | None = None) -> None:
        """Copies an input that ``out`` would overwrite, unless ``own`` are the same elements."""
        if x.operand in self.given and out.operand in self.given:
            self.detached = x, whole(out.operand), own
            if not self.device:
                self.add(ins.Detach(x.operand, out.operand, own))

    # Inline data, and the work of a rank by itself.

    def unpack(self, into: Data, rank: int) -> None:
        self.add(ins.Unpack(into, rank))

    def combine(self, into: Sequence[Section], ranks: int) -> None:
        self.add(ins.Combine(into, ranks))

    def fill(self, into: Data, element: bytes) -> None:
        self.add(ins.Fill(into, element))

    def call(self, callback: Any) -> None:
        """Leaves the rest of the call to Python."""
        self.add(ins.Call(len(self.callbacks)))
        self.callbacks.append(callback)

    def call_reconcile(self) -> None:
        """Leaves it to ``reconcile``, which gives the result, although the ranks agree."""
        self.add(ins.Call(-1))

    # Branches.

    @contextlib.contextmanager
    def when(
        self, condition: Condition, data: Data | None = None, nbytes: int = 0
    ) -> Iterator[None]:
        start = self.add(ins.Await())  # It keeps the place.
        yield
        self.instructions[start] = ins.JumpUnless(len(self.instructions), condition, data, nbytes)
        self._branch = start

    def when_shorter(self, data: Data, nbytes: int) -> contextlib.AbstractContextManager[None]:
        return self.when(Condition.SHORTER, data, nbytes)

    def otherwise(self) -> contextlib.AbstractContextManager[None]:
        """Follows a ``when`` block directly."""
        jump = self.instructions[self._branch]
        assert isinstance(jump, ins.JumpUnless)
        self.instructions[self._branch] = ins.JumpUnless(jump.target + 1, *jump[1:])
        return self.when(Condition.NEVER)

    @contextlib.contextmanager
    def segments(self, data: Data, nbytes: int) -> Iterator[None]:
        """Repeats the block for each stretch of the data, which bounds its scratch buffers."""
        start, self._scratches = self.add(ins.Await()), 0
        yield
        self.instructions[start] = ins.Segments(
            self.add(ins.NextSegment(start + 1)) + 1, data, nbytes
        )

    def temporary(self, like: Data) -> Data:
        """Room for arrays of these shapes, in the dtypes in which they travel."""
        self.add(ins.Provide((room := self._operand()).operand, like.operand))
        return room

    def scratch(self) -> Data:
        self._scratches += 1
        return scratch(self._scratches - 1)

    # Rounds. Transfers between two ranks match in the order in which they are written. A task that
    # is `after` another stays behind it byte for byte, which makes a pipeline.

    @contextlib.contextmanager
    def round(self) -> Iterator[None]:
        start = self._round = len(self.instructions)
        yield
        tasks = self.instructions[start:]
        sends = [(at, task) for at, task in enumerate(tasks, start) if type(task) is ins.Send]
        sources = {task.peer for task in tasks if type(task) is ins.Receive}
        for task in tasks if sends else ():
            if type(task) is ins.Reduce:
                sources.update(source for source in task.sources if type(source) is int)
        for at, send in sends:
            self.instructions[at] = ins.Send(*send[:6], send.peers[0] in sources, len(sends))
        if tasks:
            self.add(ins.Await())

    def send(
        self, data: Data, *to: int, after: Task = -1, channel: int = 0, reduced: bool = False
    ) -> Task:
        """``reduced`` says that the receiver reduces the data."""
        if not to:
            return -1
        if after >= 0 and type(task := self.instructions[self._round + after]) is ins.Reduce:
            self.instructions[self._round + after] = task._replace(followed=True)
        return self._task(ins.Send(data, to, after, channel, Hazard.NONE, reduced))

    def receive(self, data: Data, source: int, channel: int = 0) -> Task:
        return self._task(ins.Receive(data, source, channel))

    def pairwise(
        self,
        sends: Mapping[int, Data],
        receives: Mapping[int, Data],
        window: int,
        channel: int,
        reduced: bool = False,
    ) -> None:
        """A send and a receive for each of many peers, ``window`` at a time.

        With ``reduced``, all peers reduce what they are sent, and this rank what they send.
        """
        early = self.table.early_limit if sends is self._early else 0
        answered = reduced or len(receives) == self.size or sends.keys() <= receives.keys()
        both = self.transfers(sends, 1), self.transfers(receives, -1)
        self._task(ins.Pairwise(*both, channel, window, early, answered, reduced))

    def transfers(self, pieces: Mapping[int, Data], step: int) -> Transfers:
        """By their distance from this rank, so that the ranks do not all press on the same."""
        if isinstance(pieces, Pieces):
            return Transfers(self.ranks, [pieces.each], self.rank, step)
        peers = sorted(pieces, key=lambda peer: (peer - self.rank) * step % self.size)
        ranks = range(peers[0], peers[0] + 1) if len(peers) == 1 else np.array(peers, np.int32)
        return Transfers(ranks, [pieces[peer] for peer in peers])

    def copy(self, into: Data, data: Data, after: Task = -1) -> None:
        self._task(ins.Copy(into, data, after))

    def reduce(
        self,
        into: Data,
        sources: Sequence[int | Data],
        reducer: engine.Reducer,
        divisor: int = 1,
        after: Task = -1,
    ) -> Task:
        """The sources are peers, and at most two are this rank's own data."""
        if after >= 0 and type(send := self.instructions[self._round + after]) is ins.Send:
            hazard = Hazard.OVERWRITTEN if send.data.operand == into.operand else Hazard.IF_IN_PLACE
            self.instructions[self._round + after] = send._replace(hazard=hazard)
        return self._task(ins.Reduce(into, sources, reducer, divisor, after))

    def post(self, x: Data, pickled: bool, progress: Data | None = None) -> None:
        """A message to the argument ``dest``. ``progress`` tells when ``x`` has been written."""
        self._begin(collective=False)
        self._attach_form(x)
        self._task(ins.Post(x.operand, pickled, progress.operand if progress else -1))

    def take(self, out: Data | None, pickled: bool) -> Data:
        """A message from the argument ``source``, and the array for it if ``out`` does not fit."""
        self._begin(collective=False)
        made = self._operand()
        self._task(ins.Take(-1 if out is None else out.operand, made.operand, pickled))
        return made

    def exchange(
        self,
        neighbors: Sequence[tuple[int, Data, Data]],
        ordered: bool,
        reducers: Sequence[engine.Reducer | None],
    ) -> None:
        """With each neighbour, what leaves and what arrives. It takes the place of an agreement."""
        self._begin(collective=False)
        self._task(ins.Exchange(neighbors, ordered, reducers))

    def greet(self, neighbors: Sequence[int]) -> None:
        """An exchange of signatures alone, in a round of its own."""
        with self.round():
            self.exchange([(peer, NOTHING, NOTHING) for peer in neighbors], False, ())

    def look(self) -> None:
        self._begin(collective=False)
        self._task(ins.Take(-1, -1, False))

    def compile(self) -> engine.Plan:
        signature = digest(self._signature if self._check else self.name)
        return engine.Plan(
            self.size,
            self.instructions,
            self._local or 0,
            self._operands,
            self._cuts,
            signature,
            self._optional_fields,
            self._flags,
            self._collective,
            self._inputs,
            self._hooks,
            *self._sizes,
            self._counted,
            self.result,
            self,
        )

    def outline(self) -> Any:
        """All that decides what it does, apart from its functions."""
        header = digest(self._signature), self._optional_fields, self._flags, self._sizes
        return _comparable(self.instructions), header, self._operands, self._inputs, self.forms

    def add(self, instruction: Instruction) -> int:
        """Gives its place."""
        self.instructions.append(instruction)
        return len(self.instructions) - 1

    def _task(self, task: ins.Task) -> Task:
        return self.add(task) - self._round

    def _begin(self, collective: bool) -> None:
        if self._local is None:
            self._local, self._collective = len(self.instructions), collective

    def _new_cut(self, make: Callable[..., Instruction], *fields: Any) -> int:
        self.add(make(self._cuts, *fields))
        self._cuts += 1
        return self._cuts - 1

    def _operand(
        self, elements: Sequence[Any] = (), form: Form | None = None, fit: int | None = None
    ) -> Data:
        index = len(self._operands)
        if form is not None:
            self.forms[index] = form
        fit = form.fit() if fit is None and form else fit or 0
        self._operands.append((elements, fit, bool(form and any(form.devices)), 0, b""))
        return whole(index)

    def _attach_form(self, x: Data) -> None:
        code = self.forms[x.operand].encode()
        self._operands[x.operand] = (*self._operands[x.operand][:3], digest(code), code)

    def _use_device(self, values: Values) -> None:
        gpus = {v.array.data.device_id: v.label(values.argument) for v in values if v.device}
        self.gpus = gpus | self.gpus
        devices.check_one(self.name, self.gpus)
        self.device = True
        self.flag(Flag.DEVICE)


def _comparable(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value), *map(_comparable, value)
    return value.tolist() if isinstance(value, np.ndarray) else value
