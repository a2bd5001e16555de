"""What each value of `--launcher` means: what starts the ranks, and which arguments it adds for the script."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from .spec import JobSpec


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


LOCAL_RANK = {
    "none": (),
    "dash": ("--local-rank={local_rank}",),
    "underscore": ("--local_rank={local_rank}",),
}

LAUNCHERS = {
    "torchrun": Launcher(uses_torchrun=True),
    "direct": Launcher(),
    "deepspeed": Launcher(local_rank=LOCAL_RANK["underscore"]),
    "distributed_torch": Launcher(
        uses_torchrun=True,
        local_rank=LOCAL_RANK["dash"],
        last=("--not_call_launch",),
        across_hosts={"NCCL_NET_GDR_LEVEL": "2"},
        flagai=True,
    ),
    "distributed_deepspeed": Launcher(
        local_rank=LOCAL_RANK["underscore"], last=("--not_call_launch",), flagai=True
    ),
    "simple_torch": Launcher(
        first=("--gpu_nums", "{slots}"), local_rank=("--local_rank", "{local_rank}"), flagai=True
    ),
}


def launcher_of(spec: JobSpec) -> Launcher:
    """torchrun cannot fork its ranks from a warm process, so --preload does without it."""
    launcher = LAUNCHERS[spec.launcher]
    return dataclasses.replace(launcher, uses_torchrun=False) if spec.preload else launcher
