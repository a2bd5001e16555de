"""What each command does with its parsed words. Each returns the exit status."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import shlex
import sys
from typing import TYPE_CHECKING, Any

from .. import launch
from ..errors import InputError
from ..inputs.request import JobRequest, read_job
from ..inputs.secrets import stored_arguments
from ..inputs.slips import misplaced_option
from ..inputs.spec import ClusterSpec, CommandSpec, JobSpec
from ..launch.run import Run
from ..plan.preview import preview
from ..runs.results import RunResult
from ..textfile import printable
from .detach import detach

if TYPE_CHECKING:
    from ..launch.handed import HandedRun


def run_command(values: dict[str, Any], words: list[str]) -> int:
    if "completion" in values:
        from .completion import completion_script

        print(completion_script(values["completion"]))
        return 0
    dry_run, detached, as_json = (values.pop(name, False) for name in ("dry_run", "detach", "json"))
    if not words:
        raise InputError(
            "no script was given. Try `sshlaunch -H hostfile train.py`, or see `sshlaunch --help`"
        )
    request = read_job(JobSpec(words[0], words[1:], **values))
    if warning := misplaced_option(words[0], words[1:], values):
        request = dataclasses.replace(request, notes=(("warning", warning), *request.notes))
    if dry_run:
        _print_plan(request, as_json)
        return 0
    if detached and as_json:
        raise InputError("--detach prints only the run's id. For JSON, ask `sshlaunch ps --json` afterwards")
    if request.spec.supervisor:
        result = _finish(launch.hand_over(request, until_up=detached), as_json)
        if detached and result.attempts and not result.returncode:
            print(result.run_id)
        return result.returncode
    if detached:
        return detach(lambda on_up: _finish(launch.start_job(request, on_up=on_up)).returncode)
    return _finish(launch.start_job(request), as_json).returncode


def exec_command(values: dict[str, Any], words: list[str]) -> int:
    as_json = values.pop("json", False)
    # Joined as ssh and pdsh join them, so that a quoted pipeline and plain words both work.
    return _finish(launch.start_command(CommandSpec(" ".join(words), **values)), as_json).returncode


def pull_command(values: dict[str, Any], words: list[str]) -> int:
    if len(words) not in (1, 2) or not all(words) or words[-1].startswith("-"):
        raise InputError("expected `sshlaunch pull [OPTIONS] PATH [DEST]`. See `sshlaunch pull --help`")
    return _finish(launch.start_pull(ClusterSpec(**values), words[0], [*words, "."][1])).returncode


def _finish(run: Run | HandedRun, as_json: bool = False) -> RunResult:
    run.wait()
    result = run.result()
    if as_json:
        # The status is the job's, whether or not anybody takes this line.
        with contextlib.suppress(OSError):
            print(json.dumps(dataclasses.asdict(result), default=str), flush=True)
    return result


def _print_plan(request: JobRequest, as_json: bool) -> None:
    for level, text in request.notes:
        print(f"sshlaunch: {'warning: ' * (level == 'warning')}{text}", file=sys.stderr)
    plan, rank_command = preview(request)
    if as_json:
        print(json.dumps(plan, indent=2))
        return
    nodes = plan["nodes"]
    shared = {
        name: value
        for name, value in nodes[0]["env"].items()
        if all((name, value) in n["env"].items() for n in nodes)
    }

    def variables(env: dict[str, str | None]) -> list[str]:
        return [
            f"  {name}={'<found at launch>' if value is None else value}"
            for name, value in sorted(env.items())
        ]

    lines = [
        f"world size: {plan['world_size'] or '<found at launch>'}",
        f"each rank runs: {shlex.join(stored_arguments(rank_command))}",
    ]
    lines += ["on every host:", *variables(shared)]
    for node in nodes:
        lines += [f"{node['host']}: node rank {node['node_rank']}, slots: {node['slots'] or '<its GPUs>'}"]
        lines += [f"  $ {shlex.join(stored_arguments(node['command']))}"]
        lines += variables({name: value for name, value in node["env"].items() if name not in shared})
    print("\n".join(map(printable, lines)))
