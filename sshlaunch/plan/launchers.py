"""The launchers: what starts the ranks on a host, and which arguments each adds for the script."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..spec import JobSpec
from .facts import Login, Meeting


@dataclass(frozen=True)
class Launcher:
    uses_torchrun: bool = False
    # Words that go before and after the script's own. They may name {local_rank} and {slots}.
    local_rank: tuple[str, ...] = ()
    first: tuple[str, ...] = ()
    last: tuple[str, ...] = ()
    # Automatic values for jobs on several hosts.
    across_hosts: Mapping[str, str] = field(default_factory=dict)
    flagai: bool = False


_LOCAL_RANK = {
    "none": (),
    "dash": ("--local-rank={local_rank}",),
    "underscore": ("--local_rank={local_rank}",),
}

LAUNCHERS = {
    "torchrun": Launcher(uses_torchrun=True),
    "direct": Launcher(),
    "deepspeed": Launcher(local_rank=_LOCAL_RANK["underscore"]),
    "distributed_torch": Launcher(
        uses_torchrun=True,
        local_rank=_LOCAL_RANK["dash"],
        last=("--not_call_launch",),
        across_hosts={"NCCL_NET_GDR_LEVEL": "2"},
        flagai=True,
    ),
    "distributed_deepspeed": Launcher(
        local_rank=_LOCAL_RANK["underscore"], last=("--not_call_launch",), flagai=True
    ),
    "simple_torch": Launcher(
        first=("--gpu_nums", "{slots}"), local_rank=("--local_rank", "{local_rank}"), flagai=True
    ),
}


def launcher_of(spec: JobSpec) -> Launcher:
    """torchrun cannot fork its ranks from a warm process, so --preload does without it."""
    launcher = LAUNCHERS[spec.launcher]
    return dataclasses.replace(launcher, uses_torchrun=False) if spec.preload else launcher


def rank_command(
    spec: JobSpec, python: str, script: str, args: list[str], local_rank: object, slots: object
) -> list[str]:
    launcher = LAUNCHERS[spec.launcher]
    style = "none" if spec.no_local_rank else spec.local_rank_arg
    first = (*launcher.first, *(launcher.local_rank if style is None else _LOCAL_RANK[style]))
    # Unbuffered, as under torchrun. A script whose name starts with a dash is still a script.
    python_words = ["-m"] if spec.module else ["--"] if script.startswith("-") else []
    program = [script] if spec.no_python else [python, "-u", *python_words, script]
    return [
        *program,
        *(word.format(local_rank=local_rank, slots=slots) for word in first),
        *args,
        *launcher.last,
    ]


def torchrun_command(
    login: Login, meeting: Meeting, run_id: str, nodes: int, node_rank: int, slots: object
) -> list[str]:
    """torchrun starts the agent's shim, never the script: it would rewrite the arguments and hide the exit."""
    options = {
        "--nnodes": nodes,
        "--node-rank": node_rank,
        "--nproc-per-node": slots,
        "--master-addr": meeting.address,
        "--master-port": meeting.port,
        "--rdzv-id": run_id,
        "--log-dir": f"{login.scratch}/torchrun",
    }
    shim = [login.python, "-I", "-S", f"{login.scratch}/shim.py".replace("$", "$$")]
    words = [word for flag, value in options.items() for word in (flag, str(value))]
    return [login.python, "-m", "torch.distributed.run", *words, "--no-python", *shim]
