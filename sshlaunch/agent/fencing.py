"""After a broken connection: making sure, as the new agent, that nothing of the old one's attempt lives."""

from __future__ import annotations

import os
import time

from . import machine, processes
from .lean import signal, suppress
from .wire import Message

# Tells an agent that its supervisor has given it up. It does nothing to any other process.
RETIRE = signal.SIGURG


def identity() -> Message:
    """Enough for a later agent to know whether it sees the same processes, and which are this one's."""
    ours = filter(None, map(processes.find, (os.getpid(), os.getppid())))
    table = None
    with suppress(OSError):
        table = os.readlink("/proc/self/ns/pid")
    return {
        "hostname": os.uname().nodename,
        "boot": machine.read("/proc/sys/kernel/random/boot_id"),
        "table": table,
        "processes": [[process.pid, process.started] for process in ours],
    }


def end_predecessor(old: Message, scratch: str, grace: float) -> str:
    """End what the old agent ran. Returns "gone", "survives", or "unseen", as from another container."""
    now = identity()
    if not now["boot"] or now["hostname"] != old["hostname"]:
        return "unseen"
    if now["boot"] != old["boot"]:
        return "gone"
    if now["table"] != old["table"]:
        return "unseen"
    patience = time.monotonic() + grace + 2
    while time.monotonic() < patience + processes.KILL_WAIT:
        found = ((processes.find(pid), started) for pid, started in old["processes"])
        agents = [own.pid for own, started in found if own and own.started == started and own.state != "Z"]
        if agents and time.monotonic() < patience:
            orders = [(pid, number) for pid in agents for number in (signal.SIGCONT, RETIRE)]
        else:
            # With agent and keeper both dead or stuck, ranks have nobody left to end them.
            ranks = processes.with_variable(f"TORCHELASTIC_ERROR_FILE={scratch}/")
            orders = [(pid, signal.SIGKILL) for pid in ranks or agents[:1]]
        if not orders:
            return "gone"
        for pid, number in orders:
            processes.send(pid, number)
        time.sleep(0.05)
    return "survives"
