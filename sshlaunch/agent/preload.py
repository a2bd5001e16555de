"""The agent's handle on the warm process."""

from __future__ import annotations

import _socket as socket
import _thread
import os
import struct

from . import programs
from .callers import write_file
from .lean import from_json, suppress, to_json
from .loop import Loop
from .pipes import OutputPipe
from .uplink import Uplink
from .wire import Message

_FORK_TIMEOUT = 30


class Warm:
    """It outlives attempts, so their sweeps spare it. The keeper's does not."""

    def __init__(
        self, loop: Loop, uplink: Uplink, order: Message, scratch: str, sources: dict[str, str]
    ) -> None:
        path = os.path.join(scratch, "zygote.py")
        write_file(path, sources["zygote"])
        self._output = OutputPipe(loop, uplink, None)
        self._line, theirs = socket.socketpair()
        self._lock = _thread.allocate_lock()
        self._readiness: Message | None = None
        folder = os.path.expanduser(order["folder"])
        # Forked ranks keep this in /proc, where a later agent looks for the processes of this one.
        env = {**os.environ, **order["env"], "TORCHELASTIC_ERROR_FILE": os.path.join(scratch, "error.json")}
        command = [*order["command"][:2], path, *order["command"][2:]]
        output = self._output.child_end
        try:
            self.pid = programs.start(
                command, env, folder if os.path.isdir(folder) else ".", (theirs.fileno(), output, output)
            )
        finally:
            theirs.close()
            os.close(output)
        self.alive = True
        self._line.sendall(to_json({"modules": order["modules"], "hook": sources["hook"]}) + b"\n")

    def ready(self) -> list[str]:
        """Wait for the imports, on a thread. Returns warnings, each only once, or raises OSError."""
        with self._lock:
            if self._readiness is None:
                self._readiness = self._read()
            if "error" in self._readiness:
                raise OSError(self._readiness["error"])
            return list(self._readiness.pop("warnings", []))

    def fork(self, command: list[str], env: dict[str, str], out: int, err: int) -> int:
        """Returns the rank's pid, which is by then a session's leader. It waits for `let_go`."""
        line = to_json({"command": command, "env": env}) + b"\n"
        self._line.settimeout(_FORK_TIMEOUT)
        self._line.sendmsg([line[:1]], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("ii", out, err))])
        self._line.sendall(line[1:])
        answer = self._read()
        if "error" in answer:
            raise OSError(answer["error"])
        return int(answer["pid"])

    def let_go(self) -> None:
        """Let the ranks that have been forked run."""
        with suppress(OSError):
            self._line.sendall(b"{}\n")

    def _read(self) -> Message:
        line = b""
        while not line.endswith(b"\n"):
            data = self._line.recv(65536)
            if not data:
                raise OSError(f"the process of --preload has died\n{self._output.tail[-1000:]}")
            line += data
        return dict(from_json(line))
