import signal
import threading

import pytest

import mpicoll
from mpicoll._launch.signals import SignalWatch


def test_a_signal_in_mid_collective_stops_all_ranks_at_one_step(job):
    source = """
        import os, signal, time, numpy as np, mpicoll
        seen = []
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(step))
        comm = mpicoll.init()
        stop = comm.watch_signal(signal.SIGUSR1)
        pids = comm.allgather(os.getpid())
        for step in range(100):
            if step == 3 and comm.rank == 0:
                time.sleep(0.5)  # rank 1 is now inside the allreduce
                os.kill(pids[1], signal.SIGUSR1)
                time.sleep(0.5)
            assert (comm.allreduce(np.full(50_000, step)) == 3 * step).all()
            if stop.requested():
                break
        comm.print(step, seen, stop.requested(), rank=None)
    """
    assert job(3, source).stdout.splitlines() == ["3 [] True", "3 [3] True", "3 [] True"]


def test_closing_a_watch_restores_the_handler():
    before = signal.getsignal(signal.SIGUSR2)
    with SignalWatch(signal.SIGUSR2, bool) as first, SignalWatch(signal.SIGUSR2, bool) as second:
        assert not first.requested()
        signal.raise_signal(signal.SIGUSR2)
        assert first.requested()
        assert second.requested()
    assert signal.getsignal(signal.SIGUSR2) == before


def test_a_watched_interrupt_does_not_raise():
    with SignalWatch(signal.SIGINT, bool) as stop:
        signal.raise_signal(signal.SIGINT)
        assert stop.requested()


@pytest.mark.parametrize(
    ("signum", "error"), [("USR1", TypeError), (signal.SIGKILL, ValueError), (999, ValueError)]
)
def test_bad_signals(signum, error):
    with pytest.raises(error, match="watch_signal"):
        SignalWatch(signum, bool)


def test_only_the_main_thread_can_watch():
    caught = []

    def watch():
        with pytest.raises(mpicoll.Error, match="main thread") as error:
            SignalWatch(signal.SIGUSR2, bool)
        caught.append(error)

    thread = threading.Thread(target=watch)
    thread.start()
    thread.join()
    assert caught
