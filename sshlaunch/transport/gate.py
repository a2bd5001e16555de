"""A bound on the logins under way at one server, which drops new connections beyond its MaxStartups."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from .stream import Abort, Dropped

# sshd's default is 10, and others may be logging in too.
_WIDTH = 8


class Gate:
    """Narrows each time that the server drops a connection."""

    def __init__(self) -> None:
        self._width = _WIDTH
        self._inside = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def enter(self, abort: Abort) -> Iterator[None]:
        with self._changed:
            while not self._changed.wait_for(lambda: self._inside < self._width, 0.1):
                abort.sleep(0)
            self._inside += 1
        dropped = False
        try:
            abort.sleep(0)
            yield
        except Dropped:
            dropped = True
            raise
        finally:
            with self._changed:
                self._inside -= 1
                self._width = max(1, self._width - dropped)
                self._changed.notify()
