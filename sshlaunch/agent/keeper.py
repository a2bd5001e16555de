"""The first process on a host. It forks the agent, and cleans up after it however it ends."""

from __future__ import annotations

import os
import sys
import time

from . import processes, programs, serve
from .lean import TYPE_CHECKING, signal, suppress
from .wire import Message

if TYPE_CHECKING:
    from typing import NoReturn


def main(settings: Message, sources: dict[str, str]) -> NoReturn:
    signal.alarm(0)
    if sys.warnoptions:
        # PYTHONWARNINGS is meant for the ranks. With "error", Python 3.15 would raise at each of our forks.
        import warnings

        warnings.simplefilter("ignore")
    processes.adopt_orphans()
    programs.withhold_descriptors()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    setup = os.environ.pop("SSHLAUNCH_SETUP", None)
    scratch = _make_scratch()
    # Held until each process has its handlers, and then delivered rather than lost.
    signal.pthread_sigmask(signal.SIG_SETMASK, serve.END_SIGNALS)
    agent = os.fork()
    try:
        if agent == 0:
            # Its own session, so that one signal to a process group cannot take both processes.
            os.setsid()
            processes.adopt_orphans()
            serve.Agent(settings, sources, scratch).run()
        else:
            _outlive(agent)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        _sweep()
        if setup and agent:
            for pid in set(processes.with_variable(f"SSHLAUNCH_SETUP={setup}")) - _ancestors():
                processes.send(pid, signal.SIGKILL)
        _remove(scratch)
        os._exit(0)


def _make_scratch() -> str:
    """By hand, as is its removal: tempfile and shutil are costly to import."""
    for parent in (os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp", "/dev/shm", os.path.expanduser("~")):
        # It holds a socket, whose path is limited to about 100 bytes, and goes on PYTHONPATH.
        if os.path.isabs(parent) and len(os.fsencode(parent)) <= 60 and os.pathsep not in parent:
            path = os.path.join(parent, f"sshlaunch-{os.urandom(6).hex()}")
            with suppress(OSError):
                os.mkdir(path, 0o700)
                return path
    sys.exit("no temporary folder can be made here. Free some space in /tmp, or set TMPDIR in --setup")


def _remove(scratch: str) -> None:
    for folder, subfolders, files in os.walk(scratch, topdown=False):
        for name in files + subfolders:
            with suppress(OSError):
                os.unlink(os.path.join(folder, name))
        with suppress(OSError):
            os.rmdir(folder)


def _outlive(agent: int) -> None:
    # Standard output stays open here, so the supervisor sees it end only when the host is clean.
    os.close(0)
    for number in serve.END_SIGNALS:
        signal.signal(number, lambda number, _: processes.send(agent, number))
    for number in serve.IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    status = processes.returncode(os.waitpid(agent, 0)[1])
    signal.pthread_sigmask(signal.SIG_SETMASK, serve.END_SIGNALS)
    if status < 0:
        from signal import Signals

        print(f"the agent was killed by {Signals(-status).name}", file=sys.stderr, flush=True)


def _sweep() -> None:
    """Kill at once: with the agent gone, nothing reads the ranks' output any more."""
    deadline = time.monotonic() + 1
    while processes.kill_descendants() and time.monotonic() < deadline:
        if not list(processes.reap()):
            time.sleep(0.01)


def _ancestors() -> set[int]:
    """A wrapper is among them, and it began after the set-up too."""
    found = set()
    process = processes.find(os.getppid())
    while process is not None:
        found.add(process.pid)
        process = processes.find(process.parent)
    return found
