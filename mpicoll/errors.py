"""The errors that mpicoll raises."""

from collections.abc import Iterable

__all__ = [
    "CheckpointError",
    "CommTimeout",
    "DeadlockError",
    "Error",
    "LaunchError",
    "MismatchError",
    "NcclError",
    "PeerError",
]


class Error(Exception):
    """The base of mpicoll's errors, raised itself for misuse such as a closed communicator."""

    __module__ = "mpicoll"


class MismatchError(Error):
    """Ranks disagree about a collective. Outputs are untouched and the communicator is usable."""

    __module__ = "mpicoll"


class PeerError(Error):
    """Another rank failed: it passed a bad argument, raised inside ``guard()``, or has left."""

    __module__ = "mpicoll"


class CommTimeout(Error):
    """A deadline passed. ``missing`` lists the ranks that had not arrived."""

    __module__ = "mpicoll"

    def __init__(self, message: str, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = sorted(missing)


class DeadlockError(CommTimeout):
    """It is proved that the call could never finish, so it has not waited for its deadline."""

    __module__ = "mpicoll"


class LaunchError(Error):
    """The job could not be started as asked."""

    __module__ = "mpicoll"


class CheckpointError(Error):
    """A checkpoint could not be written, or is missing or damaged."""

    __module__ = "mpicoll"


class NcclError(Error):
    """NCCL reported a failure."""

    __module__ = "mpicoll"


def _summary(error: BaseException) -> str:
    """An error's type and message, to tell other ranks of it."""
    try:
        text = str(error)
    except Exception:
        text = "(its message cannot be shown)"
    return f"{type(error).__name__}: {text:.2000}".removesuffix(": ")
