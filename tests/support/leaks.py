"""The check, after every test, that it left no process, thread, descriptor or temporary file."""

import contextlib
import fnmatch
import os
import shutil
import threading

from support.processes import children, descendants, describe, kill, living
from support.waiting import poll


def _descriptors():
    found = set()
    for number in os.listdir("/proc/self/fd"):
        # The listing includes the descriptor that made it, which is closed by now.
        with contextlib.suppress(FileNotFoundError):
            found.add(f"{number} ({os.readlink(f'/proc/self/fd/{number}')})")
    return found


class LeakCheck:
    """Compares this process and its descendants with how they were when the check was made.

    This process is a subreaper and starts every test host, so its descendants include orphans and
    whatever runs on those hosts.
    """

    def __init__(self, tmp):
        # Seconds that things get to end by themselves.
        self.patience = 5
        self._tmp = tmp
        self._pids = descendants(os.getpid())
        self._threads = set(threading.enumerate())
        self._descriptors = _descriptors()
        self._groups = []
        self._owned = contextlib.ExitStack()
        # torch makes this cache folder as soon as an optimiser is used, and means it to stay.
        self._allowed = ["torchinductor_*"]

    def watch(self, group):
        """Include the temporary folders of a Cluster or Network."""
        self._groups.append(group)
        return group

    def own(self, group):
        """Also close it, but only after looking: closing would destroy the evidence."""
        return self.watch(self._owned.enter_context(group))

    def allow_files(self, pattern):
        """Accept temporary files whose names match a glob, such as those of a script killed on purpose."""
        self._allowed.append(pattern)

    def finish(self):
        """Return a line for each leak, after killing the processes and removing the files among them."""
        with self._owned:
            leaks = []
            if not poll(lambda: not self._processes() and not self._files(), self.patience):
                leaks += [f"process {describe(process)}" for process in self._processes()]
                leaks += [f"temporary file {path}" for path in self._files()]
                poll(self._kill_processes, 10)
            self._remove_files()
        self._reap()
        poll(lambda: not self._held(), self.patience)
        return leaks + self._held()

    def _processes(self):
        expected = self._pids.union(*(group.own_pids() for group in self._groups))
        return living(descendants(os.getpid()) - expected)

    def _files(self):
        folders = [self._tmp, *(host.tmp for group in self._groups for host in group.hosts.values())]
        paths = [path for folder in folders for path in folder.iterdir()]
        return [path for path in paths if not any(fnmatch.fnmatch(path.name, p) for p in self._allowed)]

    def _held(self):
        threads = [f"thread {thread.name}" for thread in set(threading.enumerate()) - self._threads]
        return threads + [f"descriptor {entry}" for entry in sorted(_descriptors() - self._descriptors)]

    def _kill_processes(self):
        processes = self._processes()
        kill(processes)
        return not processes

    def _remove_files(self):
        # A shared host must be clean for the next test, which allows other names.
        self._allowed = []
        for path in self._files():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _reap(self):
        for pid in set(children(os.getpid())) - self._pids:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
