"""This process's environment: what it says about the job, and the env:// variables that we add to it."""

from __future__ import annotations

import hashlib
import os

from ..errors import InputError
from .discovery import DistribSpec, Placement, discover, number

# Up to where Linux's ephemeral range starts by default. Asking the host could give ranks different ports.
_PORTS = range(20000, 32768)

_exported: dict[str, str] = {}


def given() -> dict[str, str]:
    """The environment without our own exports, which would otherwise pass for a launcher's choices."""
    return {name: value for name, value in os.environ.items() if value and _exported.get(name) != value}


def get_distrib_spec() -> DistribSpec:
    """This process's place in its job. It is the same before and after `init`."""
    return discover(given()).spec


def get_local_rank() -> int:
    """This process's number among those on its node."""
    return get_distrib_spec().local_rank


def is_torch_run() -> bool:
    """Whether torchrun or sshlaunch started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_slurm_job() -> bool:
    """Whether this process is in a Slurm job, and neither torchrun nor sshlaunch started it."""
    return "SLURM_JOB_ID" in os.environ and not is_torch_run()


def get_master_addr() -> str:
    """MASTER_ADDR if it is set, else rank 0's host."""
    return master_addr(discover(given()))


def get_master_port(job_id: int | str | None = None, signature: str | None = None) -> int:
    """MASTER_PORT if it is set, else a port that all ranks derive from the job, its step and `signature`."""
    placement = discover(given())
    job = placement.job if job_id is None else str(job_id)
    return number(os.environ, "MASTER_PORT", default=_derived_port(job, placement.step, signature), least=1)


def set_distrib_env(signature: str | None = None) -> None:
    """Export the env:// variables for another framework. Those that are set already are kept.

    `signature`, such as an experiment's name, gives jobs that share a Slurm step different ports.
    """
    placement = discover(given())
    export(placement, master_addr(placement), get_master_port(signature=signature))


def master_addr(placement: Placement) -> str:
    address = os.environ.get("MASTER_ADDR") or placement.master
    if not address:
        raise InputError(
            f"this job has {placement.spec.num_nodes} nodes, and nothing says which one runs rank 0. "
            "Set MASTER_ADDR to its name on every rank (mpirun -x MASTER_ADDR=NAME), "
            "or give init() a rendezvous_file in a shared folder"
        )
    return address


def port_choices(first: int, count: int) -> list[int]:
    """`first` and the ports after it, which stay within our range if it is one of ours."""
    if first in _PORTS:
        return [_PORTS[(_PORTS.index(first) + offset) % len(_PORTS)] for offset in range(count)]
    return list(range(first, min(first + count, 65536)))


def export(placement: Placement, address: str, port: int) -> None:
    spec = placement.spec
    variables = {
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "RANK": spec.rank,
        "WORLD_SIZE": spec.world_size,
        "LOCAL_RANK": spec.local_rank,
        "LOCAL_WORLD_SIZE": placement.local_world_size,
        "GROUP_RANK": spec.node_rank,
        "GROUP_WORLD_SIZE": spec.num_nodes,
        "NODE_RANK": spec.node_rank,
    }
    for name in variables.keys() - given().keys():
        os.environ[name] = _exported[name] = str(variables[name])


def _derived_port(job: str, step: str, signature: str | None) -> int:
    # Jobs with consecutive ids start together, and would try each other's next ports if theirs were too.
    digest = hashlib.sha256(repr((job, step, signature or "")).encode()).digest()
    return _PORTS[int.from_bytes(digest[:8], "big") % len(_PORTS)]
