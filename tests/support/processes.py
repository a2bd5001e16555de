"""Finding and ending the processes that descend from a test."""

import collections
import contextlib
import os

import psutil


def _children_by_parent():
    # One pass with plain calls. psutil makes a slower one for each parent, and every test asks several times.
    found = collections.defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
            try:
                stat = os.read(descriptor, 512)
            finally:
                os.close(descriptor)
        except OSError:
            continue
        found[int(stat.rpartition(b")")[2].split(None, 2)[1])].append(int(pid))
    return found


def children(pid):
    """The pids of a process's children, zombies included."""
    return _children_by_parent()[pid]


def _walk(pid):
    tree, found = _children_by_parent(), [pid]
    for parent in found:
        found += tree.pop(parent, ())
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
