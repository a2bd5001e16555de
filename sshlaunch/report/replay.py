"""`logs`: a run's logs on the console, as they stand or as they grow."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from .. import events
from .console import Console
from .runs import StoredRun

_BLOCK = 256 * 1024
_POLL = 0.1


def replay(run: StoredRun, console: Console, *, follow: bool) -> StoredRun:
    """Returns the run as it was when the last of its logs had been shown."""
    offsets: dict[Path, int] = {}
    current = announced = 0
    while True:
        attempts = run.record["attempts"]
        if current < len(attempts):
            if announced < current:
                announced = current
                console.flush()
                console.say(f"attempt {current}")
            for rank in attempts[current]["ranks"]:
                for stream in ("out", "err"):
                    _show_new(run, current, rank["rank"], rank["host"], stream, offsets, console)
        # The record was read before the logs, so what it says is over has been shown whole.
        if current + 1 < len(attempts):
            current += 1
        elif (follow and not run.live) or not follow or console.has_no_reader:
            return run
        else:
            console.tick()
            time.sleep(_POLL)
            run = StoredRun.read(run.folder)


def _show_new(
    run: StoredRun,
    attempt: int,
    rank: int,
    host: str,
    stream: str,
    offsets: dict[Path, int],
    console: Console,
) -> None:
    path = run.folder.log(attempt, rank, stream)
    offset = offsets.get(path, 0)
    if not console.shows(rank, stream):
        return
    with contextlib.suppress(FileNotFoundError):
        # Only up to the size that it has now, or one talkative rank would keep the others from their turn.
        size = path.stat().st_size
        if size > offset:
            with path.open("rb") as file:
                file.seek(offset)
                while offset < size and (data := file.read(min(_BLOCK, size - offset))):
                    offset = offsets[path] = offset + len(data)
                    console.handle(events.Output(attempt, rank, host, stream, data, lambda: None))
                    console.drain()
