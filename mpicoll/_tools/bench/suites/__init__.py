"""The benchmark suites.

Each module here whose name has no leading underscore is one suite. Its ``cases(bench)`` yields
``Case`` objects without allocating anything large. It sets ``DEVICE = "gpu"`` if it is for
``--device gpu``, and imports optional packages only inside its functions.
"""

import importlib
import importlib.util
import pkgutil
import sys
from pathlib import Path
from types import ModuleType


def names() -> list[str]:
    return [found.name for found in pkgutil.iter_modules(__path__) if found.name[0] != "_"]


def load(name: str) -> ModuleType:
    """A suite of this package, or the one in a Python file."""
    if name in names():
        return importlib.import_module(f"{__name__}.{name}")
    path = Path(name)
    spec = importlib.util.spec_from_file_location(f"{__name__}._from_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ValueError(f"no suite {name!r}: choose from {', '.join(names())}, or name a .py file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, "cases"):
        raise ValueError(f"{name} is not a suite: it has no function cases(bench)")
    return module


def device(suite: ModuleType) -> str:
    return getattr(suite, "DEVICE", "cpu")
