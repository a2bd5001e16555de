"""The hosts that Slurm, PBS, LSF or Grid Engine has granted to the job in which this process runs."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..errors import InputError
from ..textfile import MIB, read_text
from .pool import Host, ResourcePool
from .ranges import expand

# From here up, a step's number stands for a batch script or salloc's shell.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Allocation:
    """Slots are GPUs, never the CPUs that schedulers count. They are None where only the host can tell."""

    scheduler: str
    pool: ResourcePool


def find_allocation(environ: Mapping[str, str]) -> Allocation | None:
    for name, reader in (("Slurm", _slurm), ("PBS", _pbs), ("LSF", _lsf), ("Grid Engine", _grid_engine)):
        try:
            hosts = reader(environ)
        except InputError as error:
            raise InputError(f"cannot read this {name} job's hosts: {error}. Or name them with -H") from None
        if hosts:
            return Allocation(name, ResourcePool(hosts))
    return None


def in_slurm_step(environ: Mapping[str, str]) -> bool:
    """Whether srun started this process as one of its tasks.

    A batch script has SLURM_PROCID and SLURM_NTASKS too. `srun --pty bash` is a step, but only one copy of what
    is typed there runs.
    """
    step = environ.get("SLURM_STEP_ID", "")
    is_step = (
        bool(environ.get("SLURM_STEP_NUM_TASKS")) and step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    )
    return is_step and "SLURM_PTY_PORT" not in environ


def _slurm(environ: Mapping[str, str]) -> list[Host]:
    nodes = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    if not nodes:
        return []
    names = expand(nodes)
    # SLURM_GPUS_PER_NODE reads 8 or a100:4,v100:4. SLURM_GPUS_ON_NODE is true of this node alone.
    count = environ.get("SLURM_GPUS_PER_NODE") or (
        environ.get("SLURM_GPUS_ON_NODE") if len(names) == 1 else ""
    )
    return _hosts(names, sum(map(int, re.findall(r"(?:^|[:,])(\d{1,4})(?=,|$)", count or ""))))


def _pbs(environ: Mapping[str, str]) -> list[Host]:
    if not environ.get("PBS_NODEFILE"):
        return []
    names = _text(environ["PBS_NODEFILE"]).split()
    granted: dict[str, list[str]] = {}
    # Torque lists each granted GPU as HOST-gpuN. A job without GPUs may have the variable, but no file.
    gpu_file = environ.get("PBS_GPUFILE", "")
    for entry in _text(gpu_file).split() if os.path.exists(gpu_file) else ():
        name, _, device = entry.rpartition("-gpu")
        granted.setdefault(name.partition(".")[0], []).append(device)
    devices = {name: granted.get(name.partition(".")[0]) for name in names}
    with_gpus = [Host(name, name, devices=tuple(own)) for name, own in devices.items() if own]
    hosts = with_gpus if granted else _hosts(names, _gpus_here(environ))
    if not hosts:
        raise InputError("PBS_GPUFILE names none of the nodes" if granted else "PBS_NODEFILE is empty")
    return hosts


def _lsf(environ: Mapping[str, str]) -> list[Host]:
    names = environ.get("LSB_MCPU_HOSTS", "").split()[::2] or environ.get("LSB_HOSTS", "").split()
    if not names and environ.get("LSB_DJOB_HOSTFILE"):
        names = _text(environ["LSB_DJOB_HOSTFILE"]).split()
    return _hosts(names, _gpus_here(environ))


def _grid_engine(environ: Mapping[str, str]) -> list[Host]:
    path = environ.get("PE_HOSTFILE", "")
    names = [line.split()[0] for line in _text(path).split("\n") if line.strip()] if path else []
    if path and not names:
        raise InputError("PE_HOSTFILE is empty")
    # `qsub -pe smp 8` asks only for CPUs on one machine, so that job is a local one.
    is_local = {name.partition(".")[0] for name in names} == {socket.gethostname().partition(".")[0]}
    return [] if is_local else _hosts(names, _gpus_here(environ))


def _gpus_here(environ: Mapping[str, str]) -> int:
    """A login over SSH cannot see the grant, so every host is taken to have been granted as many as this one."""
    return len([device for device in environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if device.strip()])


def _text(path: str) -> str:
    return read_text(path, kind="node file", limit=16 * MIB).text


def _hosts(names: Iterable[str], slots: int) -> list[Host]:
    return [Host(name, name, slots or None) for name in dict.fromkeys(names)]
