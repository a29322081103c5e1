"""Turns facts into findings. Nothing here communicates."""

import dataclasses
import difflib
from collections.abc import Iterable, Iterator
from typing import Literal

from mpicoll._base.rank_sets import group, spell
from mpicoll._launch.launchers import INDEPENDENT
from mpicoll._launch.settings import Settings
from mpicoll._tools.bench.units import MiB, spell_bytes
from mpicoll._tools.doctor.facts import Facts

_SHM_PER_RANK = 32 * MiB  # a generous guess at what MPI libraries put in /dev/shm


@dataclasses.dataclass(frozen=True)
class Finding:
    """A problem stops jobs or gives wrong results. A warning may, or costs speed."""

    topic: str
    status: Literal["ok", "warning", "problem"]
    detail: str
    fix: str | None = None


def variables(names: Iterable[str]) -> Iterator[Finding]:
    """Finds misspelt settings, which would otherwise be ignored."""
    known = [f"MPICOLL_{field.name.upper()}" for field in dataclasses.fields(Settings)]
    known += ["MPICOLL_TOKEN", "MPICOLL_TRACE", INDEPENDENT]
    for name in sorted(names):
        if name.upper().startswith("MPICOLL_") and name not in known:
            for meant in difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.88):
                yield Finding("settings", "warning", f"{name} is not a setting", f"Use {meant}.")


def versions(ranks: list[Facts]) -> Iterator[Finding]:
    differences = []
    for package in ranks[0].versions:
        holders = group((facts.rank, facts.versions[package]) for facts in ranks)
        if len(holders) > 1:
            sides = " and ".join(f"{version} on {spell(who)}" for version, who in holders.items())
            differences.append((package, f"{package} is {sides}"))
    for package, detail in differences:
        status: Literal["problem", "warning"]
        status = "problem" if package in ("mpicoll", "MPI") else "warning"
        yield Finding("versions", status, detail, "Use one environment on all nodes.")
    if not differences:
        shown = [f"{name} {value}" for name, value in ranks[0].versions.items() if name != "MPI"]
        yield Finding("versions", "ok", ", ".join(shown))


def nodes(ranks: list[Facts]) -> Iterator[Finding]:
    placed = _by_node(ranks)
    shown = [f"{spell(facts.rank for facts in node)} on {node[0].host}" for node in placed[:4]]
    detail = f"{len(ranks)} rank(s) on {len(placed)} node(s): {'; '.join(shown)}"
    yield Finding("nodes", "ok", detail + ("; ..." if len(placed) > 4 else ""))


def cores(ranks: list[Facts]) -> Iterator[Finding]:
    # Containers and test clusters put several nodes on one host, and they share its cores.
    hosts = [[ranks[r] for r in who] for who in group((f.rank, f.host) for f in ranks).values()]
    crowded = [host for host in hosts if len(host) > len(_cores_of(host))]
    loose = [host for host in hosts if sum(len(f.cores) for f in host) > len(_cores_of(host))]
    if crowded:
        host = crowded[0]
        fix = "Start no more ranks on a host than it has cores."
        if len(host) <= host[0].node_cores:
            fix = "Ask for a core per rank, and check the launcher's binding options."
        detail = (
            f"{len(host)} ranks share {len(_cores_of(host))} of the {host[0].node_cores} core(s) "
            f"of {host[0].host}{_and_others(crowded)}"
        )
        yield Finding("cores", "warning", detail, fix)
    elif loose:
        yield Finding(
            "cores",
            "warning",
            f"{spell(f.rank for host in loose for f in host)} are not bound to cores of their own",
            "For steady speed, use `mpiexec --bind-to core` or `srun --cpu-bind=cores`.",
        )
    else:
        counts = " or ".join(map(str, sorted({len(facts.cores) for facts in ranks})))
        yield Finding("cores", "ok", f"each rank has {counts} core(s) to itself")
    if unlimited := [f.rank for host in loose for f in host if not f.threads_limited]:
        yield Finding(
            "threads",
            "warning",
            f"{spell(unlimited)} may each start a BLAS thread on every core that they share",
            "Set OMP_NUM_THREADS to the number of cores per rank.",
        )


def shared_memory(ranks: list[Facts]) -> Iterator[Finding]:
    placed = _by_node(ranks)
    short = [node for node in placed if (node[0].shm_free or 0) < len(node) * _SHM_PER_RANK]
    if short:
        first = short[0][0]
        state = (
            "cannot be written"
            if first.shm_free is None
            else f"has only {spell_bytes(first.shm_free)} free for {len(short[0])} rank(s)"
        )
        yield Finding(
            "shared memory",
            "warning",
            f"/dev/shm on {first.host}{_and_others(short)} {state}; MPI needs it, mpicoll does not",
            "Clear it, or give the container more, as with `docker run --shm-size=1g`.",
        )
    else:
        least = min(facts.shm_free or 0 for facts in ranks)
        yield Finding("shared memory", "ok", f"/dev/shm has at least {spell_bytes(least)} free")


def gpus(ranks: list[Facts]) -> Iterator[Finding]:
    """Having no GPUs is no fault, but having them on only some ranks is."""
    seeing = [facts for facts in ranks if facts.gpu["devices"]]
    if not seeing:
        if ranks[0].gpu["cupy"] is None:
            yield Finding("GPUs", "ok", "not used: CuPy cannot be imported")
        else:
            detail = f"CuPy {ranks[0].gpu['cupy']} finds none: {_gpu_trouble(ranks[0])}"
            yield Finding("GPUs", "warning", detail, "For CPU jobs, nothing. Otherwise as it says.")
        return

    first = seeing[0].gpu
    devices = {device for facts in seeing for device in facts.gpu["devices"]}
    detail = f"{len(devices)} in all, such as {first['devices'][0]}; CuPy {first['cupy']}"
    yield Finding("GPUs", "ok", detail)
    if without := [facts for facts in ranks if not facts.gpu["devices"]]:
        yield Finding(
            "GPUs",
            "problem",
            f"none on {spell(facts.rank for facts in without)}: {_gpu_trouble(without[0])}",
            "Give every rank a GPU, and the same Python environment.",
        )
    elif len(devices) < len(ranks):
        yield Finding(
            "GPUs",
            "warning",
            f"{len(ranks)} ranks share {len(devices)} GPU(s), which rules out NCCL",
            "Start one rank for each GPU.",
        )
    if broken := [facts for facts in seeing if facts.gpu.get("compiler")]:
        yield Finding(
            "NVRTC",
            "problem",
            f"CuPy cannot compile kernels on {spell(facts.rank for facts in broken)}: "
            f"{broken[0].gpu['compiler']}",
            "Install mpicoll with its cuda12 or cuda13 extra, which brings NVRTC and CUDA's "
            "headers, or load the site's CUDA module.",
        )
    if lacking := [facts.rank for facts in seeing if facts.gpu["nccl"] is None]:
        yield Finding(
            "NCCL",
            "warning",
            f"missing on {spell(lacking)}, so GPU arrays may have to travel through the host",
            "Load the site's NCCL module, or install mpicoll with its cuda12 or cuda13 extra.",
        )
    elif len(found := sorted({facts.gpu["nccl"] for facts in seeing})) > 1:
        detail = f"ranks have different versions: {', '.join(found)}"
        yield Finding("NCCL", "problem", detail, "Use one environment on all nodes.")
    else:
        yield Finding("NCCL", "ok", found[0])


def gpu_transports(ranks: list[Facts]) -> list[str]:
    """Those that ranks in these places can be expected to have. One rank alone uses none."""
    devices = {device for facts in ranks for device in facts.gpu["devices"]}
    offered = {
        "nccl": len(devices) >= len(ranks) and all(facts.gpu["nccl"] for facts in ranks),
        "ipc": len(_by_node(ranks)) == 1,
        "host": True,
    }
    return [name for name, is_offered in offered.items() if is_offered and len(ranks) > 1]


def _gpu_trouble(facts: Facts) -> str:
    return "; ".join(facts.gpu["problems"]) or "no device is visible"


def mpiexec(found: tuple[str, str] | None, library: str, is_open_mpi: bool) -> Finding:
    """Judges the mpiexec on PATH, for a doctor that was started without one."""
    if found is None:
        detail = "none, and there is no mpiexec on PATH"
        return Finding("launcher", "warning", detail, f"Add the bin folder of {library} to PATH.")
    path, version = found
    from_open_mpi = any(name in version for name in ("Open MPI", "OpenRTE", "PRRTE"))
    from_mpich = any(name in version for name in ("HYDRA", "Intel(R) MPI"))
    if from_mpich if is_open_mpi else from_open_mpi:
        return Finding(
            "launcher",
            "problem",
            f"{path}, the first on PATH, belongs to another MPI and cannot start {library} jobs",
            f"Put the bin folder of {library} first on PATH.",
        )
    return Finding("launcher", "ok", f"none; to examine a job, run `{path} -n 2 mpicoll doctor`")


def _by_node(ranks: list[Facts]) -> list[list[Facts]]:
    return [[ranks[r] for r in who] for who in group((f.rank, f.node) for f in ranks).values()]


def _cores_of(ranks: list[Facts]) -> set[int]:
    return {core for facts in ranks for core in facts.cores}


def _and_others(affected: list[list[Facts]]) -> str:
    return f" (and {len(affected) - 1} more like it)" if len(affected) > 1 else ""
