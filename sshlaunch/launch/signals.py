"""Taking over the process's signals for as long as it waits for a run."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_OTHERS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)


@contextlib.contextmanager
def forwarded(deliver: Callable[[signal.Signals], None]) -> Iterator[list[signal.Signals]]:
    """Yields a list that collects the stopping signals. Off the main thread, Python allows no handlers."""
    received: list[signal.Signals] = []

    def handle(number: int, _: object) -> None:
        if number in STOPPING:
            received.append(signal.Signals(number))
        deliver(signal.Signals(number))

    before = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in STOPPING + _OTHERS:
                handler = signal.getsignal(number)
                # None is a handler set from C, which could not be put back. SIG_IGN on SIGHUP is nohup.
                if handler is not None and (number, handler) != (signal.SIGHUP, signal.SIG_IGN):
                    before[number] = handler
                    signal.signal(number, handle)
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def wait(
    over: threading.Event,
    thread: threading.Thread,
    deliver: Callable[[signal.Signals], None],
    timeout: float | None,
) -> list[signal.Signals]:
    """Pass signals on until a run is over or the time is up. Returns those that stopped it."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    with forwarded(deliver) as received:
        # In slices: the rare signal that lands on another thread does not wake this one.
        while not over.wait(max(0, min(0.5, float("inf") if received else deadline - time.monotonic()))):
            if time.monotonic() >= deadline and not received:
                return []
        thread.join()
    return received
