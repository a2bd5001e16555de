"""Reads a process's place in its job from the variables of whatever started it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..errors import InputError
from ..hosts import expand
from ..hosts.schedulers import in_slurm_step

LOOPBACK = "127.0.0.1"


class DistribSpec(NamedTuple):
    """A process's place in its job, and what told us."""

    rank: int
    world_size: int
    local_rank: int
    node_rank: int
    num_nodes: int
    source: Literal["env", "submitit", "slurm", "mpi", "empty"]


@dataclass(frozen=True)
class Placement:
    """A spec, and what ranks need in order to meet. `master` is None where nothing names rank 0's host."""

    spec: DistribSpec
    local_world_size: int
    master: str | None
    job: str
    step: str = ""


def discover(env: Mapping[str, str], use_submitit: bool = True) -> Placement:
    started = (use_submitit and _submitit(env)) or _slurm(env, "slurm") or _mpi(env)
    if env.get("RANK") and env.get("WORLD_SIZE"):
        return _explicit(env, started)
    return started or Placement(DistribSpec(0, 1, 0, 0, 1, "empty"), 1, LOOPBACK, str(os.getpid()))


def number(env: Mapping[str, str], *names: str, default: int | None = None, least: int = 0) -> int:
    """The value of the first of `names` that is set."""
    name = next((name for name in names if env.get(name)), None)
    if name is None:
        if default is None:
            raise InputError(f"{names[0]} is not set, but its launcher's other variables are. Pass it on too")
        return default
    if not env[name].strip().isdecimal() or int(env[name]) < least:
        raise InputError(f"{name} is {env[name]!r}. Set it to a whole number from {least} up, or unset it")
    return int(env[name])


def _rank_and_size(env: Mapping[str, str], rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = number(env, rank_name), number(env, size_name, least=1)
    if rank >= size:
        raise InputError(f"{rank_name} is {rank} but {size_name} is {size}. Number the ranks from 0")
    return rank, size


def _explicit(env: Mapping[str, str], started: Placement | None) -> Placement:
    rank, size = _rank_and_size(env, "RANK", "WORLD_SIZE")
    # After `export RANK=$SLURM_PROCID` the scheduler knows the rest. Under `srun torchrun` it counts agents.
    if started and started.spec[:2] == (rank, size):
        known = started
    else:
        nodes = number(env, "GROUP_WORLD_SIZE", "NUM_NODES", "CROSS_SIZE", default=1, least=1)
        local_size = number(env, "LOCAL_WORLD_SIZE", "LOCAL_SIZE", default=_ceil(size, nodes), least=1)
        spec = DistribSpec(rank, size, rank % local_size, rank // local_size, _ceil(size, local_size), "env")
        master = LOOPBACK if spec.num_nodes == nodes == 1 else _first_node(env.get("SLURM_STEP_NODELIST"))
        known = Placement(spec, local_size, master, env.get("SLURM_JOB_ID", ""))
    spec = DistribSpec(
        rank,
        size,
        number(env, "LOCAL_RANK", default=known.spec.local_rank),
        number(env, "GROUP_RANK", "NODE_RANK", "CROSS_RANK", default=known.spec.node_rank),
        number(env, "GROUP_WORLD_SIZE", "NUM_NODES", "CROSS_SIZE", default=known.spec.num_nodes, least=1),
        "env",
    )
    return Placement(spec, known.local_world_size, known.master, known.job, known.step)


def _submitit(env: Mapping[str, str]) -> Placement | None:
    executor = env.get("SUBMITIT_EXECUTOR")
    if executor == "slurm":
        return _slurm(env, "submitit")
    if executor != "local":
        return None
    rank, size = _rank_and_size(env, "SUBMITIT_LOCAL_GLOBALID", "SUBMITIT_LOCAL_NTASKS")
    spec = DistribSpec(rank, size, rank, 0, 1, "submitit")
    return Placement(spec, size, LOOPBACK, env.get("SUBMITIT_LOCAL_JOB_ID", ""))


def _slurm(env: Mapping[str, str], source: Literal["submitit", "slurm"]) -> Placement | None:
    if not in_slurm_step(env):
        return None
    # mpirun reaches other nodes through srun. Its ranks inherit that step, whose tasks are its daemons.
    if "OMPI_COMMAND" in env:
        return None
    rank, size = _rank_and_size(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    nodes = number(env, "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", default=1, least=1)
    spec = DistribSpec(rank, size, number(env, "SLURM_LOCALID"), number(env, "SLURM_NODEID"), nodes, source)
    local_size = len(env["SLURM_GTIDS"].split(",")) if env.get("SLURM_GTIDS") else _ceil(size, nodes)
    master = _first_node(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST"))
    return Placement(spec, local_size, master, env.get("SLURM_JOB_ID", ""), env["SLURM_STEP_ID"])


def _mpi(env: Mapping[str, str]) -> Placement | None:
    if not env.get("OMPI_COMM_WORLD_RANK"):
        return None
    rank, size = _rank_and_size(env, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    local_rank = number(env, "OMPI_COMM_WORLD_LOCAL_RANK", default=rank)
    local_size = number(env, "OMPI_COMM_WORLD_LOCAL_SIZE", default=size, least=1)
    nodes = number(env, "OMPI_MCA_orte_num_nodes", default=_ceil(size, local_size), least=1)
    # Open MPI does not number its nodes: what it calls NODE_RANK is another local rank.
    if env.get("OMPI_MCA_rmaps_base_mapping_policy", "").startswith("node"):
        node_rank = rank % nodes
    else:
        node_rank = min(_ceil(rank - local_rank, local_size), nodes - 1)
    master = LOOPBACK if nodes == 1 else _first_node(env.get("SLURM_JOB_NODELIST"))
    spec = DistribSpec(rank, size, local_rank, node_rank, nodes, "mpi")
    return Placement(spec, local_size, master, env.get("PMIX_NAMESPACE", ""))


def _first_node(node_list: str | None) -> str | None:
    return next(iter(expand(node_list or "")), None)


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
