"""cupy.cuda.nccl, over files in a temporary folder.

It keeps NCCL's traps: a send waits for its receive, a communicator's calls run in the order issued,
first contact with a peer blocks the host, min and max drop NaN, float16 rounds at every step, and
two ranks may not share a GPU. Calls that do not match, which would hang or corrupt, are an error.
"""

import collections
import contextlib
import functools
import operator
import os
import pickle
import shutil
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np

from cupy import _machine, _memory, _streams

NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)

_TYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "bfloat16"]
_OPS = [np.add, np.multiply, np.fmax, np.fmin, np.add]
_ERRORS = {
    1: "NCCL_ERROR_UNHANDLED_CUDA_ERROR: unhandled cuda error",
    2: "NCCL_ERROR_SYSTEM_ERROR: unhandled system error",
    4: "NCCL_ERROR_INVALID_ARGUMENT: invalid argument",
    5: "NCCL_ERROR_INVALID_USAGE: invalid usage",
    6: "NCCL_ERROR_REMOTE_ERROR: remote process exited or there was a network error",
}
_thread = threading.local()

available = True
calls = collections.Counter()  # for tests: how often each entry point was used


class NcclError(RuntimeError):
    def __init__(self, status):
        super().__init__(_ERRORS[status])
        self.status = status


def get_version():
    return 22809


def get_unique_id():
    if "unique-id" in _machine.faults:
        raise NcclError(2)
    name = f"nccl-double-{os.urandom(8).hex()}".encode().ljust(128, b"\0")
    return name if _machine.VERSION >= 14 else tuple(name)


def groupStart():
    _thread.depth = getattr(_thread, "depth", 0) + 1


def groupEnd():
    if not getattr(_thread, "depth", 0):
        raise NcclError(5)
    _thread.depth -= 1
    if _thread.depth:
        return
    batches = vars(_thread).pop("batches", {})
    awaited = [path for comm, batch in batches.items() for path in comm._greet(batch)]
    for path in awaited:
        _wait_for(path)
    for comm, batch in batches.items():
        comm._launch(batch)


def _wait_for(path):
    while not path.exists():
        time.sleep(0.001)


def _publish(path, content):
    draft = path.with_suffix(".draft")
    draft.write_bytes(pickle.dumps(content))
    draft.rename(path)


_Call = collections.namedtuple("_Call", "label sends sources finish queue")


class NcclCommunicator:
    _open = False

    def __init__(self, ndev, commId, rank):
        if type(commId) is not (bytes if _machine.VERSION >= 14 else tuple):
            raise TypeError("Argument 'commId' has incorrect type")
        self._join(ndev, commId, rank, _machine.get_device())
        self._meet()

    @staticmethod
    def initAll(devices):
        if not isinstance(devices, list | int):
            raise ValueError('"devices" should be an int or a list of int.')
        devices = list(range(devices)) if isinstance(devices, int) else devices
        if not set(devices) <= set(range(len(_machine.visible()))):
            raise NcclError(4)
        comms, name = [object.__new__(NcclCommunicator) for _ in devices], get_unique_id()
        for rank, (comm, device) in enumerate(zip(comms, devices, strict=True)):
            comm._join(len(devices), name, rank, device)
        for comm in comms:
            comm._meet()
        return comms

    def _join(self, size, name, rank, device):
        calls["init"] += 1
        self._size, self._rank, self._device = size, rank, device
        self._folder = Path(tempfile.gettempdir(), bytes(name).rstrip(b"\0").decode())
        self._folder.mkdir(exist_ok=True)
        self._counts, self._known = collections.Counter(), set()
        self._last, self._error = [], 0
        place = os.environ.get("NCCL_HOSTID"), _machine.gpu_of(device)
        _publish(self._folder / f"rank-{rank}", (place, "init" in _machine.faults))

    def _meet(self):
        paths = [self._folder / f"rank-{rank}" for rank in range(self._size)]
        for path in paths:
            _wait_for(path)
        places, faults = zip(*(pickle.loads(path.read_bytes()) for path in paths), strict=True)
        if any(faults) or len(set(places)) < self._size:
            self._leave()
            raise NcclError(2 if any(faults) else 5)
        self._open = True

    def _leave(self):
        self._open = False
        with contextlib.suppress(FileNotFoundError):
            (self._folder / f"left-{self._rank}").touch()
            if len(list(self._folder.glob("left-*"))) == self._size:
                shutil.rmtree(self._folder, ignore_errors=True)

    def destroy(self):
        if self._open:
            calls["destroy"] += 1
            for mark in self._last:
                _streams.wait(mark)
            self._leave()

    def abort(self):
        if self._open:
            calls["abort"] += 1
            self._leave()

    def __del__(self):
        if self._open:
            print("double: an NCCL communicator was left to its finaliser", file=sys.stderr)

    def _checked(self, value):
        if not self._open:
            raise NcclError(4)
        return value

    @property
    def comm(self):
        return id(self) if self._open else 0

    def device_id(self):
        return self._checked(self._device)

    def rank_id(self):
        return self._checked(self._rank)

    def size(self):
        return self._checked(self._size)

    def check_async_error(self):
        if self._checked("async-error" in _machine.faults):
            raise NcclError(6)
        if self._error:
            raise NcclError(self._error)

    def _buffer(self, pointer, count, datatype):
        pointer, count = operator.index(pointer), operator.index(count)
        if datatype not in range(len(_TYPES)):
            raise NcclError(4)
        dtype = np.dtype(_TYPES[datatype])
        size = count * dtype.itemsize
        if size and (_memory.place(pointer, size) != self._device or pointer % dtype.itemsize):
            raise NcclError(4)
        return _memory.raw(pointer, size).view(dtype)

    def _post(self, label, sends, sources, finish, stream):
        calls[label[0]] += 1
        if self._checked("launch" in _machine.faults):
            raise NcclError(1)
        if not {*sends, *sources} <= set(range(self._size)):
            raise NcclError(4)
        queue = _streams.queue_at(stream, self._device)
        if queue.device != self._device:
            raise NcclError(1)
        groupStart()
        batch = vars(_thread).setdefault("batches", {}).setdefault(self, [])
        batch.append(_Call(label, sends, sources, finish, queue))
        groupEnd()

    def _greet(self, batch):
        """Announces new connections, and gives the files that will say that peers have too."""
        for call in batch:
            lane = call.label[0] == "p2p"
            pairs = [(peer, "to", "from") for peer in call.sends]
            for peer, mine, theirs in pairs + [(peer, "from", "to") for peer in call.sources]:
                if (lane, peer, mine) not in self._known:
                    self._known.add((lane, peer, mine))
                    (self._folder / f"link-{lane}-{self._rank}-{mine}-{peer}").touch()
                    yield self._folder / f"link-{lane}-{peer}-{theirs}-{self._rank}"

    def _launch(self, batch):
        first, *others = dict.fromkeys(call.queue for call in batch)
        mark = first.put(self._kernel(batch), [*self._last, *(queue.mark() for queue in others)])
        for queue in others:
            queue.put(lambda: None, [mark])
        self._last = [mark]

    def _next(self, label, source, dest, side):
        key = label[0] == "p2p", source, dest
        self._counts[key, side] += 1
        return self._folder / "data-{}-{}-{}-{}".format(*key, self._counts[key, side])

    def _until(self, condition):
        while self._open and ("stall" in _machine.faults or self._error or not condition()):
            yield
        return self._open

    def _kernel(self, batch):
        if not (yield from self._until(lambda: True)):
            return
        sent = []
        for call in batch:
            for peer, data in call.sends.items():
                sent.append(self._next(call.label, self._rank, peer, "send"))
                _publish(sent[-1], (call.label, data.tobytes()))
        for call in batch:
            parts = []
            for peer in call.sources:
                path = self._next(call.label, peer, self._rank, "recv")
                if not (yield from self._until(path.exists)):
                    return
                label, data = pickle.loads(path.read_bytes())
                if label != call.label:
                    print(f"double: NCCL call {call.label} met {label}", file=sys.stderr)
                    self._error = 5
                if not (yield from self._until(lambda: True)):
                    return
                path.unlink()
                parts.append(np.frombuffer(data, _TYPES[label[2]]))
            call.finish(parts)
        yield from self._until(lambda: not any(path.exists() for path in sent))

    def _reducer(self, op, target):
        if op not in range(len(_OPS)):
            raise NcclError(4)

        def finish(parts):
            if parts:
                with np.errstate(all="ignore"):  # not in rank order: NCCL promises none
                    total = functools.reduce(_OPS[op], parts[::-1])
                target[:] = total / self._size if op == NCCL_AVG else total

        return finish

    def _everyone(self, data):
        return dict.fromkeys(range(self._size), data)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        data, target = (self._buffer(p, count, datatype) for p in (sendbuf, recvbuf))
        _check_in_place(data, target, 0)
        label, finish = ("allReduce", count, datatype, op), self._reducer(op, target)
        self._post(label, self._everyone(data), range(self._size), finish, stream)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        mine = self._rank == root
        data = self._buffer(sendbuf, count, datatype)
        target = self._buffer(recvbuf, count * mine, datatype)
        _check_in_place(data, target, 0)
        label, finish = ("reduce", count, datatype, op, root), self._reducer(op, target)
        self._post(label, {root: data}, range(self._size * mine), finish, stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        data = self._buffer(sendbuf, recvcount * self._size, datatype)
        target = self._buffer(recvbuf, recvcount, datatype)
        _check_in_place(data, target, self._rank * target.nbytes)
        label, finish = ("reduceScatter", recvcount, datatype, op), self._reducer(op, target)
        sends = dict(enumerate(np.split(data, self._size)))
        self._post(label, sends, range(self._size), finish, stream)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        data = self._buffer(sendbuf, count, datatype)
        target = self._buffer(recvbuf, count * self._size, datatype)
        _check_in_place(target, data, self._rank * data.nbytes)
        label, finish = ("allGather", count, datatype), _storer(target)
        self._post(label, self._everyone(data), range(self._size), finish, stream)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        if _machine.VERSION < 14 and count >= 1 << 31:
            raise OverflowError("value too large to convert to int")
        target = self._buffer(recvbuff, count, datatype)
        data = self._buffer(sendbuff, count * (self._rank == root), datatype)
        _check_in_place(data, target, 0)
        sends = self._everyone(data) if self._rank == root else {}
        self._post(("broadcast", count, datatype, root), sends, [root], _storer(target), stream)

    def send(self, sendbuf, count, datatype, peer, stream):
        data = self._buffer(sendbuf, count, datatype)
        self._post(("p2p", count, datatype), {peer: data}, [], lambda parts: None, stream)

    def recv(self, recvbuf, count, datatype, peer, stream):
        target = self._buffer(recvbuf, count, datatype)
        self._post(("p2p", count, datatype), {}, [peer], _storer(target), stream)


def _storer(target):
    return lambda parts: np.concatenate(parts, out=target)


def _check_in_place(whole, part, offset):
    if np.may_share_memory(whole, part) and part.ctypes.data != whole.ctypes.data + offset:
        raise AssertionError("NCCL's buffers may overlap only in its in-place form")


if "no-nccl" in _machine.faults:
    warnings.warn("nccl library could not be loaded.", stacklevel=2)
    for _name in [name for name in globals() if not name.startswith("__")]:
        del globals()[_name]
    available = False
