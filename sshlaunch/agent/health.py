"""What `sshlaunch check` shows of a host."""

from __future__ import annotations

import glob
import os
import resource
import time
from typing import Mapping, TypedDict

from . import gpus, machine, probe


class Health(TypedDict):
    """Sizes are in bytes: a file system's whole, and then what is free."""

    cuda: str | None
    nccl: str | None
    gpus: list[gpus.Gpu]
    shm: tuple[int, int] | None
    memlock: int | None
    disk: tuple[int, int] | None


def examine(folder: str, env: Mapping[str, str]) -> Health:
    environ = {**os.environ, **env}
    torch = probe.torch_folder(probe.search_path(folder, environ))
    # torch's wheels bring their own NCCL, as a package beside it.
    packages = glob.glob(f"{glob.escape(os.path.dirname(torch))}/nvidia_nccl_cu*.dist-info") if torch else []
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return {
        "cuda": probe.built_with(torch, "cuda") if torch else None,
        "nccl": os.path.basename(packages[0]).split("-")[1][: -len(".dist")] if packages else None,
        "gpus": gpus.describe(environ),
        "shm": machine.disk_space("/dev/shm"),
        "memlock": None if memlock == resource.RLIM_INFINITY else memlock,
        "disk": machine.disk_space(folder),
    }


def clock() -> float:
    return time.time()
