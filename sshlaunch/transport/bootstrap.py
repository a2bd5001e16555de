"""From a login shell of any kind to a running agent, with nothing installed and nothing secret in `ps`."""

from __future__ import annotations

import functools
import json
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .. import agent
from ..agent import wire
from ..textfile import printable
from .stream import Stream, Unfit

SHELL_READY = b"sshlaunch-shell-ready\n"
_READ_A_LINE = 'echo sshlaunch-shell-"ready"; IFS= read -r line; eval "$line"'
# The only text that a login shell parses. bash, dash, zsh, tcsh and fish all read it the same way.
COMMAND = f"exec sh -c '{_READ_A_LINE}'"

_START_PYTHON = "import sys;exec(sys.stdin.buffer.raw.readline())"
# Kept to what old Pythons can parse, so that they get as far as the message.
_LOADER = """
if sys.version_info < (3, 8):
    sys.exit("%s is Python %d.%d, and 3.8 or later is needed" % ((sys.executable,) + sys.version_info[:2]))
sys.path[:] = [entry for entry in sys.path if entry]
import importlib.machinery, json, os, zlib
data = b""
while len(data) < SIZE:
    data += os.read(0, SIZE - len(data)) or sys.exit()
sources = json.loads(zlib.decompress(data))
class Shipped:
    def find_spec(self, name, path=None, target=None):
        if name.split(".")[0] == "sshlaunch_agent":
            return importlib.machinery.ModuleSpec(name, self, is_package="." not in name)
    def create_module(self, spec):
        pass
    def exec_module(self, module):
        name = module.__name__.partition(".")[2] or "__init__"
        exec(compile(sources[name], "<agent>/%s.py" % name, "exec"), vars(module))
sys.meta_path.insert(0, Shipped())
from sshlaunch_agent import keeper
keeper.main(SETTINGS, sources)
"""

# `conda activate` is a shell function, which conda's installer defines for interactive shells only.
_DEFINE_CONDA = (
    '[ "$(command -v conda)" = conda ] || for c in "$CONDA_EXE" "$(command -v conda)" '
    '"$HOME"/*conda*/bin/conda "$HOME"/*forge*/bin/conda /opt/conda/bin/conda; '
    'do [ -x "$c" ] && eval "$("$c" shell.posix hook)" && break; done'
)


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
    bundle = _bundle()
    loader = _LOADER.replace("SIZE", str(len(bundle))).replace("SETTINGS", repr(settings))
    try:
        if startup.setup:
            # `module` and `source` need a login bash. Its profile may read stdin, so wait for it too.
            shell = "$(command -v bash || echo sh)"
            _write(stream, f"exec {shell} -l -c {_quote(_READ_A_LINE)}\n".encode())
            await_marker(stream, SHELL_READY, timeout)
        line = _shell_line(startup).encode("utf-8", "surrogateescape")
        _write(stream, b"%s\nexec(%a)\n%s" % (line, loader, bundle))
        return await_marker(stream, wire.READY, timeout)
    except NoMarker as failure:
        if failure.ended:
            stream.close()
        raise Unfit(_explain(startup, failure, stream.errors, timeout)) from None


def last_lines(text: str, count: int = 6) -> str:
    lines = [printable(line.strip()[:300]) for line in text.splitlines() if line.strip()]
    return "\n".join(lines[-count:])


def _write(stream: Stream, data: bytes) -> None:
    try:
        stream.write(data)
    except OSError:
        return  # The read that follows finds the end of the stream, and with it the reason.


def _explain(startup: Startup, failure: NoMarker, errors: str, timeout: float) -> str:
    said = last_lines(errors or failure.noise)
    if "--setup failed" in said:
        return said
    suspects = [flag for flag, used in (("--setup", startup.setup), ("--wrap", startup.wrap)) if used]
    cure = f"Check {' and '.join([*suspects, '--python'])}"
    if startup.wrap:
        cure += "; the wrapper has to pass stdin on, as `docker exec -i` does"
    what = "Python did not start" + ("" if failure.ended else f" within {timeout:g} s (--lost-timeout)")
    return f"{what}. {cure}" + (f"\n{said}" if said else "")


def _shell_line(startup: Startup) -> str:
    steps = ["nl=$(printf '\\nx'); nl=${nl%x}", f"cd -- {_path(startup.folder)} 2>/dev/null"]
    if startup.setup:
        define = f"{_DEFINE_CONDA}; " if "conda " in startup.setup else ""
        failed = '{ echo "--setup failed with status $?" >&2; exit 1; }'
        steps.append(f"{{ {define}eval {_quote(startup.setup)}; }} </dev/null >&2 || {failed}")
    steps.append(f"py={_path(startup.python)}")
    if startup.fallback:
        steps.append('[ -x "$py" ] || py=python3')
    # The wrapper is shell text by design, so that `-v $HOME:$HOME` works.
    start = f'exec {startup.wrap or ""} "$py" -X utf8 -c {_quote(_START_PYTHON)}'
    return "; ".join([*steps, f"eval {_quote(start)}"])


def _quote(text: str) -> str:
    """Quote for sh without a line break, as the shell reads a single line."""
    return "'" + text.replace("'", "'\\''").replace("\n", "'\"$nl\"'") + "'"


def _path(path: str) -> str:
    return '"$HOME"' + _quote(path[1:]) if path == "~" or path.startswith("~/") else _quote(path)


@functools.cache
def _bundle() -> bytes:
    files = sorted(Path(agent.__file__).parent.glob("*.py"))
    return zlib.compress(json.dumps({file.stem: file.read_text("utf-8") for file in files}).encode())
