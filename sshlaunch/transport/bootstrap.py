"""From a login shell of any kind to a running agent, with nothing installed and nothing secret in `ps`."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..agent import wire
from ..textfile import printable
from . import bundle
from .stream import Stream, Unfit

SHELL_READY = b"sshlaunch-shell-ready\n"
_READ_A_LINE = 'echo sshlaunch-shell-"ready"; IFS= read -r sshlaunch_line; eval "$sshlaunch_line"'
# The only text that a login shell parses. bash, dash, zsh, tcsh and fish all read it the same way.
COMMAND = f"exec sh -c '{_READ_A_LINE}'"

_NO_INPUT = "sshlaunch got no input"
# The alarm ends a Python that the agent never reaches. The keeper turns it off.
_START_PYTHON = (
    f'import sys,_signal;_signal.alarm(%d);exec(sys.stdin.buffer.raw.readline() or sys.exit("{_NO_INPUT}"))'
)

# `conda activate` is a shell function, which conda's installer defines for interactive shells only.
_DEFINE_CONDA = (
    '[ "$(command -v conda)" = conda ] || for sshlaunch_conda in "$CONDA_EXE" "$(command -v conda)" '
    '"$HOME"/*conda*/bin/conda "$HOME"/*forge*/bin/conda /opt/conda/bin/conda; '
    'do [ -x "$sshlaunch_conda" ] && eval "$("$sshlaunch_conda" shell.posix hook)" && break; done'
)
# sshd sends no signal when a connection ends, so until there is an agent, this ends a set-up that nobody
# waits for. It finds out by writing, as the input belongs to Python.
_WATCH = (
    "{ sshlaunch_watch=$( (trap '' PIPE; trap 'kill $!; exit' TERM; "
    "while sleep 1 >/dev/null & wait $! && kill -0 $$ && echo; do :; done; kill -s KILL -- -$$"
    ") >&8 2>/dev/null 8>&- & echo $!); } 8>&1"
)
_SETUP_ENDED = "sshlaunch-setup-ended"
_DEFINE_NEWLINE = "sshlaunch_nl=$(printf '\\nx'); sshlaunch_nl=${sshlaunch_nl%x}"


@dataclass(frozen=True)
class Startup:
    """How to start Python on a host. With `fallback`, a missing `python` means the host's python3."""

    python: str
    fallback: bool
    folder: str
    setup: str | None = None
    wrap: str | None = None


class NoMarker(Exception):
    def __init__(self, ended: bool, noise: bytes) -> None:
        self.ended = ended
        self.noise = noise.decode("utf-8", "replace")


def await_marker(
    stream: Stream, marker: bytes, timeout: float, paused: Callable[[], bool] = lambda: False
) -> bytes:
    """Skip whatever comes before `marker`, and return what follows it. Time stands still while `paused()`."""
    seen = b""
    deadline = time.monotonic() + timeout
    while marker not in seen:
        data = stream.read()
        if paused():
            deadline = time.monotonic() + timeout
        if data == b"" or ((data is None or marker not in seen + data) and time.monotonic() > deadline):
            raise NoMarker(data == b"", seen)
        seen = seen[-2000:] + (data or b"")
    return seen.partition(marker)[2]


def start_agent(stream: Stream, startup: Startup, settings: wire.Message, timeout: float) -> bytes:
    """Start the agent from a shell that has shown its marker. Returns the first bytes of its frames."""
    if startup.setup:
        _become_login_shell(stream, timeout)
    line = _shell_line(startup, timeout).encode("utf-8", "surrogateescape")
    # In an SSH packet of its own, so that Python starts while the agent is still on its way.
    _write(stream, line + b"\n")
    _write(stream, bundle.packed(settings))
    try:
        return await_marker(stream, wire.READY, timeout)
    except NoMarker as failure:
        raise Unfit(_explain(startup, failure.ended, _last_words(stream, failure), timeout)) from None


def last_lines(text: str, count: int = 6) -> str:
    lines = [printable(line.strip()[:300]) for line in text.splitlines() if line.strip()]
    return "\n".join(lines[-count:])


def _write(stream: Stream, data: bytes) -> None:
    try:
        stream.write(data)
    except OSError:
        return  # The read that follows finds the end of the stream, and with it the reason.


def _become_login_shell(stream: Stream, timeout: float) -> None:
    """`module` and `source` need a login bash. Our input waits at 9, where its profile cannot eat it."""
    script = _quote(f"exec <&9 9<&-; {_READ_A_LINE}")
    _write(stream, f'exec "$(command -v bash || echo sh)" -l -c {script} 9<&0 </dev/null\n'.encode())
    try:
        await_marker(stream, SHELL_READY, timeout)
    except NoMarker as failure:
        raise Unfit(
            f"--setup runs in `bash -l`, which {'ended' if failure.ended else 'hangs'} in its profile. "
            "Have the profile skip what only an interactive shell needs\n"
            f"{last_lines(_last_words(stream, failure))}".strip()
        ) from None
    stream.forget_errors()


def _last_words(stream: Stream, failure: NoMarker) -> str:
    if failure.ended:
        stream.close()
    return stream.errors or failure.noise


def _explain(startup: Startup, ended: bool, said: str, timeout: float) -> str:
    if setup := re.search(rf"^{_SETUP_ENDED} (\d+)", said, re.MULTILINE):
        what = f"--setup ended with status {setup[1]}. Try it in `bash -l` on the host"
        said = said[: setup.start()]
    elif _NO_INPUT in said.splitlines():
        return "Python got no input. --wrap has to pass stdin on, as `docker exec -i` does"
    elif "-X is reserved" in said:
        return f"{startup.python} is Python 2, and 3.8 or later is needed. Choose another with --python"
    elif old := re.search(r".* and 3\.8 or later is needed", said):
        return f"{last_lines(old[0])}. Choose another with --python or --setup"
    else:
        suspects = [flag for flag, used in (("--setup", startup.setup), ("--wrap", startup.wrap)) if used]
        late = "" if ended else f" within {timeout:g} s (--lost-timeout)"
        python = "Python" if startup.fallback else startup.python
        what = f"{python} did not start{late}. Check {' and '.join([*suspects, '--python'])}"
        what += "" if ended else ", and the network"
    return f"{what}\n{last_lines(said)}".strip()


def _shell_line(startup: Startup, timeout: float) -> str:
    steps = [
        f"cd -- {_path(startup.folder)} 2>/dev/null",
        *(_setup_steps(startup.setup) if startup.setup else []),
        f"set -- {_path(startup.python)}",
        *(['[ -x "$1" ] || set -- python3'] if startup.fallback else []),
    ]
    # The wrapper is shell text by design, so that `-v $HOME:$HOME` works.
    start = f'exec {(startup.wrap or "").strip()} "$1" -X utf8 -c {_quote(_START_PYTHON % (timeout + 5))}'
    line = "; ".join([*steps, f"eval {_quote(start)}"])
    return f"{_DEFINE_NEWLINE}; {line}" if "$sshlaunch_nl" in line else line


def _setup_steps(setup: str) -> list[str]:
    report = f'printf "\\n{_SETUP_ENDED} %s\\n" $? >&2; kill $sshlaunch_watch'
    return [
        _WATCH,
        # What it leaves as a daemon is nobody's child, and the keeper finds it by this.
        f"export SSHLAUNCH_SETUP={os.urandom(8).hex()}",
        *([f"{{ {_DEFINE_CONDA}; }} </dev/null >&2"] if "conda " in setup else []),
        f"trap {_quote(report)} EXIT",
        # Not followed by ||, which would turn off a `set -e` in the text.
        f"eval {_quote(setup)} </dev/null >&2",
        "case $? in 0) ;; *) exit ;; esac",
        "trap - EXIT",
        "kill $sshlaunch_watch",
    ]


def _quote(text: str) -> str:
    """Quote for sh without a line break, as the shell reads a single line."""
    return "'" + text.replace("'", "'\\''").replace("\n", "'\"$sshlaunch_nl\"'") + "'"


def _path(path: str) -> str:
    return '"$HOME"' + _quote(path[1:]) if path == "~" or path.startswith("~/") else _quote(path)
