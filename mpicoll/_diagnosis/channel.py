"""The control channel: small messages beside the collectives, and the thread that answers them.

There is one channel for each set of processes that has called ``init``, which its communicators
share. It is silent in a healthy job: a rank asks to hear of a peer's leaving only once it has
waited for that peer for a while.
"""

import contextlib
import itertools
import math
import pickle
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from mpicoll._base import clock, helper_threads, locations, pacing, rank_sets
from mpicoll._core import _process, engine
from mpicoll._diagnosis import history, preloaded, reports, threads
from mpicoll._launch import hooks
from mpicoll._launch.library import shield_ompio
from mpicoll._launch.mpi import MPI

_SERVICE_PERIOD = 0.1  # Seconds between looks at the channels. Each one disturbs a busy core.
_DEPARTURES_KEPT = 1024
_MOST_TOLD_UNASKED = 64
_NEW_WATCHES = 32  # At one time, so that a wait on thousands of ranks floods nobody.
_ANSWER_TIME, _ANSWER_TIME_PER_RANK = 1.5, 2e-4
_SURVEY_PAUSE, _SURVEY_STAGGER = 2.0, 0.3  # A launcher may pass one signal on to every rank.
_NO_GROUP = -1
_PAUSE = 1.0  # Seconds for which news of a debugger's prompt holds.

# How a communicator was made: its parent's origin, the call, its color, and a count. None for one
# from `init`.
Origin = tuple[Any, str, Any, int] | None
_Handler = TypeVar("_Handler", bound=Callable[..., None])

# What each thread is waiting in, for those that have waited long enough to be asked.
waiting_in: dict[int, str] = {}


class Cause(NamedTuple):
    """Why a communicator was closed. It is passed on unchanged by ranks that close in turn."""

    rank: int
    text: str
    # That rank has an error of its own to show.
    reported: bool

    @property
    def crashed(self) -> bool:
        """Whether an uncaught exception has ended the rank."""
        return self.reported and self.text.startswith("has exited")


class Departure(NamedTuple):
    completed: int  # Collectives that the rank had finished.
    packets: int  # That it has sent to the rank that hears this.
    cause: Cause
    status: int  # With which it has exited.


class _Left(NamedTuple):
    """A communicator that this process has left."""

    rank: int
    completed: int
    cause: Cause
    packets: Callable[[int], tuple[int, int]]
    members: Sequence[int]
    origin: Origin


class Answer(NamedTuple):
    issued: int  # Collectives that the rank has begun.
    waiting_in: str | None
    place: str
    calls: str = ""
    sent_at: Mapping[tuple[int, int, int], str] = {}

    def __str__(self) -> str:
        return f"waiting in {self.waiting_in} at {self.place}" if self.waiting_in else self.place


class Group:
    """One communicator, as the channel knows it. Its methods number ranks as that one does."""

    counted = True  # Its messages are the engine's packets.

    def __init__(
        self,
        channel: "Channel",
        key: int,
        members: Sequence[int],
        context: engine.Context,
        packets: Callable[[int], tuple[int, int]],
        origin: Origin = None,
    ) -> None:
        self.channel, self.key, self.members, self.origin = channel, key, members, origin
        self.rank, self.size = members.index(channel.rank), len(members)
        self.context, self.counts, self.packets = context, context.counts, packets
        context.thread = threading.get_ident()
        self.departures: dict[int, Departure] = {}
        # The lowest rank that has called a roll, and when, by (collective, whether it is fatal).
        self.rolls: dict[tuple[int, bool], tuple[int, float]] = {}
        # The collective, the report and the missing ranks of a roll call at a deadline.
        self.verdict: tuple[int, str, list[int]] | None = None
        # Why a wait of this rank's had to end, if that was another rank's doing.
        self.cause: Cause | None = None
        self._watched = {self.rank}
        with channel.lock:
            channel.groups[key] = self

    @property
    def name(self) -> str:
        """Such as ``split(0)#2``. That of the first communicator is empty."""
        return _spell(self.origin)

    @property
    def processes(self) -> Sequence[int]:
        """The members, in a form that is short for the whole channel's."""
        return range(self.size) if self.size == self.channel.size else self.members

    def unmatched(self) -> list[tuple[int, int]]:
        """The sources and tags of messages that have come, and that no receive has matched."""
        return self.context.unmatched()

    def holds(self, source: int, tag: int) -> bool:
        return (source, tag) in self.unmatched()

    def list_unmatched(self) -> list[tuple[int, int, int]]:
        """The first few, by communicator, process and tag."""
        first = itertools.islice(dict.fromkeys(self.unmatched()), _MOST_TOLD_UNASKED)
        return [(self.key, self.members[source], tag) for source, tag in first]

    def tell(self, ranks: Iterable[int], *message: Any) -> None:
        self.channel.send([self.members[rank] for rank in ranks], *message)

    def watch(self, ranks: Iterable[int]) -> None:
        """Asks to hear when these ranks leave."""
        unwatched = (rank for rank in ranks if rank not in self._watched)
        new = set(itertools.islice(unwatched, _NEW_WATCHES))
        self._watched |= new
        self.tell(new, "watch", self.key)

    def ask(self, ranks: Iterable[int], roll: tuple[int, bool] | None = None) -> dict[int, Answer]:
        """Where the ranks are now. Those that do not answer soon are left out."""
        answers = self.channel.ask({self.members[r] for r in ranks}, self.key, self.rank, roll)
        return {r: answers[m] for r, m in enumerate(self.members) if m in answers}

    def leave(self, cause: Cause) -> None:
        channel = self.channel
        left = _Left(
            self.rank,
            self.counts()[1],
            self.cause or cause,
            self.packets,
            self.members,
            self.origin,
        )
        with channel.lock:
            del channel.groups[self.key]
            channel.left[self.key] = left
            if len(channel.left) > _DEPARTURES_KEPT:
                channel.left.popitem(last=False)
            watchers = channel.watchers.pop(self.key, set())
            if cause.crashed or (not threaded() and self.size <= _MOST_TOLD_UNASKED):
                # Nobody will answer for this rank, at least until it next calls mpicoll.
                watchers = set(self.members) - {channel.rank}
            for watcher in watchers:
                channel.tell_of_leaving(watcher, self.key)
            if watchers:
                channel.serve()


class Channel:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm, self.rank, self.size = comm, comm.Get_rank(), comm.Get_size()
        self.is_world = MPI.Comm.Compare(comm, MPI.COMM_WORLD) == MPI.CONGRUENT
        self.lock = threading.RLock()
        self.groups: dict[int, Group] = {}
        # How far this process has come in sequences that are no communicator's, such as a store's.
        self.arrivals: dict[int, int] = {}
        self.watchers: dict[int, set[int]] = {}
        self.left: OrderedDict[int, _Left] = OrderedDict()
        # By process: the communicator, collective and error with which it waits to end a guard.
        self.raised: dict[int, tuple[int, int, str]] = {}
        # Processes that did not answer at a deadline, and have not been heard from since.
        self.silent: set[int] = set()
        self.mute = False
        # For deadlocks: who has ever asked, and the waits in which peers last flushed their links.
        self.inquirers: set[int] = set()
        self.flushed: dict[int, tuple[int, ...]] = {}
        self.surveyed = -math.inf  # When some rank last asked where all are.
        self._news: dict[str, tuple[Any, ...]] = {}
        self._pauses: dict[int, float] = {}  # By process at a prompt, its latest news of that.
        self._sending: list[MPI.Request] = []
        self._answers: dict[int, dict[int, Answer]] = {}
        self._questions = itertools.count()

    def send(self, processes: Iterable[int], *message: Any) -> None:
        data = pickle.dumps((self.rank, *message))  # A program may have replaced `MPI.pickle`.
        with self.lock:
            if not self.mute:
                self._sending += [self.comm.Issend([data, MPI.BYTE], p) for p in processes]

    def serve(self, in_background: bool = False) -> bool:
        """Handles what has arrived, which also lets MPI progress. True if nothing is being sent."""
        with self.lock:
            status = MPI.Status()
            while (message := self.comm.Improbe(status=status)) is not None:
                with pacing.priority() if in_background else contextlib.nullcontext():
                    message.Recv([data := bytearray(status.count), MPI.BYTE])
                    sender, kind, *arguments = pickle.loads(data)
                    self.silent.discard(sender)
                    handle = _handlers.get(kind) or getattr(Channel, f"_on_{kind}")
                    handle(self, sender, *arguments)
            if self._sending:
                self._sending = [request for request in self._sending if not request.Test()]
            return not self._sending

    def ask(
        self, processes: set[int], key: int, asker: int, roll: tuple[int, bool] | None
    ) -> dict[int, Answer]:
        question = next(self._questions)
        answers = self._answers[question] = {}
        try:
            self.send(processes, "where", question, key, asker, roll)
            deadline = time.monotonic() + _ANSWER_TIME + _ANSWER_TIME_PER_RANK * len(processes)
            while self.serve() is not None and len(answers) < len(processes):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.002)
        finally:
            with self.lock:
                del self._answers[question]
        return answers

    def announce(self, kind: str, *news: Any) -> None:
        """Tells whoever waits for this process, now or later. It replaces news of the same kind."""
        with self.lock:
            self._news[kind] = news
            self.tell_watchers(kind, *news)

    def tell_watchers(self, *message: Any) -> None:
        with self.lock:
            self.send(set().union(*self.watchers.values()), *message)

    def sent_at(self) -> dict[tuple[int, int, int], str]:
        """The lines of the latest sends, by communicator, receiving process and tag."""
        return {
            (key, known.members[dest], tag): line
            for (key, dest, tag), line in history.sends().items()
            if (known := self.groups.get(key) or self.left.get(key))
        }

    def tell_of_leaving(self, process: int, key: int) -> None:
        rank, completed, cause, packets, *_ = self.left[key]
        departure = Departure(completed, packets(process)[0], cause, hooks.exit_status)
        self.send([process], "left", key, rank, departure)

    def _on_watch(self, sender: int, key: int) -> None:
        if key in self.left:
            return self.tell_of_leaving(sender, key)
        self.watchers.setdefault(key, set()).add(sender)
        for kind, news in self._news.items():
            self.send([sender], kind, *news)

    def _on_left(self, sender: int, key: int, rank: int, departure: Departure) -> None:
        hooks.peer_status = hooks.peer_status or departure.status
        if key in self.groups:
            self.groups[key].departures[rank] = departure

    def _on_raised(self, sender: int, key: int, number: int, text: str) -> None:
        self.raised[sender] = key, number, text

    def _on_paused(self, sender: int, process: int, when: float) -> None:
        """A rank is at a debugger's prompt, which stops the clocks of all that wait for it."""
        if when > self._pauses.get(process, -math.inf):
            self._pauses[process] = when
            clock.hold(_PAUSE)
            self.tell_watchers("paused", process, when)

    def _on_where(
        self, sender: int, question: int, key: int, asker: int, roll: tuple[int, bool] | None
    ) -> None:
        group = self.groups.get(key)
        if key == _NO_GROUP:
            self.surveyed, thread = time.monotonic(), threading.main_thread().ident or 0
            answer = Answer(-1, waiting_in.get(thread), locations.of_thread(thread))
        elif group is None:
            place = self.left[key].cause.text if key in self.left else "not in this communicator"
            answer = Answer(-1, None, place)
        else:
            if roll is not None and asker < group.rolls.get(roll, (group.size,))[0]:
                group.rolls[roll] = asker, time.monotonic()
            thread = group.context.thread
            answer = Answer(group.counts()[0], waiting_in.get(thread), locations.of_thread(thread))
        calls = history.last_calls(name_of, answer.waiting_in)
        self.send([sender], "here", question, answer._replace(calls=calls, sent_at=self.sent_at()))

    def _on_here(self, sender: int, question: int, answer: Answer) -> None:
        if question in self._answers:
            self._answers[question][sender] = answer

    def _on_verdict(self, sender: int, key: int, *verdict: Any) -> None:
        if key in self.groups:
            self.groups[key].verdict = verdict


channels: list[Channel] = []
_handlers: dict[str, Callable[..., None]] = {}
_stopping = threading.Event()
_join_service: Callable[[], None] | None = None


def handler(function: _Handler) -> _Handler:
    """Has ``_on_<kind>(channel, sender, ...)`` called with each message of that kind."""
    _handlers[function.__name__.removeprefix("_on_")] = function
    return function


def name_of(key: int) -> str:
    """Of one of the process's communicators."""
    for channel in channels:
        if group := channel.groups.get(key):
            return group.name
        if left := channel.left.get(key):
            return _spell(left.origin)
    return "a closed communicator"


def _spell(origin: Origin) -> str:
    steps = []
    while origin:
        origin, call, color, count = origin
        steps.append(f"{call}({color})#{count}")
    return ".".join(reversed(steps))


def survey_if_asked() -> None:
    """After SIGUSR2, says where every rank is."""
    if not _process.take_signal():
        return
    channel = max(channels, key=lambda each: each.size)
    turn = time.monotonic() + _SURVEY_STAGGER * math.log2(1 + channel.rank)
    while time.monotonic() < turn:
        channel.serve()
        time.sleep(0.01)
    if time.monotonic() - channel.surveyed < _SURVEY_PAUSE + _SURVEY_STAGGER * math.log2(
        channel.size
    ):
        return
    answers = channel.ask(set(range(channel.size)), _NO_GROUP, channel.rank, None)
    table = rank_sets.table((r, row_of(answers.get(r), "running")) for r in range(channel.size))
    calls = history.table({rank: answer.calls for rank, answer in answers.items()})
    reports.say(f"mpicoll: where the ranks are\n{table}{calls}")


def row_of(answer: Answer | None, otherwise: str) -> tuple[str, str]:
    """What a rank is doing, and where."""
    if answer is None:
        return "gave no answer", ""
    return f"waiting in {answer.waiting_in}" if answer.waiting_in else otherwise, answer.place


def threaded() -> bool:
    """Whether threads of mpicoll's own may call MPI."""
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


def channel_for(comm: MPI.Intracomm) -> Channel:
    """The channel of these processes. Collective, because the first call makes it."""
    global _join_service
    for channel in channels:
        if MPI.Comm.Compare(channel.comm, comm) == MPI.CONGRUENT:
            return channel
    channel = Channel(comm.Dup())
    preloaded.ignore(channel.comm)
    if not channels:
        shield_ompio()
        if preloaded.is_unaware() and not channel.rank:
            reports.say("mpicoll: waits in compiled code are not watched: MPI was started unseen")
        with pacing.priority():  # Which starts a thread.
            threads.note_library_threads()
    channels.append(channel)
    if _join_service is None and threaded() and comm.Get_size() > 1:
        _join_service = helper_threads.start_unlisted(_serve_all)
    return channel


def stop_service() -> None:
    _stopping.set()
    if _join_service is not None:
        _join_service()


def _serve_all() -> None:
    rank, has_paused = MPI.COMM_WORLD.Get_rank(), False
    while not _stopping.wait(_SERVICE_PERIOD):
        paused = locations.is_at_prompt()
        if paused and rank and not has_paused:  # Launchers give their input to rank 0.
            reports.say(f"mpicoll: rank {rank} is at a debugger's prompt, and the job waits for it")
        has_paused |= paused
        for channel in channels:
            if paused:
                channel._on_paused(channel.rank, channel.rank, time.monotonic())
            channel.serve(in_background=True)
        survey_if_asked()
