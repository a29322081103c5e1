"""A time limit for calls that can be neither cancelled nor interrupted."""

import contextlib
import socket
import sys
from collections.abc import Iterator

from mpicoll._core import _process


@contextlib.contextmanager
def bounded(seconds: float | None, what: str) -> Iterator[None]:
    """Ends the process if the block, which ``what`` names for the message, overruns."""
    if seconds is None:
        yield
        return
    flush_streams()
    message = (
        f"mpicoll.LaunchError: {what} did not finish within {seconds:g} s on "
        f"{socket.gethostname()}, so this process ends.\n"
        "Another rank has not got this far, or cannot be reached. Check that every rank calls "
        "mpicoll.init(), choose the network with iface, or raise init_timeout "
        "(MPICOLL_INIT_TIMEOUT).\n"
    )
    watchdog = _process.arm(seconds, message.encode(errors="replace"), 1)
    try:
        yield
    finally:
        _process.disarm(watchdog)


def flush_streams() -> None:
    """Flushes stdout and stderr, whatever state they are in."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None:
            with contextlib.suppress(Exception):
                stream.flush()
