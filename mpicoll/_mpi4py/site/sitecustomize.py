"""What ``mpicoll run`` adds to the interpreter that runs the program.

It waits for the program to import ``mpi4py.MPI`` and for MPI to start, and imports nothing else
until then, so that the program's own settings for mpi4py and NumPy come first.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "mpi4py.MPI":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is not None:
            spec.loader.exec_module = _followed_by(spec.loader.exec_module, _on_import)
        return spec  # type: ignore[no-any-return]


def _followed_by(function: Callable[..., Any], then: Callable[[], None]) -> Callable[..., Any]:
    import functools

    @functools.wraps(function)
    def both(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        then()
        return result

    return both


def _on_import() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]
    mpi = sys.modules["mpi4py.MPI"]
    if mpi.Is_initialized():
        return _on_start()
    for name in ("Init", "Init_thread"):
        setattr(mpi, name, _followed_by(getattr(mpi, name), _on_start))


def _on_start() -> None:
    from mpicoll._mpi4py import start

    start.wrap_world()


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
    sys.meta_path.insert(0, _Finder())
    _step_aside()
