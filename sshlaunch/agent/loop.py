"""A small event loop. asyncio would cost each host several times the agent's start-up and memory."""

from __future__ import annotations

import os
import select
import time

from .lean import TYPE_CHECKING, signal, suppress

if TYPE_CHECKING:
    from typing import Callable, Iterable

    Callback = Callable[[], None]


class Loop:
    def __init__(self) -> None:
        # epoll reports in the order of events, which keeps a rank's two streams nearly in order. It counts
        # in seconds, and poll in milliseconds.
        self._poll = select.epoll() if hasattr(select, "epoll") else select.poll()
        self._second = 1 if hasattr(select, "epoll") else 1000
        self._watched: dict[int, Callback] = {}
        self._unwatched: set[int] = set()
        self._timers: list[tuple[float, Callback]] = []
        self._ready: list[Callback] = []
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_write, False)
        self.watch(self._wake_read, self._awake)
        self.running = True

    def watch(self, fd: int, callback: Callback, write: bool = False) -> None:
        if fd not in self._watched:
            self._watched[fd] = callback
            self._poll.register(fd, select.POLLOUT if write else select.POLLIN)

    def unwatch(self, fd: int) -> None:
        if self._watched.pop(fd, None) is not None:
            self._unwatched.add(fd)
            self._poll.unregister(fd)

    def later(self, seconds: float, callback: Callback) -> None:
        self._timers.append((time.monotonic() + seconds, callback))

    def soon(self, callback: Callback) -> None:
        """Run `callback` in the loop. Safe from other threads and from signal handlers."""
        self._ready.append(callback)
        with suppress(BlockingIOError):
            os.write(self._wake_write, b"\0")

    def on_signals(self, numbers: Iterable[int], callback: Callback) -> None:
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda *_: self.soon(callback))

    def run(self) -> None:
        while self.running:
            # The kernel takes no more than 24 days, so a far timer is waited for in steps.
            wait = min([3600.0, *(when - time.monotonic() for when, _ in self._timers)])
            self._unwatched.clear()
            for fd, _ in self._poll.poll(max(0, wait) * self._second):
                # An earlier callback of this round may have closed the descriptor, and another reused its number.
                if fd not in self._unwatched:
                    self._watched[fd]()
            now = time.monotonic()
            self._ready.extend([callback for when, callback in self._timers if when <= now])
            self._timers = [timer for timer in self._timers if timer[0] > now]
            while self._ready:
                self._ready.pop(0)()

    def _awake(self) -> None:
        os.read(self._wake_read, 4096)
