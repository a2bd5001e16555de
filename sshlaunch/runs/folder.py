"""The names of a run's files, and where runs are found."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def new(cls, log_dir: str | os.PathLike[str] | None) -> RunFolder:
        """A fresh name. Ids sort by the time at which they were made."""
        parent = Path(os.path.abspath(os.path.expanduser(log_dir))) if log_dir else index_folder()
        return cls(parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")

    @property
    def run_id(self) -> str:
        return self.path.name

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def next_record(self) -> Path:
        return self.path / ".run.json.next"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def control(self) -> Path:
        """Not in the folder itself, which --log-dir may put on a file system that holds no sockets."""
        return index_folder().parent / "control" / self.run_id

    def attempt(self, attempt: int) -> Path:
        return self.path / f"attempt-{attempt}"

    def line_index(self, attempt: int) -> Path:
        return self.attempt(attempt) / "lines.index"

    def log(self, attempt: int, rank: int, stream: str) -> Path:
        return self.attempt(attempt) / f"rank-{rank}.{stream}"


def index_folder() -> Path:
    """Holds every run of this user: the folder itself, or a link to where --log-dir put it."""
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "sshlaunch", "runs")
