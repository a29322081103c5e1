"""Streams and events. Work runs late, so that a missing wait gives a wrong answer.

A queued step runs when the host waits for its stream, or else after LAG seconds.
"""

import collections
import functools
import inspect
import itertools
import threading
import time
import weakref

from cupy import _machine

LAG = 0.005
_NAP = 0.0002

_lock = threading.RLock()
_busy = {}  # the queues that hold work, oldest first
_work = threading.Event()
_null_queues = {}
_by_pointer = weakref.WeakValueDictionary()
_pointers = itertools.count(0x5000, 0x10)
_thread = threading.local()
_failures = []
device_synchronizations = 0


class Queue:
    def __init__(self, device, blocking, null=False):
        self.device, self.blocking, self.null = device, blocking, null
        self.steps = collections.deque()
        self.issued = self.finished = 0

    def put(self, step, after=()):
        """Queues a function, or a generator that yields while it is blocked. Gives a mark."""
        with _lock:
            after = [*after, *(queue.mark() for queue in _busy if self._follows(queue))]
            self.steps.append((step, after, time.monotonic() + LAG))
            self.issued += 1
            _busy[self] = None
            _start_engine()
            _work.set()
            return self.mark()

    def _follows(self, other):
        """The null stream and the blocking streams of a device wait for one another."""
        paired = self.blocking and other.blocking and self.null != other.null
        return paired and self.device == other.device

    def mark(self):
        return self, self.issued

    def advance(self, upto, now=None):
        with _lock:
            while self.finished < upto:
                step, after, due = self.steps[0]
                if now is not None and now < due:
                    return False
                if not all([queue.advance(count, now) for queue, count in after]):  # noqa: C419
                    return False
                if not _run(step):
                    return False
                self.steps.popleft()
                self.finished += 1
            if not self.steps:
                _busy.pop(self, None)
            return True


def _run(step):
    try:
        if inspect.isgenerator(step):
            return next(step, "done") == "done"
        step()
    except Exception as error:  # like a fault in a kernel, it surfaces at every later wait
        _failures.append(error)
    return True


def _engine():
    while _work.wait():
        time.sleep(LAG / 2)
        with _lock:
            for queue in list(_busy):
                queue.advance(queue.issued, time.monotonic())
            if not _busy:
                _work.clear()


@functools.cache
def _start_engine():
    threading.Thread(target=_engine, name="double", daemon=True).start()


def wait(mark):
    queue, count = mark
    while not queue.advance(count):
        time.sleep(_NAP)
    if _failures:
        raise _machine.CUDARuntimeError(700) from _failures[0]


def _reached(mark):
    """Answers for the state before the call, so that the first poll always says no."""
    queue, count = mark
    done = queue.finished >= count
    queue.advance(count)
    return done


def synchronize_device(device):
    global device_synchronizations
    device_synchronizations += 1
    for queue in list(_busy):
        if queue.device == device:
            wait(queue.mark())


def queue_at(pointer, device=None):
    """The queue behind a stream's `ptr`. 0 is the null stream of whichever device is current."""
    if type(pointer) is not int:
        raise TypeError("an integer is required")
    if pointer in (0, 1):
        device = _machine.get_device() if device is None else device
        return _null_queues.setdefault(device, Queue(device, blocking=True, null=True))
    if pointer not in _by_pointer:
        raise _machine.CUDARuntimeError(400)
    return _by_pointer[pointer]._queue


def event_at(pointer):
    return _by_pointer[pointer]


def launch(step, stream=None):
    queue = queue_at((stream or get_current_stream()).ptr)
    if queue.device != _machine.get_device():
        raise _machine.CUDARuntimeError(400)
    return queue.put(step)


def _stack(device):
    return vars(_thread).setdefault("stacks", {}).setdefault(device, [Stream.null])


def get_current_stream(device_id=-1):
    device = _machine.get_device() if device_id == -1 else device_id
    return vars(_thread).setdefault("current", {}).get(device, Stream.null)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._device = _machine.get_device()
        self._timed = not disable_timing
        self._mark = self._time = None
        self.ptr = next(_pointers)
        _by_pointer[self.ptr] = self

    def record(self, stream=None):
        queue = queue_at((stream or get_current_stream()).ptr)
        if queue.device != self._device:
            raise _machine.CUDARuntimeError(400)
        self._mark = queue.put(lambda: setattr(self, "_time", time.perf_counter()))

    def status(self):
        done = self._mark is None or _reached(self._mark)
        return 700 if _failures else 0 if done else 600

    @property
    def done(self):
        """False for ever after a fault, as in CuPy."""
        return self.status() == 0

    def synchronize(self):
        if self._mark:
            wait(self._mark)


def get_elapsed_time(start, end):
    if not (start._timed and end._timed and start._time and end._time):
        raise _machine.CUDARuntimeError(400)
    return (end._time - start._time) * 1e3


class Stream:
    null = None

    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (next(_pointers), _machine.get_device())
        if not null:
            self._queue = Queue(self.device_id, blocking=not non_blocking)
            _by_pointer[self.ptr] = self

    def __eq__(self, other):
        return isinstance(other, Stream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def use(self):
        device = _machine.get_device()
        if self.device_id not in (-1, device):
            raise RuntimeError(
                f"The device that the stream is created on ({self.device_id}) does not match "
                f"with the current device ({device})"
            )
        vars(_thread).setdefault("current", {})[device] = self
        return self

    def __enter__(self):
        _stack(_machine.get_device()).append(self.use())
        vars(_thread).setdefault("entered", []).append(_machine.get_device())
        return self

    def __exit__(self, *exc):
        """As in CuPy, this returns to the enclosing block's stream, not to one set by `use`."""
        device = _thread.entered.pop()
        _stack(device).pop()
        _thread.current[device] = _stack(device)[-1]

    @property
    def done(self):
        return _reached(queue_at(self.ptr).mark())

    def synchronize(self):
        wait(queue_at(self.ptr).put(lambda: None))

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        if event._mark:
            queue_at(self.ptr).put(lambda: None, after=[event._mark])


Stream.null = Stream(null=True)
