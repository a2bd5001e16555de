"""The thread between the supervisor and everything that can be slow: the disk and the console."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Mapping
from typing import Any

from .. import events
from .console import Console
from .diagnosis import Report
from .folder import RunFolder
from .recorder import Recorder

_TICK = 0.1


class Reporter:
    """Raises InputError if the run folder cannot be made. With no folder, nothing is stored."""

    def __init__(self, console: Console, folder: RunFolder | None, about: Mapping[str, Any]) -> None:
        self._console = console
        self._queue: queue.SimpleQueue[events.Event | None] = queue.SimpleQueue()
        self._recorder = None if folder is None else Recorder(folder, about, self._warn)
        if self._recorder is not None:
            self._recorder.create()
        self._thread = threading.Thread(target=self._run, name="sshlaunch-report", daemon=True)
        self._thread.start()

    def emit(self, event: events.Event) -> None:
        """Never blocks, from any thread."""
        self._queue.put(event)

    def close(self, outcome: events.Outcome, report: Report) -> None:
        self._queue.put(None)
        self._thread.join()
        if self._recorder is not None:
            self._recorder.close(outcome, report.text if outcome.reason != "succeeded" else "")

        def last_words() -> None:
            if report.text and (outcome.reason != "succeeded" or outcome.unclean):
                self._console.say(report.text, "1" if outcome.reason in ("stopped", "succeeded") else "1;31")
            elif report.text:
                self._console.handle(events.Notice("info", report.text))

        self._console.close(last_words)

    def _warn(self, text: str) -> None:
        self._console.handle(events.Notice("warning", text))

    def _run(self) -> None:
        next_tick = time.monotonic() + _TICK
        while True:
            with contextlib.suppress(queue.Empty):
                event = self._queue.get(timeout=max(0, next_tick - time.monotonic()))
                if event is None:
                    return
                # The log first, so that what has been seen on the console is on the disk.
                if self._recorder is not None:
                    self._recorder.handle(event)
                self._console.handle(event)
            if time.monotonic() >= next_tick:
                self._console.tick()
                next_tick = time.monotonic() + _TICK
