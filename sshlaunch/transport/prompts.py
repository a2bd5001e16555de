"""Questions for the person at the terminal: one at a time, and each secret only once."""

from __future__ import annotations

import contextlib
import os
import subprocess
import termios
import threading
import time
from collections.abc import Callable, Iterator

from ..textfile import printable, printable_lines

Hush = Callable[[], contextlib.AbstractContextManager[None]]


class Prompter:
    """`hush` keeps the console off the terminal while a question is open."""

    def __init__(self, hush: Hush) -> None:
        self._hush = hush
        self._lock = threading.RLock()
        self._secrets: dict[tuple[str, str], str | None] = {}
        self._muted = self._closed = False
        self.busy = False

    @property
    def can_ask_secrets(self) -> bool:
        return _askpass() is not None or has_terminal()

    def confirm(self, question: str) -> bool | None:
        """None where there is no terminal."""
        if not has_terminal():
            return None
        with self._asking():
            return (self._read(f"{question} [y/N] ", echo=True) or "").strip().lower() in ("y", "yes")

    def secret(self, prompt: str, wrong: str | None = None, scope: str | None = "") -> str | None:
        """The answer given to this prompt in this `scope` before, unless it proved `wrong`.

        With a scope of None, the answer serves only once. Returns None if there is none to have.
        """
        with self._asking():
            if scope is None:
                return self._ask_secret(prompt)
            key = scope, prompt
            if key not in self._secrets or (wrong is not None and self._secrets[key] == wrong):
                self._secrets[key] = self._ask_secret(prompt)
            return self._secrets[key]

    def tell(self, text: str) -> None:
        if has_terminal():
            with self._asking(), open("/dev/tty", "w") as terminal:
                print(printable(text), file=terminal)

    def converse(self, text: str, is_over: Callable[[], bool]) -> str | None:
        """Show a debugger's prompt, and return the line typed. Even a run that is muted does: the user asked for it."""
        with self._asking(), contextlib.suppress(OSError), open("/dev/tty", "r+b", buffering=0) as terminal:
            terminal.write(os.fsencode(printable_lines(text)))
            line = self._line(terminal.fileno(), lambda: self._closed or is_over())
            if line is None:
                terminal.write(b"\n")
            return line
        return None

    def learn_from(self, other: Prompter) -> None:
        """So that no secret is asked for twice."""
        self._secrets |= other._secrets

    def muted_copy(self) -> Prompter:
        copy = Prompter(self._hush)
        copy.learn_from(self)
        copy.mute()
        return copy

    def mute(self) -> None:
        """Ask nothing more. Answers that were given still serve."""
        self._muted = True

    def close(self) -> None:
        """Give up an open question, and wait until the terminal is as it was."""
        self._muted = self._closed = True
        with self._lock:
            self._secrets.clear()

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        with self._lock, self._hush():
            self.busy = True
            try:
                yield
            finally:
                self.busy = False

    def _ask_secret(self, prompt: str) -> str | None:
        program = None if self._muted else _askpass()
        if program is None:
            shown = "\n".join(map(printable, prompt.splitlines()))
            return self._read(shown, echo=False) if has_terminal() else None
        with (
            contextlib.suppress(OSError),
            subprocess.Popen([program, prompt], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as asker,
        ):
            assert asker.stdout is not None
            answer = self._line(asker.stdout.fileno(), lambda: self._muted)
            if self._muted:
                asker.kill()
            return answer if asker.wait() == 0 else None
        return None

    def _read(self, prompt: str, *, echo: bool) -> str | None:
        if self._muted:
            return None
        # The terminal's window may be closed at any moment.
        with contextlib.suppress(OSError, termios.error), open("/dev/tty", "r+b", buffering=0) as terminal:
            before = termios.tcgetattr(terminal)
            modes = before[3] if echo else (before[3] & ~termios.ECHO) | termios.ECHONL
            # What was typed before the question is no answer to it.
            termios.tcsetattr(terminal, termios.TCSAFLUSH, [*before[:3], modes, *before[4:]])
            try:
                terminal.write(os.fsencode(prompt))
                answer = self._line(terminal.fileno(), lambda: self._muted)
                if answer is None:
                    terminal.write(b"\n")
                return answer
            finally:
                termios.tcsetattr(terminal, termios.TCSANOW, before)
        return None

    def _line(self, fd: int, give_up: Callable[[], bool]) -> str | None:
        """Neither poll() nor select() will do: macOS refuses a terminal to one, and the other a high descriptor."""
        os.set_blocking(fd, False)
        try:
            while not give_up():
                with contextlib.suppress(BlockingIOError):
                    data = os.read(fd, 4096)
                    return os.fsdecode(data).partition("\n")[0].rstrip("\r") if data else None
                time.sleep(0.02)
            return None
        finally:
            os.set_blocking(fd, True)


def has_terminal() -> bool:
    """Whether a person could answer. A background job would be stopped by reading."""
    for fd in (0, 2):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(fd) == os.getpgrp()
    return False


def _askpass() -> str | None:
    """The user's own program for secrets, where ssh would use it."""
    demand = os.environ.get("SSH_ASKPASS_REQUIRE")
    display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    wanted = demand == "force" or (
        display and demand != "never" and (demand == "prefer" or not has_terminal())
    )
    return os.environ.get("SSH_ASKPASS") or None if wanted else None
