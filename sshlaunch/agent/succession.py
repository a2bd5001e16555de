"""After a broken connection: making sure, as the new agent, that nothing of the old one's attempt lives."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import time

from . import machine, processes
from .wire import Message

# Tells an agent that its supervisor has given it up. It does nothing to any other process.
RETIRE = signal.SIGURG


def identity() -> Message:
    """Enough for a later agent to know whether it sees the same processes, and which are this one's."""
    ours = filter(None, map(processes.find, (os.getpid(), os.getppid())))
    table = None
    with contextlib.suppress(OSError):
        table = os.readlink("/proc/self/ns/pid")
    return {
        "hostname": socket.gethostname(),
        "boot": machine.read("/proc/sys/kernel/random/boot_id"),
        "table": table,
        "processes": [[process.pid, process.started] for process in ours],
    }


def confirm_gone(old: Message, scratch: str, timeout: float) -> bool:
    """End what the old agent ran. False where that is out of sight, as in another container, or survives."""
    now = identity()
    if not now["boot"] or now["hostname"] != old["hostname"]:
        return False
    if now["boot"] != old["boot"]:
        return True
    if now["table"] != old["table"]:
        return False
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        found = ((processes.find(pid), started) for pid, started in old["processes"])
        agents = [process for process, started in found if process and process.started == started]
        targets = [(process.pid, RETIRE) for process in agents if process.state != "Z"]
        # With agent and keeper both killed, ranks have nobody left to end them.
        mark = f"TORCHELASTIC_ERROR_FILE={scratch}/"
        targets = targets or [(pid, signal.SIGKILL) for pid in processes.with_variable(mark)]
        if not targets:
            return True
        for pid, number in targets:
            processes.send(pid, number)
        time.sleep(0.05)
    return False
