"""For a script that is its own launcher: it trains where it is a rank, and otherwise launches itself."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from .api import launch_dist
from .errors import InputError
from .hosts.platforms import find_platform
from .hosts.schedulers import find_allocation


def is_distributed_worker() -> bool:
    """Whether a launcher has started this process as a rank."""
    return bool(os.environ.get("RANK") and os.environ.get("WORLD_SIZE"))


def maybe_run_training(
    train_fn: Callable[..., Any],
    module_name: str | os.PathLike[str],
    nproc_per_node: int | None = None,
    num_nodes: int | None = None,
    set_python_path_in_subprocess: bool = False,
    is_chief: bool = False,
    **training_kwargs: Any,
) -> None:
    """In a rank, call `train_fn(**training_kwargs)`. Anywhere else, launch `module_name` and wait for it.

    `module_name` is a path or a dotted name, and gets `training_kwargs` as `--key=value` arguments. The hosts
    are those of the file in SSHLAUNCH_HOSTFILE, or else of the platform or scheduler. Raises JobFailed.
    """
    if is_distributed_worker():
        train_fn(**training_kwargs)
        return
    hostfile = os.environ.get("SSHLAUNCH_HOSTFILE") or None
    platform = None if hostfile else find_platform(os.environ)
    if is_chief and platform is not None and platform.node_rank != 0:
        raise InputError(
            f"is_chief is set, but {platform.name} makes this node {platform.node_rank}, and the chief is node 0. "
            "Set it only on the chief, or leave it out"
        )
    if str(num_nodes or 1) != "1" and not (hostfile or platform or find_allocation(os.environ)):
        raise InputError(
            f"num_nodes is {num_nodes}, but nothing names other hosts. Set SSHLAUNCH_HOSTFILE, or TF_CONFIG on each"
        )
    name = os.fspath(module_name)
    launch_dist(
        name,
        [f"--{key}={value}" for key, value in training_kwargs.items() if value is not None],
        module=not (name.endswith(".py") or os.sep in name or os.path.isfile(name)),
        hostfile=hostfile,
        num_nodes=num_nodes,
        nproc_per_node=nproc_per_node,
        env={"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if set_python_path_in_subprocess
        else {},
    )
