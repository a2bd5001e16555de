"""Finding the run that a command means, and asking its supervisor."""

from __future__ import annotations

import json
from typing import Any

from ..errors import InputError
from ..runs import control
from ..runs.stored import StoredRun, find_run

# Hosts get 8 s to answer the supervisor.
_TIMEOUT = 15


def run_name(words: list[str]) -> str | None:
    if len(words) > 1:
        raise InputError(f"expected one run at most, got {len(words)}. `sshlaunch ps` lists yours")
    if words == [""]:
        raise InputError("the run's id is empty. `sshlaunch ps` lists yours")
    return words[0] if words else None


def live_run(words: list[str]) -> StoredRun:
    return running(find_run(run_name(words)))


def running(run: StoredRun) -> StoredRun:
    if run.status == "elsewhere":
        raise InputError(
            f"run {run.folder.run_id} is supervised on {run.record['hostname']}. Run this command there"
        )
    if run.status != "running":
        raise InputError(f"run {run.folder.run_id} is over ({run.status}). `sshlaunch logs` shows its output")
    return run


def ask(run: StoredRun, order: str, otherwise: object = None) -> Any:
    """The supervisor's answer. Without one this returns `otherwise`, or if that is None, raises."""
    try:
        answer = control.call(run.folder.control, order, _TIMEOUT)
    except TimeoutError:
        pid = run.record["pid"]
        raise InputError(
            f"the supervisor (pid {pid}) does not answer. If it is suspended: kill -CONT {pid}"
        ) from None
    if not answer and otherwise is None:
        raise unanswered(run, order)
    return json.loads(answer) if answer else otherwise


def unanswered(run: StoredRun, order: str) -> InputError:
    if "suspects" in run.record:
        return InputError(f"run {run.folder.run_id} has just ended. `sshlaunch logs` shows its output")
    return InputError(f"run {run.folder.run_id} was started by an older sshlaunch, which has no `{order}`")
