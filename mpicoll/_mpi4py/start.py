"""Wraps a first communicator, for ``mpicoll.wrap`` and ``mpicoll run``."""

import functools
import itertools
import threading

from mpi4py import MPI

from mpicoll._core import entries
from mpicoll._diagnosis import deadlocks, preloaded, reports
from mpicoll._launch import hooks
from mpicoll._mpi4py import methods, waits, wrapped
from mpicoll._mpi4py.family import Family, note_on_failure
from mpicoll._mpi4py.wrapped import Wrapped
from mpicoll._runtime import leaving

_foreign = itertools.count(1)
_adopting = threading.RLock()


def wrap_copy(comm: MPI.Intracomm) -> MPI.Intracomm:
    if not _prepare():
        return comm
    if known := entries.owner(comm):
        if not known.state:
            known.open()
        return comm
    own_class = next(kind for kind in type(comm).__mro__ if kind.__module__ == MPI.__name__)
    copy: MPI.Intracomm = own_class(comm)
    made = Wrapped(copy, _family(copy, is_everything=False), None, only_this=True)
    try:
        made.open()
    except BaseException:
        made.unlink()
        raise
    return copy


def wrap_everything(together: bool) -> None:
    """Unless all ranks are here ``together``, set-up waits for a collective of them all."""
    if not _prepare():
        return
    family = _family(MPI.COMM_WORLD, is_everything=True)
    world = Wrapped(MPI.COMM_WORLD, family, None)
    entries.adopt_by(functools.partial(_adopt, family))
    if together:
        world.open()
        preloaded.end_set_up(MPI.COMM_WORLD)


def _family(comm: MPI.Intracomm, is_everything: bool) -> Family:
    family = Family(comm, is_everything)
    if family.settings.strict:
        methods.install_strict()
    return family


def _adopt(family: Family, comm: MPI.Comm) -> None:
    """The program has used a handle that no wrapped call has made."""
    try:
        with _adopting:
            if comm and wrapped.is_known(comm):  # Another thread has just adopted it.
                return
            is_intra = bool(comm) and not comm.Is_inter() and comm.Get_size() > 1
            if is_intra and MPI.UNDEFINED not in family.members(intra := MPI.Intracomm(comm)):
                Wrapped(intra, family, (None, "Comm", "", next(_foreign))).follow()
            else:
                wrapped.pass_through(comm)
    except MPI.Exception:  # It is not valid, as the call itself will find.
        entries.unlink(comm.handle, False)


@functools.cache
def _prepare() -> bool:
    try:
        methods.install()
    except methods.UnknownVersion as error:
        if not MPI.COMM_WORLD.Get_rank():
            reports.say(f"mpicoll: mpi4py's calls are not checked, because {error}")
        return False
    deadlocks.list_sends = waits.list_sends
    hooks.notes.append(note_on_failure)
    leaving.exit_callbacks.append(entries.unlink_all)  # Whatever comes later is mpi4py's alone.
    return True
