"""Finding and ending the processes that descend from a test."""

import contextlib
import os

import psutil


def children(pid):
    """The pids of a process's children, zombies included. psutil would read every process of the machine."""
    found = []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with (
                contextlib.suppress(FileNotFoundError, ProcessLookupError),
                open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as listing,
            ):
                found += map(int, listing.read().split())
    return found


def _walk(pid):
    found = [pid]
    for parent in found:
        found += children(parent)
    return set(found[1:])


def descendants(pid):
    # A process whose parent dies during a pass may be listed under a parent that the pass never finds.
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
