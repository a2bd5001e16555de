"""The one report with which a run ends."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ..agent.processes import signal_name
from ..hosts import fold, name_ranks
from ..runs.events import Bug, Outcome, Problem, RankExited
from ..runs.folder import RunFolder
from ..textfile import printable
from . import hints, stacks, tracebacks

_TRACEBACK_LINES, _LAST_LINES, _LINE_WIDTH = 30, 12, 500


@dataclass(frozen=True)
class Report:
    text: str
    # The few lines that an exception carries.
    summary: str


def explain(outcome: Outcome, folder: RunFolder | None) -> Report:
    headline, body, gist = _account(outcome, folder) if outcome.bug is None else _own_fault(outcome.bug)
    if outcome.killed and outcome.reason == "stopped":
        were = "were" if len(outcome.killed) > 1 else "was"
        body[:0] = gist = [
            f"{name_ranks(outcome.killed)} did not exit in time and {were} killed, so a save may be incomplete. "
            "--grace gives more time"
        ]
    if outcome.unclean:
        body += ["not known to be clean:", *(f"  {line}" for line in table(outcome.unclean))]
    if folder and not outcome.bug and any(attempt.plan != outcome.plan for attempt in outcome.attempts):
        body += _history(outcome, folder)
    headline = headline or ("succeeded" if body else "")

    def compose(lines: list[str]) -> str:
        return "\n".join(
            [printable(headline), *(f"  {printable(line.expandtabs())}".rstrip() for line in lines)]
        )

    return Report(compose(body), compose(gist))


def _own_fault(bug: Bug) -> tuple[str, list[str], list[str]]:
    headline = f"internal error in {bug.where}, so the run was stopped"
    plea = "This is a bug in sshlaunch, and no fault of your script or your hosts. Please report it with this text"
    lines = ["", *(f"  {line}" for line in bug.traceback.splitlines()), "", plea]
    return headline, lines, lines


def _history(outcome: Outcome, folder: RunFolder) -> list[str]:
    lines = [
        f"  {folder.attempt(number).name}: {_account(attempt, folder)[0] or attempt.reason}"
        for number, attempt in enumerate(outcome.attempts)
    ]
    return [
        f"attempts, with their logs in {folder.path}:",
        *(lines if len(lines) <= 12 else [lines[0], "  ...", *lines[-10:]]),
    ]


def _account(outcome: Outcome, folder: RunFolder | None) -> tuple[str, list[str], list[str]]:
    """The headline, the lines below it, and the gist of those."""
    logs = [f"logs: {folder.path}"] if folder and outcome.plan else []
    if outcome.culprit is not None:
        headline, body, gist = _blame(outcome, outcome.culprit, folder)
    elif outcome.reason == "hung":
        places = stacks.describe(outcome.stacks)
        hint = hints.for_hang(" ".join(frame[0] for stack in outcome.stacks.values() for frame in stack))
        headline, gist = f"the job hung: {outcome.cause}", places[:1]
        body = [*places, "", *([f"hint: {hint}"] if hint else []), *logs]
    elif outcome.problems or outcome.reason == "failed":
        failed = [
            Problem(ended.host, _how(ended))
            for ended in outcome.exits
            if ended.returncode and not ended.signalled
        ]
        problems = [*outcome.problems, *([] if outcome.cause else failed)]
        hosts = len({problem.host for problem in problems})
        count = f"{hosts} host{'s' * (hosts != 1)}"
        start = "could not go on: problems on" if outcome.attempts else "nothing was started: problems on"
        headline = outcome.cause or f"{'failed on' if outcome.plan else start} {count}"
        gist = table(problems)
        body = gist + logs
    elif outcome.reason == "stopped":
        headline, body, gist = f"stopped by {outcome.cause}", logs, []
    else:
        headline, body, gist = outcome.cause, [], []
    return headline, body, gist


def table(problems: Iterable[Problem]) -> list[str]:
    """Each problem once, beside all the hosts that have it."""
    groups: dict[str, list[str]] = {}
    for problem in problems:
        groups.setdefault(problem.text, []).append(problem.host)
    rows = [(fold(hosts), text.split("\n")) for text, hosts in groups.items()]
    width = max((len(hosts) for hosts, _ in rows if len(hosts) <= 30), default=0)
    return [
        f"{'' if index else hosts:{width}}  {line}"
        for hosts, lines in rows
        for index, line in enumerate(lines)
    ]


def _blame(
    outcome: Outcome, culprit: RankExited, folder: RunFolder | None
) -> tuple[str, list[str], list[str]]:
    assert outcome.plan is not None
    python = next(node.python for node in outcome.plan.nodes if node.host.label == culprit.host)
    stream, traceback = tracebacks.own_traceback(culprit.out, culprit.err)
    lines = traceback or tracebacks.clean_lines(getattr(culprit, stream))
    lines = [
        line[:_LINE_WIDTH]
        for line in lines
        if line.strip() and not hints.EXIT_NOISE.search(line[:_LINE_WIDTH])
    ]
    shown = _shortened(lines) if traceback else lines[-_LAST_LINES:]
    hint = hints.for_failure(culprit, python)
    advice = [f"hint: {hint}"] if hint else []
    log = [f"log: {folder.log(culprit.attempt, culprit.rank, stream)}"] if folder else []
    body = ["", *(f"  {line}" for line in shown or ["(it wrote nothing)"]), "", *advice, *log]
    error = tracebacks.root_error(traceback).split("\n")[:1]
    error += shown[-1:] if shown[-1:] != error else []
    headline = f"rank {culprit.rank} on {culprit.host} {_how(culprit)}"
    return headline, body + _aftermath(outcome, culprit), error + advice + log


def _shortened(lines: list[str]) -> list[str]:
    """Keep where the first error began, that error itself, and the last lines, which may tell of another."""
    lines = [line for line in lines if line.strip(" ^~")]
    if len(lines) <= _TRACEBACK_LINES:
        return lines
    error = next((index for index, line in enumerate(lines) if index and not line[0].isspace()), len(lines))
    kept = {*range(7), *range(error - 12, error + 5), *range(len(lines) - 4, len(lines))}
    return [
        line if index in kept else "  ..." for index, line in enumerate(lines) if {index, index - 1} & kept
    ]


def _aftermath(outcome: Outcome, culprit: RankExited) -> list[str]:
    others = [ended for ended in outcome.exits if ended.rank != culprit.rank]
    fell = [ended.rank for ended in others if ended.returncode and not ended.signalled]
    stopped = [ended.rank for ended in others if ended.signalled]
    parts = [f"{name_ranks(fell)} also failed"] if fell else []
    parts += [f"{name_ranks(stopped)} {'were' if len(stopped) > 1 else 'was'} stopped"] if stopped else []
    return [f"after it: {'; '.join(parts)}"] if parts else []


def _how(ended: RankExited) -> str:
    if ended.signalled:
        return "was still running when the others lost it"
    if ended.returncode == 0:
        return "exited with code 0 while other ranks still needed it"
    if ended.returncode > 0:
        return f"failed with exit code {ended.returncode}"
    return f"was killed by {signal_name(-ended.returncode)}"
