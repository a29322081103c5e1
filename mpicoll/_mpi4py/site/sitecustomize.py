"""What ``mpicoll run`` adds to the interpreter that runs the program.

It imports nothing of mpicoll until MPI has started, so that the program's settings for mpi4py come
first. Even then, the program's own imports go on to work as they would have.
"""

from __future__ import annotations

import ctypes
import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_MPI = "mpi4py.MPI"
_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "OMP_NUM_THREADS")  # By priority.

_mpi4py_is_starting = _has_started = False


class _Finder:
    """Stands first on ``sys.meta_path``."""

    def __init__(self) -> None:
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        raise NotImplementedError

    def ask_the_others(self, name: str, path: Any) -> Any:
        others = (finder for finder in list(sys.meta_path) if not isinstance(finder, _Finder))
        return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)

    def leave(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]


class _AwaitMpi4py(_Finder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: ModuleSpec | None = self.ask_the_others(name, path) if name == _MPI else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module
            loader.exec_module = lambda module: self._execute(execute, module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], mpi: Any) -> None:
        self.leave()
        # If other code has started MPI unseen, the other ranks may never import mpi4py.
        together = not _is_running(mpi.__file__)
        _followed_by(execute, lambda: None)(mpi)
        if not mpi.Is_initialized():
            for name in ("Init", "Init_thread"):
                setattr(mpi, name, _followed_by(getattr(mpi, name), _start))
        elif not mpi.Is_finalized():
            _start(together)


class _StandardOnly(_Finder):
    """While it lasts, a file of the program's does not hide a module of the standard library.

    Afterwards the module does not hide the file either.
    """

    def __init__(self) -> None:
        super().__init__()
        self._hidden = {name: sys.modules.pop(name) for name in _shadowed(list(sys.modules))}
        self._before = set(sys.modules)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_standard = path is None and name in sys.stdlib_module_names
        return _on_path(name, _standard_path) if is_standard and _shadowed([name]) else None

    def leave(self) -> None:
        super().leave()
        for name in _shadowed([name for name in sys.modules if name not in self._before]):
            del sys.modules[name]
        sys.modules.update(self._hidden)


class _Withheld(_Finder):
    """A module that only mpicoll has imported. The program's first import of it calls ``then``."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        super().__init__()
        self._name, self._then, self._module = name, then, sys.modules.pop(name)
        self._spec = self._module.__spec__
        self._parts = {n: sys.modules.pop(n) for n in list(sys.modules) if n.startswith(f"{name}.")}
        if (package := name.rpartition("."))[0]:
            vars(sys.modules[package[0]]).pop(package[2], None)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = self.ask_the_others(name, path) if name == self._name else None
        if spec is not None:
            spec.loader = self
        return spec  # type: ignore[no-any-return]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec
        sys.modules.update(self._parts)
        self.leave()
        self._then()


def _on_path(name: str, path: list[str]) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, path)
    return spec if spec and spec.origin else None


def _shadowed(names: list[str]) -> list[str]:
    """Those of these modules that have a standard name, and are found outside the library."""
    own = [folder for folder in sys.path if folder not in _standard_path]
    standard = {name.partition(".")[0] for name in names} & sys.stdlib_module_names
    found = {name for name in standard - _at_start_up if _on_path(name, own)}
    return [name for name in names if name.partition(".")[0] in found]


def _followed_by(function: Callable[..., Any], then: Callable[[], None]) -> Callable[..., Any]:
    """For a function of mpi4py's that may start MPI."""

    def both(*arguments: Any, **options: Any) -> Any:
        global _mpi4py_is_starting
        _mpi4py_is_starting = True
        try:
            result = function(*arguments, **options)
        finally:
            _mpi4py_is_starting = False
        then()
        return result

    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(both, name, getattr(function, name))
    vars(both)["__wrapped__"] = function
    return both


def _is_running(extension: str) -> bool:
    """Whether the MPI that this file links to has been started."""
    ctypes.CDLL(extension).MPI_Initialized(ctypes.byref(answer := ctypes.c_int()))
    return bool(answer.value)


def _on_start_in_compiled_code() -> None:
    if not _mpi4py_is_starting:
        _start()


def _start(together: bool = True) -> None:
    global _has_started
    if _has_started:
        return
    _has_started, has_numpy, threads = True, "numpy" in sys.modules, _thread_count()
    has_mpi4py, standard_only = _MPI in sys.modules, _StandardOnly()
    try:
        from mpicoll._mpi4py import start

        start.wrap_everything(together)
    finally:
        standard_only.leave()
    if not has_numpy:
        _Withheld("numpy", lambda: _set_thread_count(threads))
    if not has_mpi4py:
        mpi = sys.modules[_MPI]
        _set_error_handler(mpi, mpi.ERRORS_ARE_FATAL)  # As compiled code expects.
        _Withheld(_MPI, lambda: _set_error_handler(mpi, None))


def _set_error_handler(mpi: Any, handler: Any) -> None:
    """Without one, that which mpi4py sets when it is imported."""
    names = {"exception": "ERRORS_RETURN", "abort": "ERRORS_ABORT", "fatal": "ERRORS_ARE_FATAL"}
    chosen = os.environ.get("MPI4PY_RC_ERRORS") or sys.modules["mpi4py"].rc.errors
    if (handler := handler or getattr(mpi, names.get(chosen, ""), None)) and not mpi.Is_finalized():
        for comm in mpi.COMM_SELF, mpi.COMM_WORLD:
            comm.Set_errhandler(handler)


def _thread_count() -> int | None:
    """What the variables ask of NumPy's BLAS, which reads them only when it is loaded."""
    counts = (os.environ.get(name, "").partition(",")[0].strip() for name in _THREAD_VARIABLES)
    return next((int(count) for count in counts if count.isdecimal() and int(count)), None)


def _set_thread_count(before: int | None) -> None:
    if (count := _thread_count()) != before:
        import threadpoolctl

        cores = len(os.sched_getaffinity(0))  # OpenBLAS takes no more.
        threadpoolctl.threadpool_limits(min(count or cores, cores), "blas")


def _step_aside() -> None:
    """Leaves the search path as it was, and runs the ``sitecustomize`` that this one has hidden."""
    folder, separator, rest = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    if separator:
        os.environ["PYTHONPATH"] = rest
    sys.path.remove(folder)
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    _library = os.path.dirname(os.__file__)
    _standard_path = [_library, *(f for f in sys.path if f.endswith(("lib-dynload", ".zip")))]
    _at_start_up = {*sys.modules, *sys.builtin_module_names}
    import _mpicoll_watch  # type: ignore[import-not-found]  # It lies beside this file.

    _AwaitMpi4py()
    _step_aside()
    _mpicoll_watch.attach(_on_start_in_compiled_code)
