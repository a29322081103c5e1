"""Appends steps to one file from all ranks."""

import bisect
import contextlib
import math
import posixpath
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, Self, overload

import numpy as np

from mpicoll._api.communicator import Communicator
from mpicoll._base import collective_errors
from mpicoll._base.collective_errors import Opening, Settings, agree_and_decide
from mpicoll._runtime.handles import Handle
from mpicoll.io import _fs, _messages, _read, _storage, _writers
from mpicoll.io._arrays import labels, memory, tiles
from mpicoll.io._arrays.joining import Joined
from mpicoll.io._arrays.values import REMEDY
from mpicoll.io._checkpoint import background, load
from mpicoll.io._formats.zarr import SERIES
from mpicoll.io._series import clock, fitting
from mpicoll.io._series.file import File
from mpicoll.io._series.netcdf import NetcdfFile
from mpicoll.io._series.zarr import ZarrFile
from mpicoll.io._writers import netcdf, variables, zarr
from mpicoll.io._writers.content import Held, Ranks
from mpicoll.io._writers.names import TIME
from mpicoll.io._writers.variables import Variables

_FORMATS = {"netcdf": (NetcdfFile, netcdf), "zarr": (ZarrFile, zarr)}
_SAME = "Pass the same on every rank."


class Series:
    """Output in time, in one ``.nc`` file or ``.zarr`` store with a leading dimension ``time``.

    Collective, as are its methods. A series that is at ``path`` goes on, under any number of ranks,
    and any other file is refused. A new one appears at the first ``append``. ``coords`` and
    ``attrs`` are as for ``write``. ``time_units`` is text such as ``"days since 2000-01-01"``.
    """

    __module__ = "mpicoll.io"

    def __init__(
        self,
        comm: Communicator | None,
        path: _fs.Path,
        *,
        coords: Mapping[Any, Any] | None = None,
        attrs: Mapping[Any, Any] | None = None,
        time_units: str | None = None,
        fs: _fs.FileSystem | None = None,
    ) -> None:
        self._comm, self._place = comm, collective_errors.place(comm)
        self._private: Communicator | None = None  # For steps in the background.
        self._pending: background.Saving | None = None
        # Of the last step that was joined: this rank's parts and layouts, and the whole arrays.
        self._last: tuple[object, dict[str, Joined]] = None, {}
        self._lock = contextlib.ExitStack()  # Rank 0 holds it while the file is being changed.
        self._is_closed = False
        self._is_tidy = False  # Whether no part of an uncommitted step is left, as rank 0 knows.

        def check() -> tuple[Settings, object]:
            self._storage, self._path = _storage.locate(path, fs)
            self._form = _form(self._storage, self._path)
            fixed = dict(coords) if isinstance(coords, Mapping) else coords
            time = fixed.pop(TIME, None) if isinstance(fixed, dict) else None
            self._time_attrs = clock.given(time_units, time)
            self._fixed = Variables("Series", self._form, {}, fixed, attrs, self._place)
            settings = {"path": self._path, "time_units": labels.spell(self._time_attrs)}
            return settings | self._fixed.settings, self._fixed.values.summary()

        def find(openings: list[Opening]) -> tuple[Any, File | None, list[float]]:
            joined = variables.related(self._fixed.join(openings), self._fixed.coords)
            self._describe_all(joined)
            with _messages.naming(self._path):
                if not self._exists():
                    return joined, None, []
                file = self._open()
                fitting.check_meaning(TIME, self._time_attrs, file.variables[TIME].attrs)
                return joined, file, file.read_times(self._storage)

        self._joined: dict[str, Joined]
        self._joined, self._file, self._times = agree_and_decide(
            comm, "Series", check, find, REMEDY
        )
        if isinstance(self._storage, _storage.Remote):
            _fs.note_written(self._path)
        self._coords = self._fixed.held(self._joined)
        self._fixed.values.release()
        if self._file:
            self._check_coords(path, fs)
            self._coords = {}
        else:  # The caller may change them before the first step.
            self._coords = collective_errors.run(comm, "Series", partial(_copies, self._coords))

    def __repr__(self) -> str:
        return f"<Series {self._path!r} of {len(self._times)} steps>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        self._is_closed = True  # An exception may be this rank's alone.

    @property
    def times(self) -> list[float]:
        """Those of the steps so far. Not collective, but it waits for a step in the background."""
        if self._pending:
            self._pending.join()
        return list(self._times)

    @overload
    def append(
        self, time: Any, values: Mapping[Any, Any], *, wait: Literal[True] = True
    ) -> None: ...
    @overload
    def append(self, time: Any, values: Mapping[Any, Any], *, wait: Literal[False]) -> Handle: ...
    def append(self, time: Any, values: Mapping[Any, Any], *, wait: bool = True) -> Handle | None:
        """Adds a step, whole or not at all, at a time that is later than the last.

        Each value is a ``Block``, or an array or a number that is equal on all ranks. The first
        step fixes their names, shapes and dtypes. ``wait=False`` returns a ``Handle`` as soon as
        the arrays have been copied.
        """
        comm = self._comm
        number, arrays = self._check_step(time, values, bool(wait))
        time_attrs = self._clock(time)
        if wait or not background.is_possible(comm, "append"):
            self._add(comm, number, time_attrs, arrays)
            return None if wait else background.finished(self._path, comm)
        arrays = collective_errors.run(comm, "append", partial(_copies, arrays))
        if comm is not None and self._private is None:
            self._private = comm.split(0, comm.rank)
        rest = partial(self._add, self._private, number, time_attrs, arrays)
        self._pending = background.Saving(self._path, comm, rest)
        return self._pending

    def truncate(self, time: Any) -> None:
        """Drops the steps that are later than ``time``, such as those after a checkpoint."""

        def check() -> tuple[Settings, object]:
            self._check_usable()
            number = clock.number(time, self._clock(time))
            return {"path": self._path, "time": number}, number

        def cut(openings: list[Opening]) -> int:
            count = bisect.bisect_right(self._times, openings[0].extra)
            if self._file and count < len(self._times):
                with _messages.naming(self._path), self._lock:
                    self._take(self._file)
                    self._file.cut(self._storage, count)
            return count

        del self._times[agree_and_decide(self._comm, "truncate", check, cut, _SAME) :]
        if self._file:
            self._file.refresh(self._storage)

    def close(self) -> None:
        """Waits for a step in the background. All others are already on the disk."""
        if self._is_closed:
            return
        try:
            if self._pending:
                collective_errors.run(self._comm, "close", self._check_usable)
        finally:
            self._is_closed = True
            if self._private:
                self._private.close()

    def _check_usable(self) -> None:
        """Raises the failure of a step in the background, unless its handle has."""
        if self._is_closed:
            raise ValueError(f"the series {self._path} is closed")
        if self._pending:
            with _messages.naming("the step before, in the background"):
                self._pending.raise_if_unseen()

    def _clock(self, time: Any) -> Mapping[str, Any]:
        if self._file:
            return self._file.variables[TIME].attrs
        return clock.attributes(self._time_attrs, time)

    def _check_step(self, time: Any, values: Any, wait: bool) -> tuple[float, dict[str, Held]]:
        """Collective. A step that is like the last on every rank takes one short reduction."""
        own: Variables
        number, form = 0.0, object()

        def check() -> tuple[Settings, object]:
            nonlocal number, own, form
            self._check_usable()
            number, given = self._next_time(time), values
            if isinstance(values, Mapping):
                given = {name: _as_array(name, value) for name, value in values.items()}
            own = Variables("append", self._form, given, None, None, self._place)
            form = own.values.parts, own.values.layouts
            settings = {"path": self._path, "time": number, "wait": wait, **own.settings}
            return settings, self._file is not None and form == self._last[0]

        def is_repeat(openings: list[Opening]) -> bool:
            return all(each.extra for each in openings)

        def join(openings: list[Opening]) -> dict[str, Joined]:
            joined = own.join(openings)
            if self._file:
                fitting.check_step(self._file.variables, joined, _FORMATS[self._form][1].describe)
            else:
                self._describe_all(self._related(joined))
            return joined

        if not agree_and_decide(self._comm, "append", check, is_repeat, REMEDY, anywhere=True):
            parts = own.values.summary()
            joined = agree_and_decide(self._comm, "append", lambda: ({}, parts), join, REMEDY)
            self._last = form, joined
        return number, own.held(self._last[1])

    def _next_time(self, time: Any) -> float:
        if math.isinf(number := clock.number(time, self._clock(time))):
            raise ValueError(f"the time is {number}, but must be finite")
        if self._times and number <= self._times[-1]:
            raise ValueError(
                f"the time {number} is not later than {self._times[-1]}, the last in {self._path}. "
                "After a restart, call truncate with the time at which the run goes on."
            )
        return number

    def _related(self, step: Mapping[str, Joined]) -> dict[str, Joined]:
        """The coordinates and the first step."""
        for name, each in [*self._joined.items(), *step.items()]:
            if name == TIME or TIME in (each.labels.dims or ()):
                raise ValueError(f"{name!r} cannot have the name or the dimension {TIME!r}")
        if both := step.keys() & self._joined.keys():
            raise ValueError(f"{min(both)!r} is both a value and a coordinate")
        return variables.related({**self._joined, **step}, self._joined)

    def _describe_all(self, arrays: Mapping[str, Joined]) -> None:
        """Raises for what the format cannot hold."""
        for name, array in arrays.items():
            _FORMATS[self._form][1].describe(name, array)

    def _exists(self) -> bool:
        """An empty folder can become a store."""
        storage, path = self._storage, self._path
        storage.refresh(posixpath.dirname(path))
        if not storage.exists(path):
            return False
        return self._form != "zarr" or not storage.is_folder(path) or bool(storage.names(path))

    def _open(self) -> File:
        return _FORMATS[self._form][0](self._storage, self._path)

    def _open_new(self) -> File:
        if (file := self._open()).read_times(self._storage):
            raise self._changed()
        return file

    def _check_coords(self, path: _fs.Path, fs: _fs.FileSystem | None) -> None:
        if not self._coords:
            return
        stored, writer = load.info(self._comm, path, fs=fs), _FORMATS[self._form][1]

        def read(name: str, index: Any) -> Any:
            return _read.read(None, path, None, name=name, index=index, decode=False, fs=fs)

        def compare() -> None:
            for name, array in self._coords.items():
                how = writer.encoding(name, array.dtype)
                shapes = array.shape, how.shape(array.shape)
                if name not in stored or stored[name].shape not in shapes:
                    raise ValueError(
                        f"{self._path} has no coordinate {name!r} of shape {array.shape}. For "
                        "another grid, start another series."
                    )
                units = {k: x for k, x in array.labels.attrs.items() if k == "units"}
                fitting.check_meaning(name, units, stored[name].attrs)
                fitting.check_coordinate(name, array, how, self._place[0], partial(read, name))

        collective_errors.run(self._comm, "Series", compare)

    def _create(
        self, comm: Communicator | None, time_attrs: Mapping[str, Any], step: Mapping[str, Joined]
    ) -> None:
        """With the coordinates, and with no step."""
        related = self._related(step)
        time = Joined((), np.dtype(float), None, labels.checked(TIME, (), time_attrs))
        # Time comes last, so that writing it gives a netCDF record its full length.
        in_time = {**{name: related[name] for name in step}, TIME: time}
        attrs = {**self._fixed.attrs, SERIES: np.array(1, np.int32)}
        place = self._storage, self._path, self._form
        _writers.store(comm, "append", *place, self._coords, {}, attrs, in_time)
        self._file, self._coords = Ranks(comm, "append", self._path).lead(self._open_new), {}

    def _add(
        self,
        comm: Communicator | None,
        time: float,
        time_attrs: Mapping[str, Any],
        arrays: Mapping[str, Held],
    ) -> None:
        """Collective on ``comm``, which in the background is the private one."""
        if not self._file:
            self._create(comm, time_attrs, {n: Joined(*each[1:]) for n, each in arrays.items()})
        file, ranks = self._file, Ranks(comm, "append", self._path)
        assert file is not None
        with self._lock:
            if file.step_bytes <= tiles.LARGE_BYTES:
                wholes = {n: x._replace(x=x.gathered(comm), boxes=None) for n, x in arrays.items()}
                alone = ranks._replace(comm=None)
                ranks.lead(partial(self._write, alone, file, time, wholes))
            else:
                self._write(ranks, file, time, arrays)
        self._times.append(time)
        file.refresh(self._storage)

    def _write(self, ranks: Ranks, file: File, time: float, arrays: Mapping[str, Held]) -> None:
        storage, count = self._storage, len(self._times)

        def begin() -> None:
            self._take(file)
            if not self._is_tidy:
                file.cut(storage, count)
            self._is_tidy = False
            if ranks.comm is not None:
                file.make_room(storage, count)

        def undo() -> None:
            with contextlib.suppress(Exception):  # The first error says more.
                file.cut(storage, count)

        ranks.lead(begin)
        try:
            file.put(ranks, storage, count, time, arrays)
            ranks.lead(partial(self._commit, file, time))
        except Exception as error:
            if collective_errors.is_on_all(error):  # Before any rank raises and so ends the job.
                ranks.lead(undo)
            raise

    def _commit(self, file: File, time: float) -> None:
        file.commit(self._storage, self._times, time)
        self._is_tidy = True
        self._lock.close()  # Before any rank returns.

    def _take(self, file: File) -> None:
        """Locks the file, and raises unless it is as this job found it or left it."""
        storage, last = self._storage, max(len(self._times) - 1, 0)
        try:
            if isinstance(storage, _storage.Local):
                self._lock.enter_context(file.lock(storage))
        except BlockingIOError:
            raise self._changed("is being written by another job") from None
        # Another job may have cut it, and then added as many steps again.
        if not file.is_unchanged(storage) or file.read_times(storage, last) != self._times[last:]:
            raise self._changed()

    def _changed(self, how: str = "has been changed since this job opened it") -> OSError:
        return OSError(f"{self._path} {how}. Only one job at a time may write to a series.")


def _form(storage: _storage.Storage, path: str) -> str:
    form = _writers.BY_SUFFIX.get(posixpath.splitext(path)[1].lower())
    if form not in _FORMATS:
        raise ValueError(f"{path} must end in .nc or .zarr, which tells the format")
    if form == "netcdf" and not isinstance(storage, _storage.Local):
        raise ValueError(f"{path} cannot grow, since fsspec writes files whole. Write a .zarr.")
    return form


def _as_array(name: Any, value: Any) -> Any:
    if isinstance(value, int | float | complex | str | bytes | list | tuple):
        return np.asarray(value)
    if value is None or isinstance(value, Mapping):
        raise TypeError(
            f"{name!r} is a {type(value).__name__}, but a step holds arrays, Blocks and numbers"
        )
    return value


def _copies(arrays: Mapping[str, Held]) -> dict[str, Held]:
    return {
        name: each._replace(x=memory.snapshot(each.x, each.dtype if each.x.size else each.x.dtype))
        for name, each in arrays.items()
    }
