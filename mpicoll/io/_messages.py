"""Parts of the messages on files."""

import contextlib
from collections.abc import Iterable, Iterator

from mpicoll._base import collective_errors

_NAMES_SHOWN = 20


def listing(names: Iterable[str]) -> str:
    """The names that a file holds, for the message on one that it does not."""
    held = [repr(name) for name in names]
    more = f" and {len(held) - _NAMES_SHOWN} more" if len(held) > _NAMES_SHOWN else ""
    return (", ".join(held[:_NAMES_SHOWN]) or "nothing") + more


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Puts the path into errors that lack it, such as that of a write to a full disk."""
    try:
        yield
    except Exception as caught:
        if path in str(caught) and str(caught) != path:
            raise
        kind, text, errno, _ = collective_errors.describe(caught)
        # Several fsspec file systems give the bare path as the whole message.
        bare = not text or path.endswith(text)
        named = kind(f"{path}: {type(caught).__name__ if bare else text}")
        if isinstance(named, OSError):
            named.errno = errno
        raise named from caught
