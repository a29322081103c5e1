"""Turns the declaration of a method into the native entry that all calls share."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from mpicoll._core import engine

_Declared = TypeVar("_Declared", bound=Callable[..., Any])

# How an argument enters the key. An option does so whole, and an opaque one not at all.
_ARRAY, _OPTION, _SIZES, _DEST, _SOURCE, _TAG, _TIMEOUT, _OPAQUE = range(8)
_ROLES = {
    **dict.fromkeys(("x", "y", "out"), _ARRAY),
    "sizes": _SIZES,
    "dest": _DEST,
    "source": _SOURCE,
    "tag": _TAG,
    "timeout": _TIMEOUT,
    **dict.fromkeys(
        ("obj", "objs", "values", "sep", "end", "color", "key", "board", "error"), _OPAQUE
    ),
    **dict.fromkeys(("owned", "wanted"), _OPAQUE),
}


def planned(
    planner: Callable[..., None], arrays: Iterable[str] = (), exact_shapes: bool = False
) -> Callable[[_Declared], _Declared]:
    """The method runs what ``planner`` makes of its arguments, and so needs no body.

    Its parameters' names say the rest: one with a peer is no collective, and one with a layout has
    a plan for each shape, as with ``exact_shapes``. ``arrays`` names more parameters that are such.
    """

    def decorate(declared: _Declared) -> _Declared:
        _, *parameters = inspect.signature(declared).parameters.values()
        names = [each.name for each in parameters]
        roles = [_ARRAY if name in arrays else _ROLES.get(name, _OPTION) for name in names]
        method = engine.method(
            declared,
            planner.__name__,
            sum(each.kind != each.KEYWORD_ONLY for each in parameters),
            names,
            {each.name: each.default for each in parameters if each.default is not each.empty},
            roles,
            {_DEST, _SOURCE}.isdisjoint(roles),
            exact_shapes or not {"layout", "src"}.isdisjoint(names),
        )
        method.planner = planner
        return cast(_Declared, functools.update_wrapper(method, declared))

    return decorate
