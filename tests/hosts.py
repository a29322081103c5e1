"""Two hosts on this machine, joined by a virtual cable.

Each has its own name, network, processes and /dev/shm, and shares the files. They are unnamed
namespaces, which vanish with everything in them when the process that made them ends.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import jobs

IFACE = "eth0"
_KINDS = ("net", "uts", "ipc", "mount")


def missing():
    """Why the hosts cannot be made here, or None."""
    if os.geteuid():
        return "two hosts need root"
    if absent := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"two hosts need {', '.join(absent)} (iproute2 and util-linux)"
    if jobs.run(["unshare", "--net", "--mount", "true"], check=False).returncode:
        return "two hosts need leave to create namespaces"
    return None


class Host:
    def __init__(self, name, address):
        self.name = name
        self.address = address
        boot = (
            f"hostname {name} && mount -t sysfs sysfs /sys && mount -t tmpfs shm /dev/shm "
            "&& ip link set lo up && echo up && exec cat"
        )
        namespaces = [f"--{kind}" for kind in _KINDS] + ["--pid", "--mount-proc", "--kill-child"]
        self._keeper = subprocess.Popen(
            ["unshare", *namespaces, "sh", "-c", boot],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self._keeper.pid
        if not self._keeper.stdout.readline():
            raise RuntimeError(f"{name} did not start")

    def prefix(self):
        """Words that run a command on this host, in the caller's folder."""
        namespaces = [f"--{kind}" for kind in _KINDS]
        processes = f"--pid=/proc/{self.pid}/ns/pid_for_children"
        return ["nsenter", f"--target={self.pid}", *namespaces, processes, "--wd=."]

    def ip(self, *words):
        return jobs.run(["nsenter", f"--target={self.pid}", "--net", "ip", *words]).stdout

    def shm_files(self):
        return os.listdir(f"/proc/{self.pid}/root/dev/shm")

    def close(self):
        self._keeper.communicate(timeout=30)


class TwoHosts:
    def __init__(self, first, second, folder):
        self.first, self.second = first, second
        cable = ["type", "veth", "peer", "name", IFACE, "netns", str(second.pid)]
        jobs.run(["ip", "link", "add", IFACE, "netns", first.pid, *cable])
        for host in self:
            host.ip("address", "add", f"{host.address}/24", "dev", IFACE)
        self.connect()

        # What mpiexec uses in place of ssh: `shell [options] host command...`.
        self._shell = folder / "shell"
        branches = "".join(
            f'  {host.name}) exec {shlex.join(host.prefix())} sh -c "$*";;\n' for host in self
        )
        self._shell.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
            f"host=$1\nshift\ncase $host in\n{branches}esac\nexit 255\n"
        )
        self._shell.chmod(0o755)

    def __iter__(self):
        return iter((self.first, self.second))

    def mpiexec(self, per_host, *, cyclic=False):
        """Words that start MPICH's mpiexec with this many ranks on each host."""
        # mpiexec has only the first host's network, and from there it can still enter both hosts.
        return [
            *("nsenter", f"--target={self.first.pid}", "--net", "mpiexec"),
            *("-launcher", "ssh", "-launcher-exec", str(self._shell)),
            *("-localhost", self.first.address, "-hosts", ",".join(host.name for host in self)),
            *("-ppn", "1" if cyclic else str(per_host), "-n", str(2 * per_host)),
        ]

    def cut(self):
        self.second.ip("link", "set", IFACE, "down")

    def connect(self):
        for host in self:
            host.ip("link", "set", IFACE, "up")
        # MPI passes over an interface that does not have its carrier yet.
        deadline = time.monotonic() + 30
        while not all("state UP" in host.ip("link", "show", IFACE) for host in self):
            if time.monotonic() > deadline:
                raise RuntimeError("the link between the hosts did not come up")
            time.sleep(0.1)


@contextlib.contextmanager
def two_hosts():
    with (
        tempfile.TemporaryDirectory(prefix="mpicoll-hosts-") as folder,
        contextlib.closing(Host("host1", "192.0.2.1")) as first,
        contextlib.closing(Host("host2", "192.0.2.2")) as second,
    ):
        yield TwoHosts(first, second, Path(folder))
