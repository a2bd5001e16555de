"""The first process on a host. It forks the agent, and cleans up after it however it ends."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from typing import NoReturn

from . import processes, serve
from .wire import Message


def main(settings: Message, sources: dict[str, str]) -> NoReturn:
    processes.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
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
        traceback.print_exc()
    finally:
        _sweep()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _make_scratch() -> str:
    parent = tempfile.gettempdir()
    # It holds a socket, whose path is limited to about 100 bytes, and goes on PYTHONPATH.
    usable = len(os.fsencode(parent)) <= 60 and os.pathsep not in parent
    return tempfile.mkdtemp(prefix="sshlaunch-", dir=parent if usable else "/tmp")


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
        print(f"the agent was killed by {signal.Signals(-status).name}", file=sys.stderr, flush=True)


def _sweep() -> None:
    """Kill at once: with the agent gone, nothing reads the ranks' output any more."""
    deadline = time.monotonic() + 1
    while processes.kill_descendants() and time.monotonic() < deadline:
        if not list(processes.reap()):
            time.sleep(0.01)
