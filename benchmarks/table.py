"""The results as a Markdown table."""

from benchmarks.model import UNITS, Row
from benchmarks.results import Result, show, summary
from benchmarks.scenarios import SCENARIOS

_HEADER = ["Work", "Runs", "sshlaunch", "Against", "Ratio", "Target", "Result"]


def render(results: dict[str, Result]) -> str:
    lines = [_HEADER, ["---"] * len(_HEADER)]
    machines: dict[str, list[str]] = {}
    for name, scenario in SCENARIOS.items():
        if name not in results:
            continue
        result = results[name]
        machines.setdefault(result["machine"], []).append(name)
        for index, row in enumerate(scenario.rows):
            if index == 0:
                work = f"{scenario.title}: {row.label}" if row.label else scenario.title
                opening = [work, str(len(result["samples"].get(row.subject, [])))]
            else:
                opening = [f"… {row.label}" if row.label else "", ""]
            lines.append([*opening, *_cells(row, result)])
    notes = [
        f"Measured on {machine}" + (f": {', '.join(names)}." if len(machines) > 1 else ".")
        for machine, names in machines.items()
    ]
    table = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join([*table, "", "Medians. All hosts share one machine's cores.", *notes])


def _cells(row: Row, result: Result) -> list[str]:
    ours = judged = summary(result, row.subject, row.figure)
    against = ratio = target = verdict = ""
    if row.against:
        theirs = summary(result, row.against, row.figure)
        judged = ours / theirs if ours is not None and theirs else None
        against = f"{row.against}: {show(theirs, row.figure)}"
        ratio = "" if judged is None else f"{judged:.2f}x"
    if row.limit is not None:
        target = f"≤ {row.limit:g}" + ("x" if row.against else f" {UNITS[row.figure]}".rstrip())
        verdict = "met" if judged is not None and judged <= row.limit else "**missed**"
    if row.least is not None:
        target = f"≥ {row.least:g} {UNITS[row.figure]}"
        verdict = "met" if ours is not None and ours >= row.least else "**missed**"
    return [show(ours, row.figure), against, ratio, target, verdict]
