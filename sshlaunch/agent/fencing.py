"""After a broken connection: making sure, as the new agent, that nothing of the old one's attempt lives."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from typing import Literal, TypedDict

from . import machine, processes

# Tells an agent that its supervisor has given it up. It does nothing to any other process.
RETIRE = signal.SIGURG


# "unseen" is the answer from another container, which does not see the old agent's processes.
Answer = Literal["gone", "survives", "unseen"]


class Identity(TypedDict):
    """Enough for a later agent to know whether it sees the same processes, and which are this one's."""

    hostname: str
    boot: str
    table: str | None
    # When the agent and its keeper began, by pid.
    processes: dict[str, int]


def identity() -> Identity:
    ours = filter(None, map(processes.find, (os.getpid(), os.getppid())))
    table = None
    with suppress(OSError):
        table = os.readlink("/proc/self/ns/pid")
    return {
        "hostname": os.uname().nodename,
        "boot": machine.read("/proc/sys/kernel/random/boot_id"),
        "table": table,
        "processes": {str(process.pid): process.started for process in ours},
    }


def end_predecessor(old: Identity, scratch: str, grace: float) -> Answer:
    """End what the old agent ran."""
    now = identity()
    if now == old:
        # It is calling again, which it does only once it is clean.
        return "gone"
    if not now["boot"] or now["hostname"] != old["hostname"]:
        return "unseen"
    if now["boot"] != old["boot"]:
        return "gone"
    if now["table"] != old["table"]:
        return "unseen"
    patience = time.monotonic() + grace + 2
    while time.monotonic() < patience + processes.KILL_WAIT:
        found = ((processes.find(int(pid)), started) for pid, started in old["processes"].items())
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


CALLS = (end_predecessor,)
