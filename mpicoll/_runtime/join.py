"""Makes a communicator once MPI is running, and takes leave of the other ranks at the end."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from mpicoll._base import clock, collective_errors, shutdown
from mpicoll._base.pacing import pause
from mpicoll._diagnosis import deadlocks, notebooks, preloaded
from mpicoll._diagnosis.channel import channel_for
from mpicoll._launch import hooks
from mpicoll._launch.mpi import MPI
from mpicoll._launch.settings import Settings
from mpicoll._launch.watchdog import bounded
from mpicoll._runtime import placement, setup_calls
from mpicoll._runtime.endpoint import endpoint_for, enter_cell
from mpicoll._runtime.leaving import linger
from mpicoll._runtime.state import CommState, after_failed_cell, open_states
from mpicoll.errors import Error, LaunchError, _summary

_SHARED_SETTINGS = (
    "check",
    "same_line",
    "transport",
    "gpu_transport",
    "gpu_sync",
    "gpu_half",
    "algorithm",
)
_LINGER_IF_FAILING = 2.0  # Seconds.

_abandoned: list[MPI.Request] = []  # MPI may still complete them.


def join(
    parent: Any, settings: Settings, refusal: Exception | None, calls: Callable[..., Any]
) -> CommState:
    """``refusal`` is what was wrong with this rank's settings, which all ranks then hear of."""
    parent = MPI.COMM_WORLD if parent is None else parent
    if not isinstance(parent, MPI.Intracomm) or not parent:
        raise TypeError(f"init: mpi_comm must be an mpi4py intracommunicator, not {parent!r:.80}")
    preloaded.connect(MPI)
    private = _duplicate(parent, settings.init_timeout)
    with bounded(settings.init_timeout, "mpicoll's set-up"):
        _agree(private, settings, refusal)
        places = placement.find(private)
        endpoint = endpoint_for(channel_for(private), private, places, settings.transport)
        members = tuple(range(private.Get_size()))
        topology = endpoint.site(members, settings.check, settings.algorithm).topology
        deadlocks.nodes[endpoint.channel] = topology.node_of
        with endpoint.expecting() as offer:
            setup = setup_calls.agree_on_setup(private, topology, offer.terms)
            state = CommState(endpoint, members, setup.id, settings, calls)
            state.open(offer, setup.board, setup.same_spare)
        private.Free()
    _prepare_to_leave()
    notebooks.follow(enter_cell, after_failed_cell)
    site = state.site
    if settings.transport == "shm" and len(site.nodes.nodes) < len(site.topology.nodes):
        state.close("found no shared memory", reported=True)
        error = LaunchError(f'init: transport is "shm", but the ranks would use {site.transport}')
        raise collective_errors.on_all(error, state.rank)
    return state


def _duplicate(parent: MPI.Intracomm, timeout: float | None) -> MPI.Intracomm:
    """The first step, in which ranks wait for each other, can be given up."""
    private, request = parent.Idup()
    began = clock.now()
    while not request.Test():
        waited = clock.now() - began
        if timeout is not None and waited > timeout:
            _abandoned.append(request)
            raise LaunchError(
                f"init: after {timeout:g} s, not all {parent.Get_size()} ranks have called init. "
                "It is collective; if some ranks are only slow, raise init_timeout."
            )
        pause(waited / 16)  # This takes many rounds, each of which a nap would delay.
    private.Set_errhandler(MPI.ERRORS_RETURN)
    return private


def _agree(comm: MPI.Intracomm, settings: Settings, refusal: Exception | None) -> None:
    def chosen() -> dict[str, str]:
        if refusal:
            raise refusal
        return {name: repr(getattr(settings, name)) for name in _SHARED_SETTINGS}

    remedy = "Give this setting, or its MPICOLL_ variable, the same value on all ranks."
    try:
        collective_errors.agree(setup_calls.SetupCalls(comm), "init", chosen, remedy)
    except Exception as error:
        if collective_errors.is_on_all(error):
            comm.Free()
        raise


@functools.cache
def _prepare_to_leave() -> None:
    shutdown.add(shutdown.Stage.COMMUNICATORS, _leave)
    # MPI_Finalize first deletes the attributes of COMM_SELF, if the program calls it itself.
    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: shutdown.before_finalize())
    MPI.COMM_SELF.Set_attr(key, True)


def _leave() -> None:
    if hooks.failing():
        return
    error = getattr(sys, "last_value", None)
    how = "has exited" + f" with status {hooks.exit_status}" * bool(hooks.exit_status)
    for state in reversed(list(open_states)):
        try:
            state.exit(how + (f" after {_summary(error)}" if error else ""), bool(error))
        except Error:  # A call that had returned has failed on the GPU, and nobody has heard.
            hooks.abort(1)
    # `python -m mpi4py` ends a failed job only after this, and does not tell whether it will.
    failing = error is not None or "mpi4py.run" in sys.modules
    if not linger(_LINGER_IF_FAILING if failing else math.inf):
        sys.stderr.write(
            "mpicoll: some ranks still give no answer, so the job cannot end cleanly\n"
        )
        hooks.abort(1)
