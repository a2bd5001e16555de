"""What nvidia-smi says of this host's GPUs."""

from __future__ import annotations

import os
import pwd
import signal
import subprocess
from contextlib import suppress
from typing import NamedTuple, TypedDict

from . import processes, stuck

# Without persistence mode the driver starts for each call, which takes seconds on a large host.
_TIMEOUT = 60


class User(TypedDict):
    pid: int
    user: str
    program: str


class Gpu(TypedDict):
    name: str
    used_mib: int
    total_mib: int
    driver: str
    processes: list[User]


class Load(NamedTuple):
    """Memory is in bytes. What nvidia-smi cannot tell is None."""

    uuid: str
    share: float | None
    used: int | None
    total: int | None
    pids: tuple[int, ...]


def count(environ: dict[str, str]) -> int:
    """How many GPUs the host has, whatever CUDA_VISIBLE_DEVICES says."""
    labels = [line.partition(":")[0] for line in _smi(["-L"], environ).splitlines()]
    return sum(label.startswith("GPU ") and label[4:].isdigit() for label in labels)


def describe(environ: dict[str, str]) -> list[Gpu]:
    """Each GPU, with the processes that are using it."""
    gpus = _query("--query-gpu", "uuid,memory.used,memory.total,driver_version,name", environ)
    users = _query("--query-compute-apps", "gpu_uuid,pid,process_name", environ) if gpus else []
    return [
        {
            "name": name,
            "used_mib": _number(used),
            "total_mib": _number(total),
            "driver": driver,
            "processes": [_process(_number(pid), program) for on, pid, program in users if on == uuid],
        }
        for uuid, used, total, driver, name in gpus
    ]


def loads(environ: dict[str, str]) -> list[Load]:
    gpus = _query("--query-gpu", "uuid,utilization.gpu,memory.used,memory.total", environ)
    users = _query("--query-compute-apps", "gpu_uuid,pid,process_name", environ) if gpus else []
    return [
        Load(
            uuid,
            int(busy) / 100 if busy.isdigit() else None,
            int(used) << 20 if used.isdigit() else None,
            int(total) << 20 if total.isdigit() else None,
            tuple(_number(pid) for on, pid, _ in users if on == uuid),
        )
        for uuid, busy, used, total in gpus
    ]


def used_by(found: list[Load], pid: int, local_rank: int, environ: dict[str, str]) -> Load | None:
    """The one GPU that a process uses. In a container pids mean nothing to the driver, so then its local rank's."""
    own = [load for load in found if pid in load.pids]
    if len(own) == 1:
        return own[0]
    devices = environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(found))))).split(",")
    name = devices[local_rank].strip() if local_rank < len(devices) else ""
    return next(
        (load for n, load in enumerate(found) if name and (name == str(n) or load.uuid.startswith(name))),
        None,
    )


def _query(option: str, fields: str, environ: dict[str, str]) -> list[list[str]]:
    text = _smi([f"{option}={fields}", "--format=csv,noheader,nounits"], environ)
    rows = [[cell.strip() for cell in line.split(",", fields.count(","))] for line in text.splitlines()]
    return [row for row in rows if len(row) == fields.count(",") + 1 and row[0].startswith("GPU-")]


def _number(text: str) -> int:
    """nvidia-smi writes [N/A] or [Insufficient Permissions] for what it cannot tell."""
    return int(text) if text.isdigit() else 0


def _process(pid: int, program: str) -> User:
    user = "?"
    with suppress(OSError, KeyError):
        user = str(os.stat(f"/proc/{pid}").st_uid)
        user = pwd.getpwuid(int(user)).pw_name
    return {"pid": pid, "user": user, "program": program}


def _smi(arguments: list[str], environ: dict[str, str]) -> str:
    """nvidia-smi's output, or nothing where it is not installed. The agent may reap it, so it has no status."""
    with stuck.waiting_for("nvidia-smi"):
        try:
            smi = subprocess.Popen(
                ["nvidia-smi", *arguments],
                env=environ,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError:
            return ""
        try:
            return smi.communicate(timeout=_TIMEOUT)[0].decode("utf-8", "replace")
        except subprocess.TimeoutExpired:
            # Not waited for, as it may be stuck in the driver.
            processes.send(-smi.pid, signal.SIGKILL)
            raise OSError(f"nvidia-smi gave no answer in {_TIMEOUT} s, so the GPU driver is stuck") from None
