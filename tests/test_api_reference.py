"""docs/api.md names every public name, with its true signature, and nothing else.

An entry is code in the first column of a table, with its module's or its object's name before it.
"""

import importlib
import inspect
import pkgutil
import re

import jobs

import mpicoll

#: Users get these classes' objects from calls, and the reference calls them by these names.
OBJECTS = {
    "Communicator": "comm",
    "Handle": "handle",
    "Store": "store",
    "Ghosts": "ghosts",
    "Halo": "halo",
}


def public(names):
    return [name for name in names if not name.startswith("_")]


def modules():
    yield mpicoll
    for name in public(found.name for found in pkgutil.iter_modules(mpicoll.__path__)):
        yield importlib.import_module(f"mpicoll.{name}")


def signature(function, method=False):
    """Without annotations, and with ``...`` for a default that only marks its absence."""
    parameters = []
    for each in list(inspect.signature(function).parameters.values())[method:]:
        default = each.default
        if default is mpicoll.ANY:
            default = Spelled("ANY")
        elif default is ... or (default is not each.empty and repr(default).startswith("<")):
            default = Spelled("...")
        parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters)).replace("'", '"')


class Spelled(str):
    __repr__ = str.__str__


def members(prefix, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("mpicoll")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    if kind.__name__ not in OBJECTS:  # attributes that only keep an argument need no entry
        names -= set(inspect.signature(kind).parameters)
    for name in public(names):
        member = inspect.getattr_static(kind, name, None)
        if isinstance(member, classmethod | staticmethod):
            yield f"{kind.__name__}.{name}{signature(getattr(kind, name))}"
        elif callable(member):
            yield f"{prefix}.{name}{signature(member, method=True)}"
        else:
            yield f"{prefix}.{name}"


def entries():
    seen = set()
    for module in modules():
        for name in module.__all__:
            value = getattr(module, name)
            if id(value) in seen or inspect.ismodule(value):
                continue
            seen.add(id(value))
            entry = f"{module.__name__.removeprefix('mpicoll.')}.{name}"
            is_class = inspect.isclass(value)
            if not callable(value) or (is_class and issubclass(value, Exception)):
                yield entry
                continue
            yield entry if name in OBJECTS else entry + signature(value)
            if is_class:
                yield from members(OBJECTS.get(name, name.lower()), value)


def test_the_reference_is_the_api():
    page = (jobs.ROOT / "docs/api.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (`[a-zA-Z]+\..*?) \|", page, re.MULTILINE)
    documented = {entry for cell in cells for entry in re.findall("`(.+?)`", cell)}
    assert documented == set(entries())
