"""Finding and ending the processes that descend from a test."""

import contextlib
import os
from pathlib import Path

import psutil

# psutil finds children by reading every process on the machine, which is too slow for every test.
_KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def children(pid):
    """The pids of a process's children, zombies included."""
    found = []
    with contextlib.suppress(OSError, psutil.NoSuchProcess):
        if not _KERNEL_LISTS_CHILDREN:
            return [child.pid for child in psutil.Process(pid).children()]
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                found += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split())
    return found


def _walk(pid):
    return {found for child in children(pid) for found in (child, *_walk(child))}


def descendants(pid):
    # A process whose parent dies during a walk moves to a part of the tree that was already read.
    return _walk(pid) | _walk(pid)


def alive(pid):
    """Whether a process runs. Orphans stay zombies until the test ends, so that it exists is not enough."""
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return False


def living(pids):
    """A psutil.Process for each of `pids` that runs."""
    found = []
    for pid in sorted(filter(alive, pids)):
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(psutil.Process(pid))
    return found


def describe(process):
    try:
        return f"{process.pid} ({' '.join(process.cmdline())[:200] or process.name()})"
    except psutil.Error:
        return str(process.pid)


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
