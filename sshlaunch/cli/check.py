"""The `check` command."""

from __future__ import annotations

import dataclasses
import json
import sys
from typing import Any

from .. import launch
from ..diagnosis import findings as judged
from ..errors import InputError
from ..hosts import fold
from ..plan.facts import Findings
from ..runs.events import Outcome
from .tables import aligned


def check_command(values: dict[str, Any], words: list[str]) -> int:
    as_json = values.pop("json", False)
    if words[1:]:
        raise InputError(
            f"check takes its options first, and then at most a script; got {words[1]!r:.80} after it"
        )
    findings = Findings()

    def show_table() -> None:
        if as_json or not any(findings.hosts.values()):
            return
        table = judged.rows(findings.hosts)
        print("\n".join(aligned(table)))
        if any(cell.endswith(judged.ODD) for row in table for cell in row):
            print(f"{judged.ODD} differs from the other hosts, or is likely to cause trouble")
        sys.stdout.flush()

    run = launch.start_check(values, words[0] if words else None, findings, show_table)
    run.wait()
    outcome, timing = run.outcome, findings.all_reduce
    if as_json:
        print(json.dumps(_as_json(findings, outcome), indent=2))
    elif timing is not None:
        speed = f", bus bandwidth {judged.bus_bandwidth(timing):.3g} GB/s" if timing["ranks"] > 1 else ""
        ranks = f"{timing['ranks']} rank{'s' * (timing['ranks'] > 1)}"
        print(f"ready: all-reduce of {timing['bytes'] >> 20} MiB on {ranks} by {timing['backend']}{speed}")
    elif outcome.plan is not None and outcome.reason != "stopped":
        blamed = judged.blamed(outcome)
        print(
            f"not ready: the all-reduce failed, {f'because of {fold(blamed)}' if blamed else 'on all hosts alike'}"
        )
    return outcome.returncode


def _as_json(findings: Findings, outcome: Outcome) -> dict[str, Any]:
    odd = judged.odd_ones({label: host for label, host in findings.hosts.items() if host is not None})
    timing = findings.all_reduce
    return {
        "ready": outcome.reason == "succeeded",
        "reason": outcome.reason,
        "hosts": [
            {
                "host": label,
                **(dataclasses.asdict(host) if host else {}),
                "odd": odd.get(label, []),
                "problems": [problem.text for problem in outcome.problems if problem.host == label],
            }
            for label, host in findings.hosts.items()
        ],
        "all_reduce": timing and {**timing, "bus_bandwidth_gb_s": judged.bus_bandwidth(timing)},
        "blame": judged.blamed(outcome),
    }
