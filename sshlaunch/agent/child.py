"""One process that the agent started, in a session of its own."""

from __future__ import annotations

import os
import subprocess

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
        self._process: subprocess.Popen[bytes] | None = None
        try:
            if warm is not None:
                self.pid = warm.fork(command, env, out.child_end, err.child_end)
                return
            self._process = subprocess.Popen(
                command,
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=out.child_end,
                stderr=err.child_end,
                start_new_session=True,
            )
            self.pid = self._process.pid
        finally:
            for fd in {out.child_end, err.child_end}:
                os.close(fd)

    def ended(self, returncode: int) -> None:
        self.alive = False
        if self._process is not None:
            # The agent has reaped it, so `subprocess` must never wait for this pid again.
            self._process.returncode = returncode
        self.out.drain()
        self.err.drain()

    def close(self) -> None:
        for pipe in (self.out, self.err):
            pipe.drain()
            pipe.close()
