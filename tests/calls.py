"""Makes one collective call and holds everything about it to the contract."""

import contextlib
from typing import NamedTuple

import numpy as np
import pytest
import serial
from samples import Placed, assert_same

import mpicoll


class Style(NamedTuple):
    """How one rank makes a call. The others need not make it the same way."""

    x: str = "plain"  # a name in samples.LAYOUTS
    out: str | None = None  # the same, or "x" for the input itself where the result fits it
    started: bool = False


PLAIN = Style()
INTO = Style(out="plain")


@contextlib.contextmanager
def noted(*details):
    """Says which round of a loop failed."""
    try:
        yield
    except BaseException as error:
        error.add_note(" ".join(map(str, details)))
        raise


def check(comm, device, name, xs, style=PLAIN, **options):
    """Calls `name` with this rank's entry of `xs`, and compares with serial NumPy."""
    with noted(name, xs[comm.rank].dtype, [x.shape for x in xs], style, options):
        expected = getattr(serial, name)(xs, comm.rank, **options)
        if name == "alltoall" and options.get("sizes"):
            options["sizes"] = options["sizes"][comm.rank]
        mine = xs[comm.rank]
        x = Placed(mine, style.x, device)
        out = _out_for(expected, mine, x, style, device)
        if out:
            options["out"] = out.array
        listens = name in ("broadcast", "scatter") and comm.rank != options.get("root", 0)
        inputs = () if listens else (x.array,)

        if style.started:
            result = getattr(comm.start, name)(*inputs, **options).wait()
        else:
            result = getattr(comm, name)(*inputs, **options)

        if expected is None:
            assert result is None
        else:
            roundings = 4 * comm.size if options.get("op") in ("prod", "mean") else 0
            scale = 2**63 if mine.dtype in ("int64", "uint64") else 0
            assert_same(device.get(result), expected, roundings=roundings, scale=scale)
        if out:
            assert result is out.array
            out.assert_surroundings_untouched()
        elif isinstance(result, np.ndarray):
            assert result.flags.writeable and not np.may_share_memory(result, x.array)
        if out is not x:
            x.assert_untouched()


def _out_for(expected, mine, x, style, device):
    if expected is None or style.out is None:
        return None
    if style.out == "x" and (expected.shape, expected.dtype) == (mine.shape, mine.dtype):
        return x
    layout = "plain" if style.out == "x" else style.out
    return Placed(np.zeros(expected.shape, expected.dtype), layout, device)


@contextlib.contextmanager
def planned_before(comm):
    """The calls in the block find their plans in the cache."""
    plans = comm._state.plans
    before = plans.misses
    yield
    assert plans.misses == before


def twice(comm, name, *arguments, **options):
    """Makes a call and then again, when it must need no planning, and gives the second result."""
    with noted(f"{name} {options.keys()}"):
        getattr(comm, name)(*arguments, **options)
        with planned_before(comm):
            return getattr(comm, name)(*arguments, **options)


def assert_in_step(comm):
    """The communicator still works, and no earlier call has left anything behind."""
    assert comm.allgather(np.array([comm.rank])).tolist() == list(range(comm.size))


@contextlib.contextmanager
def blamed(comm, culprit, kind=(TypeError, ValueError), match=None):
    """The block raises `kind` on the culprit, and on the others a PeerError that names it."""
    with pytest.raises(kind if comm.rank == culprit else mpicoll.PeerError, match=match) as caught:
        yield
    if comm.rank != culprit:
        caught.match(rf"rank +{culprit}\b")
    assert_in_step(comm)


@contextlib.contextmanager
def refused(comm, kind=(TypeError, ValueError), match=None):
    """The block raises `kind` on every rank."""
    with pytest.raises(kind, match=match) as caught:
        yield caught
    assert_in_step(comm)
