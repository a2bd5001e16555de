"""The file of results. It holds every sample and no verdict, so a changed target needs no new run."""

import datetime
import json
import statistics
from pathlib import Path
from typing import TypedDict

from benchmarks.model import UNITS, Samples


class Result(TypedDict):
    date: str
    machine: str
    samples: Samples


def load(path: Path) -> dict[str, Result]:
    return json.loads(path.read_text()) if path.exists() else {}


def merge(path: Path, name: str, samples: Samples, machine: str) -> None:
    """Replace one scenario's result, and keep the others."""
    rounded = {
        contender: [{key: round(value, 4) for key, value in sample.items()} for sample in runs]
        for contender, runs in samples.items()
    }
    result = Result(date=datetime.date.today().isoformat(), machine=machine, samples=rounded)
    path.write_text(json.dumps(load(path) | {name: result}, indent=1) + "\n")


def summary(result: Result, contender: str, figure: str = "time") -> float | None:
    """The median, or None if no run gave the figure. Failures add up, as a median would hide them."""
    values = [sample[figure] for sample in result["samples"].get(contender, []) if figure in sample]
    if not values:
        return None
    return sum(values) if figure == "failures" else statistics.median(values)


def show(value: float | None, figure: str = "time") -> str:
    unit = UNITS[figure]
    if value is None:
        return "none"
    if unit == "s":
        return f"{value * 1000:.0f} ms" if value < 0.2 else f"{value:.{2 if value < 10 else 1}f} s"
    return f"{value:.1f} {unit}" if unit else f"{value:.0f}"
