"""A small event loop. asyncio would cost each host several times the agent's start-up and memory."""

from __future__ import annotations

import collections
import contextlib
import os
import selectors
import signal
import time
from typing import Callable, Iterable

Callback = Callable[[], None]


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, Callback]] = []
        self._ready: collections.deque[Callback] = collections.deque()
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_write, False)
        self.watch(self._wake_read, self._awake)
        self.running = True

    def watch(self, fd: int, callback: Callback, write: bool = False) -> None:
        if fd not in self._selector.get_map():
            self._selector.register(fd, selectors.EVENT_WRITE if write else selectors.EVENT_READ, callback)

    def unwatch(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def later(self, seconds: float, callback: Callback) -> None:
        self._timers.append((time.monotonic() + seconds, callback))

    def soon(self, callback: Callback) -> None:
        """Run `callback` in the loop. Safe from other threads and from signal handlers."""
        self._ready.append(callback)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_write, b"\0")

    def on_signals(self, numbers: Iterable[int], callback: Callback) -> None:
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda *_: self.soon(callback))

    def run(self) -> None:
        while self.running:
            due = min((when for when, _ in self._timers), default=None)
            for key, _ in self._selector.select(None if due is None else max(0, due - time.monotonic())):
                # An earlier callback of this round may have closed the descriptor.
                if self._selector.get_map().get(key.fd) is key:
                    key.data()
            now = time.monotonic()
            self._ready.extend(callback for when, callback in self._timers if when <= now)
            self._timers = [timer for timer in self._timers if timer[0] > now]
            while self._ready:
                self._ready.popleft()()

    def _awake(self) -> None:
        os.read(self._wake_read, 4096)
