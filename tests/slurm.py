"""A private Slurm cluster on loopback: two nodes of four CPUs, each with its own /dev/shm."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import jobs
from processes import wait_until

NODES = ("n1", "n2")
_DAEMON_PATH = f"{os.environ['PATH']}:/usr/sbin"


def missing():
    """Why the cluster cannot be started here, or None."""
    if os.geteuid():
        return "the Slurm cluster needs root"
    tools = ("munged", "slurmctld", "slurmd", "srun", "unshare")
    if absent := [tool for tool in tools if not shutil.which(tool, path=_DAEMON_PATH)]:
        return f"the Slurm cluster needs {', '.join(absent)}"
    if jobs.run(["unshare", "--mount", "true"], check=False).returncode:
        return "the Slurm cluster needs leave to create namespaces"
    return None


class Cluster:
    def __init__(self, folder):
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "MPICOLL_IFACE": "lo"}
        self.nodes = []  # their daemons

    def run(self, *command, env=None, **options):
        return jobs.run(command, env={**self.env, **(env or {})}, **options)

    def ask(self, *command):
        return self.run(*command, check=False).stdout.strip()

    def job(self, number):
        """The fields that scontrol shows for a job."""
        words = self.ask("scontrol", "--oneliner", "show", "job", number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def shm_files(self):
        return [
            name for node in self.nodes for name in os.listdir(f"/proc/{node.pid}/root/dev/shm")
        ]

    def clear(self):
        """Cancels every job, and waits until they have gone."""
        if queued := self.ask("squeue", "--noheader", "--format=%i").split():
            self.ask("scancel", *queued)
            wait_until(lambda: not self.ask("squeue", "--noheader"), "an empty queue")


def _configuration(folder):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        control_port, *node_ports = (listener.getsockname()[1] for listener in listeners)
    host = socket.gethostname().partition(".")[0]
    options = {
        "ClusterName": "mpicoll",
        "SlurmUser": "root",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": control_port,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        # A requeued job is held back until its credential has expired.
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",
        "StateSaveLocation": folder,
        "SlurmctldPidFile": folder / "control.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "SlurmdSpoolDir": folder / "%n",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "KillWait": 2,
        "ReturnToService": 2,
    }
    lines = [f"{name}={value}" for name, value in options.items()]
    for node, port in zip(NODES, node_ports, strict=True):
        lines.append(f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=4")
    return "\n".join([*lines, "PartitionName=all Nodes=ALL Default=YES State=UP", ""])


@contextlib.contextmanager
def cluster():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mpicoll-slurm-")))
        folder.chmod(0o755)
        made = Cluster(folder)
        log = stack.enter_context((folder / "log").open("a"))

        def start(*command):
            env = {"PATH": _DAEMON_PATH, "SLURM_CONF": made.env["SLURM_CONF"]}
            daemon = subprocess.Popen(
                command, env=env, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            stack.callback(_stop, daemon)
            return daemon

        (folder / "slurm.conf").write_text(_configuration(folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        try:
            start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
            wait_until((folder / "munge.socket").exists, "munge's socket")
            start("slurmctld", "-D")
            for node in NODES:
                (folder / node).mkdir()
                boot = f"mount -t tmpfs shm /dev/shm && exec slurmd -D -N {node}"
                made.nodes.append(start("unshare", "--mount", "sh", "-c", boot))
            idle = ("sinfo", "--noheader", "--states=idle", "--responding", "--format=%D")
            wait_until(lambda: made.ask(*idle) == str(len(NODES)), "idle nodes")
        except AssertionError as error:
            error.add_note((folder / "log").read_text())
            raise
        stack.callback(made.clear)
        yield made


def _stop(daemon):
    daemon.terminate()
    try:
        daemon.wait(10)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()
