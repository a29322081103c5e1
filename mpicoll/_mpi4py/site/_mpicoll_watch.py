"""Gives the preloaded library, ``csrc/watch``, what it needs of Python before MPI starts.

The program has yet to run, so this imports nothing of mpicoll, NumPy or mpi4py.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import a dozen modules.
import ctypes
import faulthandler
import fcntl
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

_STACK_SIGNAL = _signal.SIGRTMAX - 9
_FIRST_FD = 100  # The program's own files keep their numbers.


def attach(on_start: Callable[[], None] | None = None) -> bool:
    """``on_start`` is called once anyone has started MPI. False if the library is not there."""
    library = ctypes.CDLL(None)
    try:
        configure = library.mpicoll_watch_attach
        stacks = _moved(fd := _memory_file(library))
        os.close(fd)
        faulthandler.register(_STACK_SIGNAL, stacks, all_threads=False)
        stderr = _moved(2)
    except (AttributeError, OSError) as error:
        reason = "its library was not preloaded" if isinstance(error, AttributeError) else error
        os.write(2, f"mpicoll: waits in compiled code are not watched: {reason}\n".encode())
        return False

    judge = sys.executable, "-P", "-m", "mpicoll._diagnosis.judge"
    quiet = {**os.environ, "LD_PRELOAD": "", "OMP_NUM_THREADS": "1"}
    lists = _strings(judge), _strings(map("=".join, quiet.items()))
    configure(*lists, stderr, _STACK_SIGNAL, stacks, ctypes.c_double(_timeout()))
    if on_start:
        library.mpicoll_watch_on_start(_for_ever(ctypes.CFUNCTYPE(None)(on_start)))
    _redirect_ctypes(library)
    return True


def _redirect_ctypes(library: ctypes.CDLL) -> None:
    """Packages such as numba-mpi look functions up in MPI's own file, past any preloaded one."""
    look_up = ctypes.CDLL.__getitem__

    def __getitem__(self: ctypes.CDLL, name: str) -> Any:
        has_prefix = isinstance(name, str) and name.startswith("MPI_")
        is_mpis = has_prefix and hasattr(self, f"P{name}")
        if has_prefix and name.endswith("_c") and not is_mpis:
            # The library's address for it may be null, at which older versions of ctypes crash.
            raise AttributeError(f"{self._name}: undefined symbol: {name}")
        found: Any = look_up(self, name)
        if is_mpis and (ours := library.mpicoll_watch_own(name.encode())):
            found = self._FuncPtr(ours)
            found.__name__ = name
        return found

    library.mpicoll_watch_own.restype = ctypes.c_void_p
    ctypes.CDLL.__getitem__ = __getitem__  # type: ignore[method-assign]


def _timeout() -> float:
    """A value that is wrong is refused later, on all ranks."""
    try:
        seconds = float(os.environ.get("MPICOLL_TIMEOUT", ""))
    except ValueError:
        seconds = 0
    return seconds if seconds > 0 else float("inf")


def _memory_file(libc: ctypes.CDLL) -> int:
    """``os.memfd_create`` is missing from a Python that was built on an old system."""
    fd: int = libc.memfd_create(b"mpicoll-stacks", 0)
    return fd


def _moved(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _FIRST_FD)


def _strings(texts: Iterable[str]) -> Any:
    items = [*map(os.fsencode, texts), None]
    return _for_ever((ctypes.c_char_p * len(items))(*items))


def _for_ever(thing: Any) -> Any:
    """The library uses it after Python has freed its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing
