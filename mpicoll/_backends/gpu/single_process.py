"""The checks and launches behind ``mpicoll.nccl``, where one process holds every rank."""

import collections
import contextlib
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mpicoll._backends.gpu import devices, encodings, library, streams
from mpicoll._base import shutdown
from mpicoll._base.arrays import Array, as_array, cupy, on_device
from mpicoll._base.devices import capturing, follow, graph_safe, hand_back, producer_stream, using
from mpicoll.errors import NcclError

_cached: dict[tuple[int, ...], list[Any]] = {}
_in_graphs: set[tuple[int, ...]] = set()  # Those that a graph may hold.
_lock = threading.RLock()
_thread = threading.local()


def checked_devices(given: Iterable[Any]) -> tuple[int, ...]:
    numbers = tuple(operator.index(getattr(device, "id", device)) for device in given)
    count = len(devices.visible())
    if not numbers or len(set(numbers)) < len(numbers) or not set(numbers) <= set(range(count)):
        raise ValueError(
            f"nccl.communicators: devices is {list(numbers)}, but must list distinct devices "
            f"from 0 to {count - 1}"
        )
    return numbers


def communicators(numbers: tuple[int, ...]) -> list[Any]:
    with _lock:
        comms = _cached.get(numbers)
        if comms is None or not all(comm.comm for comm in comms):
            with library.failures(f"connecting devices {list(numbers)}"):
                comms = _cached[numbers] = library.load().NcclCommunicator.initAll(list(numbers))
            shutdown.add(shutdown.Stage.SERVICES, _close)
        return comms


def spare_at_exit(numbers: tuple[int, ...]) -> None:
    """Destroying a communicator waits until every graph that has captured it is gone."""
    _in_graphs.add(numbers)


def _close() -> None:
    while _cached:
        numbers, comms = _cached.popitem()
        for comm in comms:
            if numbers in _in_graphs:
                library.disowned(comm)
            else:
                comm.destroy()


class Rank:
    """One GPU's part in a call. Its NCCL calls wait here until the batch ends."""

    def __init__(self, x: Array, out: Array | None, comm: Any, stream: Any) -> None:
        self.x, self.comm, self.stream = x, comm, stream
        self.out: Array = out
        self.posted: list[tuple[str, tuple[int, ...]]] = []
        self.scratch: list[Array] = []
        self.finish: Callable[[], object] | None = None
        self.producers: Sequence[int | None] = ()  # The streams of its foreign arrays.

    def post(self, name: str, *arguments: int) -> None:
        if self.x.nbytes:
            self.posted.append((name, arguments))


@contextlib.contextmanager
def batch() -> Iterator[list[Rank]]:
    """Collects ranks, and launches them when the outermost block ends without an error.

    NCCL's own group is open only for the launch, so that communicators can be made in the block.
    """
    if (ranks := getattr(_thread, "ranks", None)) is not None:
        yield ranks
        return
    ranks = _thread.ranks = []
    try:
        yield ranks
    finally:
        _thread.ranks = None
    _launch(ranks)


def _launch(ranks: Sequence[Rank]) -> None:
    if not ranks:
        return
    try:
        # Threads that launched on the same GPUs in different orders would wait for each other.
        with _lock, library.failures("launching"):
            for rank in ranks:
                rank.comm.check_async_error()
            with library.grouped():
                for rank in ranks:
                    with rank.x.device:
                        for name, arguments in rank.posted:
                            getattr(rank.comm, name)(*arguments, rank.stream.ptr)
    except NcclError:
        _abort([rank.comm for rank in ranks])
        raise
    for rank in ranks:
        with using(rank.x.data.device_id, rank.stream), graph_safe():
            if rank.finish:
                rank.finish()
            streams.outlive((rank.x, rank.out))
            hand_back(rank.stream, rank.producers)


def _abort(used: Sequence[Any]) -> None:
    """Ends the cached communicators among these. The next call makes new ones."""
    with _lock:
        for numbers in [numbers for numbers, comms in _cached.items() if comms[0] in used]:
            for comm in _cached.pop(numbers):
                comm.abort()


class Call:
    """One call's arguments. Every error names the offending one, before anything is launched."""

    def __init__(self, call: str, name: str, inputs: Iterable[Array]) -> None:
        self._call, self._name = f"nccl.{call}", name
        self._producers: dict[int, list[int | None]] = collections.defaultdict(list)
        listed = self._list(name, inputs)
        self.inputs = [self._array(f"{name}[{i}]", x) for i, x in enumerate(listed)]
        if not self.inputs:
            raise ValueError(f"{self._call}: {name} is empty; pass one array for each GPU")
        self.size, self.count = len(self.inputs), int(self.inputs[0].size)
        self._devices = tuple(x.data.device_id for x in self.inputs)
        self._outputs: list[Array | None] = [None] * self.size
        for i, device in enumerate(self._devices):
            if (first := self._devices.index(device)) < i:
                raise ValueError(
                    f"{self._call}: {name}[{i}] and {name}[{first}] are both on device {device}; "
                    "pass one array for each GPU"
                )
            self._check_fit(f"{name}[{i}]", self.inputs[i], self.count)

    def root(self, root: Any) -> int:
        if isinstance(root, bool) or not hasattr(root, "__index__"):
            raise TypeError(f"{self._call}: root must be an integer, not {root!r}")
        if not 0 <= root < self.size:
            raise ValueError(
                f"{self._call}: root is {root}, but must be a place in {self._name}, "
                f"from 0 to {self.size - 1}"
            )
        return operator.index(root)

    def outputs(self, outputs: Iterable[Array], count: int) -> None:
        for i, out in enumerate(self._one_each("outputs", outputs)):
            self.output(i, f"outputs[{i}]", out, count)

    def output(self, i: int, name: str, given: Array, count: int) -> None:
        x, out = self.inputs[i], self._array(name, given)
        self._check_device(name, out.data.device_id, i)
        self._check_fit(name, out, count)
        small, large = (x, out) if x.size <= count else (out, x)
        offset = small.data.ptr - large.data.ptr
        if -small.nbytes < offset < large.nbytes and offset != i * small.nbytes * (x.size != count):
            raise ValueError(
                f"{self._call}: {name} overlaps {self._name}[{i}]; to work in place, the smaller "
                f"must be all of the larger or its equal part {i}"
            )
        self._outputs[i] = out

    @contextlib.contextmanager
    def launching(
        self, given_streams: Iterable[Any] | None, given_comms: Iterable[Any] | None
    ) -> Iterator[list[Rank]]:
        """Gives the ranks to post calls on, which then join the batch."""
        on = self._streams(given_streams)
        self._check_capture(on)
        comms = self._comms(given_comms)
        ranks = list(map(Rank, self.inputs, self._outputs, comms, on))
        for rank, device in zip(ranks, self._devices, strict=True):
            if producers := self._producers.get(device):
                rank.producers = producers
                with rank.x.device:  # DLPack has ordered only the current stream behind them.
                    follow(rank.stream.ptr, cupy().cuda.get_current_stream().ptr)
        yield ranks
        with batch() as waiting:
            waiting += ranks

    def reduce(
        self,
        name: str,
        op: str,
        given_streams: Iterable[Any] | None,
        given_comms: Iterable[Any] | None,
        *root: int,
    ) -> None:
        encoding = encodings.choose(self._call, op, self.inputs[0].dtype, self.size)
        count = self.count // self.size if name == "reduceScatter" else self.count
        with self.launching(given_streams, given_comms) as ranks:
            for rank in ranks:
                with using(rank.x.data.device_id, rank.stream), graph_safe():
                    x, out, rank.finish = encoding.wrap(rank.x, rank.out)
                rank.scratch += (x, out)
                how, result = encoding.reduction, 0 if out is None else out.data.ptr
                rank.post(name, x.data.ptr, result, count * how.per_item, how.type, how.op, *root)

    def _check_capture(self, on: Sequence[Any]) -> None:
        for x, stream in zip(self.inputs, on, strict=True):
            with x.device as device:
                if not capturing(stream):
                    continue
            if self.size > 1:
                raise ValueError(
                    f"{self._call}: the stream of device {device.id} is capturing a CUDA graph, "
                    "and NCCL is likely to deadlock when one thread launches graphs on several "
                    "GPUs. Run one process for each GPU, and capture the calls of "
                    "mpicoll.init(gpu_sync=False)."
                )
            spare_at_exit(self._devices)

    def _streams(self, given: Iterable[Any] | None) -> list[Any]:
        cuda = cupy().cuda
        found = [None] * self.size if given is None else self._one_each("streams", given)
        for i, stream in enumerate(found):
            if stream is None:
                found[i] = cuda.get_current_stream(self._devices[i])
            elif not (hasattr(stream, "ptr") and hasattr(stream, "device_id")):
                raise TypeError(f"{self._call}: streams[{i}] is {stream!r}, not a CuPy stream")
            elif stream.device_id != -1:
                self._check_device(f"streams[{i}]", stream.device_id, i)
        return found

    def _comms(self, given: Iterable[Any] | None) -> list[Any]:
        if given is None:
            return communicators(self._devices)
        comms = self._one_each("comms", given)
        for i, comm in enumerate(comms):
            if not isinstance(comm, library.load().NcclCommunicator):
                raise TypeError(f"{self._call}: comms[{i}] is {comm!r}, not an NcclCommunicator")
            if not comm.comm:
                raise ValueError(f"{self._call}: comms[{i}] has been destroyed or aborted")
            self._check_device(f"comms[{i}]", comm.device_id(), i)
            if (comm.rank_id(), comm.size()) != (i, self.size):
                raise ValueError(
                    f"{self._call}: comms[{i}] is rank {comm.rank_id()} of {comm.size()}, but must "
                    f"be rank {i} of {self.size}; nccl.communicators(devices) makes such a list"
                )
        return comms

    def _list(self, name: str, given: Iterable[Any]) -> list[Any]:
        if hasattr(given, "shape") or not isinstance(given, Iterable):
            raise TypeError(
                f"{self._call}: {name} must be a list with one entry for each GPU, "
                f"not a {type(given).__name__}"
            )
        return list(given)

    def _one_each(self, name: str, given: Iterable[Any]) -> list[Any]:
        if len(listed := self._list(name, given)) != self.size:
            raise ValueError(
                f"{self._call}: {name} has {len(listed)} entries and {self._name} has {self.size}; "
                "pass one for each GPU"
            )
        return listed

    def _array(self, name: str, given: Array) -> Array:
        x = as_array(given, self._call, name)
        if not on_device(x):
            raise TypeError(f"{self._call}: {name} is in host memory; move it with cupy.asarray")
        if not x.flags.c_contiguous:
            raise ValueError(
                f"{self._call}: {name} has shape {x.shape} and strides {x.strides}, so it is not "
                "C-contiguous; copy it with cupy.ascontiguousarray"
            )
        if x is not given:
            self._producers[x.data.device_id].append(producer_stream(given))
        return x

    def _check_device(self, name: str, device: int, i: int) -> None:
        if device != self._devices[i]:
            raise ValueError(
                f"{self._call}: {name} is on device {device}, but must be with {self._name}[{i}] "
                f"on device {self._devices[i]}"
            )

    def _check_fit(self, name: str, x: Array, count: int) -> None:
        first = f"{self._name}[0]"
        if x.dtype != self.inputs[0].dtype:
            raise TypeError(
                f"{self._call}: {name} is {x.dtype} and {first} is {self.inputs[0].dtype}; "
                "all arrays need one dtype"
            )
        if x.size != count:
            raise ValueError(
                f"{self._call}: {name} has {x.size} elements, but needs {count}, since {first} "
                f"has {self.count} and there are {self.size} GPUs"
            )
