"""One process that the agent started, in a session of its own."""

from __future__ import annotations

import os
import subprocess

from .pipes import OutputPipe


class Child:
    """Raises OSError if the program cannot be started."""

    def __init__(
        self, command: list[str], env: dict[str, str], folder: str, out: OutputPipe, err: OutputPipe
    ) -> None:
        self.out = out
        self.err = err
        self.signalled = False
        try:
            self._process = subprocess.Popen(
                command,
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=out.child_end,
                stderr=err.child_end,
                start_new_session=True,
            )
        finally:
            for fd in {out.child_end, err.child_end}:
                os.close(fd)
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def ended(self, returncode: int) -> None:
        """Record the status that the agent reaped, so that `subprocess` never waits for this pid again."""
        self._process.returncode = returncode
        self.out.drain()
        self.err.drain()

    def close(self) -> None:
        for pipe in (self.out, self.err):
            pipe.drain()
            pipe.close()
