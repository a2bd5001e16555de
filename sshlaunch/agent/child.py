"""One process that the agent started, in a session of its own."""

from __future__ import annotations

import os

from . import programs
from .pipes import OutputPipe
from .preload import Warm


class Child:
    """A new program, or with `warm` a fork of that. Raises OSError if it cannot be started."""

    def __init__(
        self,
        command: list[str],
        env: dict[str, str],
        folder: str,
        out: OutputPipe,
        err: OutputPipe,
        warm: Warm | None = None,
    ) -> None:
        self.out = out
        self.err = err
        self.alive = True
        self.signalled = False
        try:
            if warm is None:
                self.pid = programs.start(command, env, folder, (None, out.child_end, err.child_end))
            else:
                self.pid = warm.fork(command, env, out.child_end, err.child_end)
        finally:
            for fd in {out.child_end, err.child_end}:
                os.close(fd)

    def ended(self) -> None:
        self.alive = False
        self.out.drain()
        self.err.drain()

    def close(self) -> None:
        for pipe in (self.out, self.err):
            pipe.drain()
            pipe.close()
