"""One run of a command: its time, its output, and what it used."""

import contextlib
import os
import select
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

TIMEOUT = 400
_POLL_INTERVAL = 0.05
_TAIL_BYTES = 3000


class BadRun(Exception):
    """A run did not do its work, so its time means nothing."""


class Run:
    """A command that runs until the `with` block ends, with its output in files of `folder`."""

    def __init__(self, argv: Sequence[str], env: dict[str, str], folder: Path) -> None:
        self.argv = argv
        # Files, so that no reader competes for the cores or holds a launcher back.
        self.stdout, self.stderr = folder / "stdout", folder / "stderr"
        self.peaks = {"memory": 0.0, "threads": 0, "descriptors": 0}
        with self.stdout.open("wb") as stdout, self.stderr.open("wb") as stderr:
            self.started = time.monotonic()
            self._process = subprocess.Popen(
                argv,
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self.pid = self._process.pid
        # Popen.wait with a timeout polls, which would blur the short runs.
        self._pidfd = os.pidfd_open(self.pid)
        self._exit = select.poll()
        self._exit.register(self._pidfd, select.POLLIN)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *exc_info: object) -> None:
        # The leader is not reaped yet, so this id cannot have become someone else's.
        os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._pidfd)

    def finish(self, status: int = 0, *, watch: bool = False) -> float:
        """Wait for the exit, and return the seconds since the start. `watch` fills `peaks` meanwhile."""
        while not self._exit.poll(1000 * (_POLL_INTERVAL if watch else 1)):
            self._check_deadline()
            if watch:
                self._sample()
        self.ended = time.monotonic()
        how = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        got = how.si_status if how.si_code == os.CLD_EXITED else -how.si_status
        self.expect(got == status, f"exit status {got}, not {status}")
        return self.ended - self.started

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.expect(not self._exit.poll(1000 * _POLL_INTERVAL), "it ended early")
            self._check_deadline()

    def expect(self, condition: bool, problem: str) -> None:
        if not condition:
            tails = (f"--- {path.name}\n{_tail(path)}" for path in (self.stdout, self.stderr))
            raise BadRun("\n".join([problem, shlex.join(self.argv), *tails]))

    def _check_deadline(self) -> None:
        self.expect(time.monotonic() < self.started + TIMEOUT, f"not done after {TIMEOUT} s")

    def _sample(self) -> None:
        # A process that is exiting has no memory left to report.
        with contextlib.suppress(OSError, KeyError):
            lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
            status = dict(line.split(":", 1) for line in lines)
            now = {
                # Not ru_maxrss, which starts at the size of the process that forked it.
                "memory": int(status["VmHWM"].split()[0]) * 1024 / 1e6,
                "threads": int(status["Threads"]),
                "descriptors": len(os.listdir(f"/proc/{self.pid}/fd")),
            }
            self.peaks = {name: max(value, self.peaks[name]) for name, value in now.items()}


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")
