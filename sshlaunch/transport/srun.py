"""Slurm's srun as a transport, for sites that forbid SSH to compute nodes."""

from __future__ import annotations

import os
import shutil

from . import bootstrap
from .process import ProcessStream
from .stream import Unreachable

# srun reads these as options. They describe the job's own tasks, and would cut the agent's step down to one
# task's share of the node. Without them a step gets all that the job has there.
_PER_TASK = (
    "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPUS_PER_", "SRUN_CPUS_PER_", "SLURM_TRES_PER_TASK", "SLURM_GPUS",
    "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_DISTRIBUTION", "SLURM_LABELIO",
    "SLURM_STDIN", "SLURM_STDOUT", "SLURM_STDERR", "SRUN_INPUT", "SRUN_OUTPUT", "SRUN_ERROR", "SLURM_PTY_",
)  # fmt: skip


def open_shell(node: str) -> ProcessStream:
    if shutil.which("srun") is None:
        raise Unreachable("there is no srun on PATH. Load Slurm's module, or use SSH with --transport fabric")
    command = [
        "srun",
        "--nodes=1",
        "--ntasks=1",
        f"--nodelist={node}",
        "--job-name=sshlaunch",
        "--overlap",  # With a shell's step, and with other runs in this allocation.
        "--unbuffered",  # Or Slurm would hold frames back until it saw a newline.
        "--cpu-bind=none",
        "--mpi=none",
        "--export=ALL",
        "--quiet",
        *("/bin/sh", "-c", bootstrap.COMMAND),
    ]
    env = {name: value for name, value in os.environ.items() if not name.startswith(_PER_TASK)}
    return ProcessStream(command, env, is_client=True)


def explain(stream: ProcessStream, ended: bool, timeout: float) -> Unreachable:
    what = "could not start a step there" if ended else f"started no step there in {timeout:g} s"
    return Unreachable(
        f"srun {what}. Check the allocation with squeue\n{bootstrap.last_lines(stream.errors, 3)}".strip()
    )
