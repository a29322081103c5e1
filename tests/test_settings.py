import dataclasses
import math
import os

import numpy as np
import pytest

from mpicoll._launch.settings import UNSET, checked_timeout, resolve, split_address


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("MPICOLL_")]:
        monkeypatch.delenv(name)


def test_defaults():
    given = 1800.0, 300.0, True, False, False, None, "auto", "auto", True, "float32", ""
    assert dataclasses.astuple(resolve(timeout=UNSET)) == (*given, None, None, None, None)


@pytest.mark.parametrize(
    ("name", "text", "value", "argument"),
    [
        ("timeout", "2.5", 2.5, None),
        ("timeout", "None", None, 7),
        ("timeout", "inf", None, 1800),
        ("init_timeout", " 1e2 ", 100, 300),
        ("check", "0", False, True),
        ("check", "Yes", True, False),
        ("abort_on_error", "false", False, True),
        ("transport", "MPI", "mpi", "auto"),
        ("gpu_transport", "host", "host", "nccl"),
        ("gpu_sync", "0", False, True),
        ("gpu_half", "Native", "native", "float32"),
        ("iface", "ib0", "ib0", "lo"),
    ],
)
def test_the_argument_wins_over_the_variable(monkeypatch, name, text, value, argument):
    monkeypatch.setenv(f"MPICOLL_{name.upper()}", text)
    assert getattr(resolve(), name) == value
    assert getattr(resolve(**{name: argument}), name) == argument


def test_a_place_may_mix_arguments_and_variables(monkeypatch):
    monkeypatch.setenv("MPICOLL_ADDRESS", "[::1]:5000")
    monkeypatch.setenv("MPICOLL_SIZE", "4")
    settings = resolve(address=None, rank=np.int64(3), size=None)
    assert (split_address(settings.address), settings.rank, settings.size) == (("::1", 5000), 3, 4)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"timeout": -1}, ValueError, "timeout cannot be -1"),
        ({"timeout": math.nan}, ValueError, "timeout cannot be nan"),
        ({"timeout": 0}, ValueError, "more than 0"),
        ({"init_timeout": "5"}, TypeError, "init_timeout must be a number"),
        ({"timeout": True}, TypeError, "must be a number"),
        ({"check": "no"}, TypeError, "True or False"),
        ({"transport": "tcp"}, ValueError, "one of auto, shm, mpi, not 'tcp'"),
        ({"iface": 0}, TypeError, "iface must be a string"),
        ({"rank": 0}, ValueError, "address and size are not set"),
        ({"address": "a:1", "rank": 2, "size": 2}, ValueError, "from 0 to 1"),
        ({"address": "a:1", "rank": -1, "size": 2}, ValueError, "at least 0"),
        ({"address": "a:1", "rank": 0, "size": 2.0}, TypeError, "size must be an integer"),
        ({"address": "node1"}, ValueError, "must look like"),
        ({"address": "tcp://node1:80"}, ValueError, "must look like"),
        ({"address": "node1:70000"}, ValueError, "1 to 65535"),
    ],
)
def test_bad_arguments(given, error, message):
    with pytest.raises(error, match=message):
        resolve(**given)


@pytest.mark.parametrize(
    ("variable", "text"),
    [("TIMEOUT", "30s"), ("CHECK", "maybe"), ("RANK", "one"), ("GPU_TRANSPORT", "cuda")],
)
def test_a_bad_variable_is_named(monkeypatch, variable, text):
    monkeypatch.setenv(f"MPICOLL_{variable}", text)
    with pytest.raises(ValueError, match=f"MPICOLL_{variable} .*'{text}'"):
        resolve()


def test_a_call_may_have_a_timeout_of_zero():
    assert [checked_timeout(t, "probe") for t in (0, None, math.inf)] == [0, None, None]
    with pytest.raises(ValueError, match="probe: timeout"):
        checked_timeout(-0.5, "probe")
