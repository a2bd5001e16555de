"""A real Slurm on a test network: the controller beside the launcher, and two nodes."""

import os
import subprocess
import sys

import pytest

from sshlaunch.testing import _keeper
from support.processes import descendants
from support.requirements import require_program
from support.waiting import poll, wait_for

_CONFIG = """
ClusterName=test
SlurmctldHost=launcher
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
# The main scheduler first looks at its settings after 3 s. Until then, backfill starts batch jobs.
SchedulerType=sched/backfill
SchedulerParameters=batch_sched_delay=0,sched_min_interval=1000,bf_interval=1
ReturnToService=2
GresTypes=gpu
NodeName=node[1-2] CPUs=4 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES
"""


class Slurm:
    """The nodes node1 and node2, each with 4 CPUs and 2 GPUs that only Slurm believes in.

    A Slurm command needs `prefix` before it and `env` in its environment. `nodes` maps names to
    the NetworkHosts, which also accept SSH through `network`.
    """

    def __init__(self, network, folder):
        self.network, self.folder = network, folder
        self.prefix = network.prefix
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        self.nodes = {name: network.add_host(name) for name in ("node1", "node2")}
        # The leak check asks for these, and already has the nodes from the network.
        self.hosts = {}
        self._keepers, self._pids = [], set()
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        (folder / "gpu0").symlink_to("/dev/null")
        (folder / "gpu1").symlink_to("/dev/zero")
        # Nothing uses cgroups, but slurmd would exit on failing to detect their version.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for name in self.nodes:
            (folder / name).mkdir()

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info):
        self.close()

    def run(self, *argv, **options):
        """Run a short command, such as scancel. Returns a CompletedProcess with text; checks by default."""
        defaults = {"capture_output": True, "text": True, "check": True, "timeout": 60}
        defaults |= {"stdin": subprocess.DEVNULL, "cwd": self.folder, "env": self._environment()}
        return subprocess.run([*self.prefix, *map(str, argv)], **defaults | options)

    def state(self, job):
        """A job's state in Slurm's words, such as RUNNING, COMPLETED or CANCELLED."""
        return self.run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").stdout.strip()

    def wait(self, job, timeout=90):
        """Wait for a job's end and return its state. `sbatch --wait` asks only after 2, 8 and 32 s."""
        __tracebackhide__ = True
        unfinished = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")
        wait_for(lambda: self.state(job) not in unfinished, timeout, f"the end of job {job}")
        return self.state(job)

    def logs(self):
        return "\n".join(f"[{log.stem}]\n{log.read_text()}" for log in sorted(self.folder.glob("*.log")))

    def own_pids(self):
        return self._pids

    def close(self):
        while self._keepers:
            self._keepers.pop().communicate(b"\n")

    def _environment(self):
        return {"PATH": os.environ["PATH"], **self.env}

    def _start(self):
        self._serve("controller", self.prefix, "slurmctld")
        # Clients and nodes that find no controller wait a second or more before they try again.
        self._wait_until(lambda: "Running as primary controller" in self.logs())
        for name, node in self.nodes.items():
            self._serve(name, node.prefix, "slurmd")
        states = ["sinfo", "--noheader", "--Node", "--format=%t"]
        self._wait_until(lambda: self.run(*states).stdout.split() == ["idle"] * len(self.nodes))
        self._pids = {pid for keeper in self._keepers for pid in (keeper.pid, *descendants(keeper.pid))}

    def _serve(self, name, prefix, program):
        # The keeper stays outside a node's process table, so that the node's own init adopts the tasks.
        command = [sys.executable, "-I", "-S", _keeper.__file__, *prefix, require_program(program), "-D"]
        with (self.folder / f"{name}.log").open("ab") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            keeper = subprocess.Popen(command, env=self._environment(), start_new_session=True, **streams)
        self._keepers.append(keeper)

    def _wait_until(self, predicate):
        if not poll(lambda: _keeper.EXITED in self.logs() or predicate(), 60) or not predicate():
            pytest.fail(f"Slurm did not start.\n{self.logs()}")
