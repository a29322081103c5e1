"""Prefix reductions."""

from mpicoll._algorithms import gpu, select
from mpicoll._schedule.data import Data
from mpicoll._schedule.ops import Reduction
from mpicoll._schedule.plan import Plan


def scan(plan: Plan, x: Data, out: Data, how: Reduction, exclusive: bool) -> None:
    """An exclusive scan leaves ``out`` alone on rank 0."""
    if gpu.takes(plan, "scan", x, out, how, exclusive):
        return
    for algorithm in select.choices(plan, "scan", x, in_order=how.in_order):
        (by_chain if algorithm == "chain" else _by_doubling)(plan, x, out, how, exclusive)


def neighbors(rank: int, size: int, distance: int) -> tuple[list[int], list[int]]:
    """The rank that is so far ahead and the one so far behind, where there are such."""
    return [rank + distance] * (rank + distance < size), [rank - distance] * (rank >= distance)


def scan_steps(rank: int, size: int, in_order: bool = False) -> list[tuple[list[int], list[int]]]:
    """For each round, who gets this rank's prefix, and whose prefix it then puts before its own."""
    if in_order:
        ahead, behind = neighbors(rank, size, 1)
        return [([], behind), (ahead, [])]
    return [neighbors(rank, size, 1 << bit) for bit in range((size - 1).bit_length())]


def by_chain(plan: Plan, x: Data, out: Data, how: Reduction, exclusive: bool) -> None:
    """The prefix flows up the ranks, which all work at once on different steps of it."""
    rank, last = plan.rank, plan.rank == plan.size - 1
    direct = not (exclusive or how.mean or how.wire != how.result)
    with plan.segments(x, select.SEGMENT if direct else select.CACHED_SEGMENT), plan.round():
        prefix, made = x, -1
        if rank and exclusive:
            before = out if last else plan.scratch()
            made = plan.receive(before, rank - 1)
            if not last:
                prefix = plan.scratch()
                made = plan.reduce(prefix, [before, x], how.reducer, after=made)
                plan.copy(out, before, after=made)
        elif rank:
            prefix = out if direct or last else plan.scratch()
            divisor = rank + 1 if how.mean else 1
            made = plan.reduce(prefix, [rank - 1, x], how.reducer, divisor if last else 1)
            if prefix is not out:
                plan.reduce(out, [prefix], how.reducer, divisor, after=made)
        if not last:
            plan.send(prefix, rank + 1, after=made, reduced=not exclusive)
        if not rank and not exclusive:
            plan.copy(out, x)


def _by_doubling(plan: Plan, x: Data, out: Data, how: Reduction, exclusive: bool) -> None:
    """In each round a rank doubles the number of ranks that its prefix covers."""
    rank, size = plan.rank, plan.size
    with plan.segments(x, select.SEGMENT):
        prefix = plan.scratch()
        with plan.round():
            plan.copy(prefix, x)
        for ahead, behind in scan_steps(rank, size):
            with plan.round():
                sent = plan.send(prefix, *ahead, reduced=True)
                if behind:
                    plan.reduce(prefix, [*behind, prefix], how.reducer, after=sent)
        with plan.round():
            if not exclusive:
                plan.reduce(out, [prefix], how.reducer, rank + 1 if how.mean else 1)
            if exclusive and rank + 1 < size:
                plan.send(prefix, rank + 1)
            if exclusive and rank:
                plan.receive(out, rank - 1)
