"""A script that runs a server, and ends it and all its sessions when their owner is done or dead.

Usage: python _keeper.py COMMAND...

sshd does not signal its sessions when it exits, and they detach from it. As a subreaper, this
process inherits whatever they leave. A byte or end of input on stdin tells it to finish.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys

EXITED = "The server exited"
_PR_SET_CHILD_SUBREAPER = 36


def become_subreaper() -> None:
    """Make orphaned descendants children of this process instead of init's."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def _children() -> list[int]:
    children = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(pid))
    return children


def _kill_descendants() -> None:
    # One generation at a time: the pid of a child that we have not reaped cannot have been reused.
    while True:
        killed = []
        for pid in _children():
            with contextlib.suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
                killed.append(pid)
        if not killed:
            return
        for pid in killed:
            os.waitpid(pid, 0)


def _reap(server: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            if pid == server:
                print(f"{EXITED} with status {os.waitstatus_to_exitcode(status)}.", flush=True)


def main(command: list[str]) -> None:
    owner = os.getppid()
    become_subreaper()
    wakeup, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_writer)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    server = os.posix_spawnp(
        command[0],
        command,
        os.environ,
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        # An owner under nohup must not hand ignored signals down to the sessions.
        setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
    )
    try:
        # A fork of the owner holds our stdin open, so end of input alone could miss the owner's death.
        while os.getppid() == owner:
            ready, _, _ = select.select([0, wakeup], [], [], 1)
            if 0 in ready or (wakeup in ready and signal.SIGTERM in os.read(wakeup, 4096)):
                return
            _reap(server)
    finally:
        _kill_descendants()


if __name__ == "__main__":
    main(sys.argv[1:])
