"""The logins under way at one server, which drops new connections beyond its MaxStartups."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from .stream import Abort, Dropped, UnknownKey

# sshd's default is 10, and others may be logging in too.
_WIDTH = 8


class Gate:
    """Narrows each time that the server drops a connection.

    The first login goes alone: a bastion that gets a wrong key or password many times at once bans the user.
    """

    def __init__(self) -> None:
        self._width = _WIDTH
        self._inside = 0
        self._scouted = False
        self._changed = threading.Condition()
        # Whether any login has got through.
        self.proven = False

    @contextlib.contextmanager
    def enter(self, abort: Abort) -> Iterator[None]:
        with self._changed:
            while not self._changed.wait_for(self._has_room, 0.1):
                abort.sleep(0)
            self._inside += 1
        dropped = early = False
        try:
            abort.sleep(0)
            yield
            self.proven = True
        except (Dropped, UnknownKey) as error:
            early, dropped = True, isinstance(error, Dropped)
            raise
        finally:
            with self._changed:
                self._inside -= 1
                self._scouted |= not early
                self._width = max(1, self._width - dropped)
                self._changed.notify(_WIDTH)

    def _has_room(self) -> bool:
        return self._inside < (self._width if self._scouted else 1)
