"""The commands that look at runs: ps, logs, stacks and stop."""

from __future__ import annotations

import datetime
import json
import shlex
import sys
import time
from typing import Any

from ..diagnosis import stacks
from ..errors import InputError
from ..hosts import fold
from ..inputs.request import shown_ranks
from ..inputs.spec import ClusterSpec
from ..report.console import Console, Style
from ..report.replay import replay
from ..runs import control
from ..runs.background import Background
from ..runs.stored import StoredRun, all_runs, find_run
from ..textfile import printable
from .tables import aligned

_RECENT = 10
_DIED = 255


def ps_command(values: dict[str, Any], words: list[str]) -> int:
    name = _name(words)
    runs = all_runs() if name is None else [find_run(name)]
    if values.get("json"):
        print(json.dumps([_summary(run) for run in runs], indent=2))
        return 0
    shown = [run for index, run in enumerate(runs) if run.live or index < _RECENT]
    rows = [["RUN", "STATUS", "TIME", "RANKS", "HOSTS", "COMMAND"], *map(_row, shown)]
    print("\n".join(aligned(rows)))
    if len(runs) > len(shown):
        print(f"sshlaunch: older runs left out: {len(runs) - len(shown)}. --json lists all", file=sys.stderr)
    return 0


def logs_command(values: dict[str, Any], words: list[str]) -> int:
    run, follow = find_run(_name(words)), values.get("follow", False)
    ranks = shown_ranks([values["show_ranks"]] if "show_ranks" in values else [])
    background = Background()
    console = Console(
        Style(ranks, by_host=run.record["kind"] == "exec"), background, quiet=False, verbose=False
    )
    ending = None
    try:
        run = replay(run, console, follow=follow)
        ending = _obituary(run) if run.status == "died" else run.record["report"]
    except KeyboardInterrupt:
        console.hurry()
        raise
    finally:
        console.close(lambda: console.say(ending) if ending else None)
    if background.bug.done():
        raise RuntimeError(background.bug.result().traceback)
    if not follow or run.live:
        return 0
    return _DIED if run.status == "died" else int(run.record["returncode"])


def stacks_command(values: dict[str, Any], words: list[str]) -> int:
    run = _running(find_run(_name(words)))
    answer = json.loads(_order(run, "stacks") or "[]")
    found = {rank: tuple(map(tuple, frames)) for rank, frames in answer}
    if not found:
        raise InputError(f"run {run.folder.run_id} has no running rank just now. Try again in a moment")
    if values.get("json"):
        hosts = {
            rank["rank"]: rank["host"] for rank in StoredRun.read(run.folder).record["attempts"][-1]["ranks"]
        }
        frames = {
            rank: [dict(zip(("file", "line", "function"), frame, strict=True)) for frame in stack]
            for rank, stack in found.items()
        }
        print(
            json.dumps(
                [{"rank": rank, "host": hosts[rank], "stack": frames[rank]} for rank in found], indent=2
            )
        )
    else:
        print("\n".join(map(printable, stacks.describe(found))))
    return 0


def stop_command(values: dict[str, Any], words: list[str]) -> int:
    name = _name(words)
    order = f"stop {ClusterSpec(grace=values['grace']).grace}" if "grace" in values else "stop"
    run = _only_live_run() if name is None else find_run(name)
    was_live = run.live
    if (
        was_live
        and _order(_running(run), order) == b""
        and order != "stop"
        and StoredRun.read(run.folder).live
    ):
        raise InputError(
            f"run {run.folder.run_id} was started by an older sshlaunch. Stop it without --grace"
        )
    while run.live:
        time.sleep(0.05)
        run = StoredRun.read(run.folder)
    if values.get("json"):
        print(json.dumps(_summary(run), indent=2))
    when = "has ended" if was_live else "had ended already"
    text = f"run {run.folder.run_id} {when}: {run.record['report'] or run.status}"
    print(f"sshlaunch: {_obituary(run) if run.status == 'died' else text}", file=sys.stderr)
    return 0


def _order(run: StoredRun, order: str) -> bytes | None:
    try:
        return control.call(run.folder.control, order)
    except TimeoutError:
        pid = run.record["pid"]
        raise InputError(
            f"the supervisor (pid {pid}) does not answer. If it is suspended: kill -CONT {pid}"
        ) from None


def _name(words: list[str]) -> str | None:
    if len(words) > 1:
        raise InputError(f"expected one run at most, got {len(words)}. `sshlaunch ps` lists yours")
    if words == [""]:
        raise InputError("the run's id is empty. `sshlaunch ps` lists yours")
    return words[0] if words else None


def _only_live_run() -> StoredRun:
    live = [run for run in all_runs() if run.status == "running"]
    if not live:
        raise InputError("no run is live on this machine. `sshlaunch ps` lists yours")
    if len(live) > 1:
        raise InputError(
            f"{len(live)} runs are live. Name one of: {', '.join(run.folder.run_id for run in live)}"
        )
    return live[0]


def _running(run: StoredRun) -> StoredRun:
    if run.status == "elsewhere":
        raise InputError(
            f"run {run.folder.run_id} is supervised on {run.record['hostname']}. Run this command there"
        )
    if run.status != "running":
        raise InputError(f"run {run.folder.run_id} is over ({run.status}). `sshlaunch logs` shows its output")
    return run


def _obituary(run: StoredRun) -> str:
    return f"the supervisor of run {run.folder.run_id} died. Its hosts stop their ranks by themselves"


def _summary(run: StoredRun) -> dict[str, Any]:
    record, attempts = run.record, run.record["attempts"]
    copied = (
        "run_id",
        "kind",
        "program",
        "args",
        "started",
        "ended",
        "reason",
        "returncode",
        "hostname",
        "pid",
    )
    return {
        **{key: record[key] for key in copied},
        "status": run.status,
        "hosts": [node["host"] for node in attempts[-1]["nodes"]] if attempts else record["hosts"],
        "ranks": len(attempts[-1]["ranks"]) if attempts else 0,
        "attempts": len(attempts),
        "killed": record.get("killed", []),
        "log_dir": str(run.folder.path),
    }


def _row(run: StoredRun) -> list[str]:
    facts = _summary(run)
    status = {"elsewhere": f"on {facts['hostname']}", "died": "supervisor died"}.get(run.status, run.status)
    status += f" ({facts['returncode']})" if run.status == "failed" else ""
    status += f", attempt {facts['attempts'] - 1}" if facts["attempts"] > 1 else ""
    now = datetime.datetime.now(datetime.timezone.utc)
    end = datetime.datetime.fromisoformat(facts["ended"]) if facts["ended"] else now
    seconds = max(0, round((end - datetime.datetime.fromisoformat(facts["started"])).total_seconds()))
    time_taken = (
        "" if run.status == "died" else f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    )
    command = shlex.join([facts["program"], *facts["args"]])
    return [
        facts["run_id"],
        status,
        time_taken,
        str(facts["ranks"]),
        _cut(fold(facts["hosts"]), 30),
        _cut(command, 50),
    ]


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
