"""What takes the place of mpi4py's methods. The sources in ``csrc/mpi4py`` describe each part."""

from collections.abc import Callable, Sequence
from typing import Any

class Entry:
    original: Callable[..., Any]
    name: str
    names: tuple[str, ...]
    def __call__(self, *arguments: Any, **options: Any) -> Any: ...
    def checked(self, *arguments: Any, **options: Any) -> Any:
        """The same call, but checked even though one of mpicoll's own modules makes it."""

def configure(*fields_of_library: Any) -> None: ...
def entry(
    original: Callable[..., Any],
    name: str,
    names: tuple[str, ...],
    defaults: tuple[Any, ...],
    helpers: tuple[Any, Any, Any],
    kind: int,
    pattern: int,
    form: int,
    pickles: bool,
    places: Sequence[int],
    function: int,
    /,
) -> Entry: ...
def install(kind: type, name: str, method: object, /) -> None:
    """Sets an attribute of an extension's class."""

def link(comm: object, owner: object, only_this: bool, /) -> object:
    """Wraps a handle, or only this one object. Its first collective calls ``owner.open()``.

    Without an owner, the handle passes through. The result stands for the link.
    """

def open(
    link: object,
    name: int,
    agreements_so_far: int,
    sources: list[int],
    destinations: list[int],
    state: tuple[Any, ...],
    /,
) -> None: ...
def meet(link: object, entry: Entry, digest: int, call: object, request: object, /) -> int:
    """Agrees on a collective that the caller leaves to MPI, and gives its number.

    With a ``request`` it does not block, and a wait for that sees the outcome.
    """

def is_ahead(link: object, /) -> bool:
    """Whether its latest collective has had no agreement."""

def log(name: int, most: int, /) -> list[tuple[Any, ...]]: ...
def latest_used() -> list[int]: ...
def owner(comm: object, /) -> Any: ...
def adopt_by(function: Callable[[Any], None], /) -> None:
    """From now on it is called with each communicator whose handle has not been linked."""

def unlink(handle_or_id: int, only_this: bool, /) -> None: ...
def unlink_all() -> None: ...
def describe(
    entry: Entry, comm: object, /, *arguments: Any
) -> tuple[int, int, list[int], list[tuple[int, int, int, int]]] | None:
    """The root, the op, the shares, and blocks as (outgoing, peer, bytes, element)."""

def read_buffer(specification: object, /) -> tuple[Any, int, int, Any, int] | None:
    """Its memory, bytes and element, a view if they are plain, and the bytes past its end."""

def unfinished_sends() -> list[tuple[Any, ...]]: ...
