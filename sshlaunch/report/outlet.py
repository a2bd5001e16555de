"""One place that the console writes to, behind a thread, so that a stalled reader blocks nothing else."""

from __future__ import annotations

import collections
import contextlib
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from typing import TextIO

from ..runs.background import Background

# What may wait for a reader that has stalled, once the ranks are no longer held back for it.
_BACKLOG = 16 << 20
_PIECE = 64 << 10


class Outlet:
    def __init__(self, stream: TextIO | None, background: Background) -> None:
        self._background = background
        self._stream = stream
        self.fd = descriptor(stream)
        self.is_terminal = self.fd is not None and os.isatty(self.fd)
        self.skipped = False
        self._queue: collections.deque[tuple[bytes, Callable[[], None] | None]] = collections.deque()
        self._changed = threading.Condition()
        self.backlog = 0
        self._written = 0
        self._throttling = True
        self.broken = stream is None
        self._closed = False
        self._thread = background.thread("console", self._run)

    @property
    def idle(self) -> bool:
        return not self._queue

    def put(self, data: bytes, taken: Callable[[], None] | None = None) -> None:
        """Never blocks. `taken` is called once the data is written, and marks it as a rank's."""
        with self._changed:
            if taken is not None and not (data and self._throttling):
                taken()
                taken = None
                if data and self.backlog > _BACKLOG:
                    self.skipped = True
                    return
            if data:
                self.backlog += len(data)
                self._queue.append((data, taken))
                self._changed.notify_all()

    def throttle(self, on: bool) -> None:
        """Whether ranks wait for this outlet. They must not while they have only their grace to save in."""
        with self._changed:
            self._throttling = on
            if not on:
                for _, taken in self._queue:
                    if taken is not None:
                        taken()
                self._queue = collections.deque((data, None) for data, _ in self._queue)

    def drain(self, give_up: Callable[[], bool], stall: float = 0.25) -> None:
        """Wait until all is written, or nothing has been for `stall` seconds and `give_up()` agrees."""
        with self._changed:
            while self._queue:
                before, deadline = self._written, time.monotonic() + stall
                while self._queue and time.monotonic() < deadline:
                    self._changed.wait(deadline - time.monotonic())
                if self._written == before and give_up():
                    return

    def close(self) -> None:
        with self._changed:
            self._closed = self.broken = True
            stuck = bool(self._queue)
            self._changed.notify_all()
        # A write to a stalled reader cannot be called back. Its thread ends when the write does.
        if not stuck:
            self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return
                data, _ = self._queue[0]
            written = False
            # After OSError, `| head` has seen enough or the terminal is gone. The job and its logs go on.
            with self._background.guard("the console"), contextlib.suppress(OSError, ValueError):
                self._write(data)
                written = True
            self.broken |= not written
            with self._changed:
                _, taken = self._queue.popleft()
                self.backlog -= len(data)
                if taken is not None:
                    taken()
                if not self._queue:
                    self._changed.notify_all()

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        while view and not self.broken:
            if self.fd is None:
                assert self._stream is not None
                self._stream.write(data.decode("utf-8", "replace"))
                self._stream.flush()
                size = len(data)
            else:
                size = _write_some(self.fd, view[:_PIECE])
            self._written += size
            view = view[size:]


def _write_some(fd: int, data: memoryview) -> int:
    try:
        return os.write(fd, data)
    except BlockingIOError:
        poll = select.poll()
        poll.register(fd, select.POLLOUT)
        if (fd, select.POLLNVAL) in poll.poll(250):
            time.sleep(0.01)  # macOS cannot poll a terminal.
        return 0


def descriptor(stream: TextIO | None) -> int | None:
    """None for a stand-in such as Jupyter's, whose descriptor does not lead to where the user looks."""
    if stream is not None and id(stream) in (id(sys.__stdout__), id(sys.__stderr__)):
        with contextlib.suppress(OSError, ValueError):
            os.fstat(stream.fileno())
            stream.flush()
            return stream.fileno()
    return None
