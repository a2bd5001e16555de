"""The agent's handle on the warm process."""

from __future__ import annotations

import array
import json
import os
import socket
import subprocess
import threading

from .callers import write_file
from .loop import Loop
from .pipes import OutputPipe
from .uplink import Uplink
from .wire import Message

_FORK_TIMEOUT = 30


class Warm:
    """It outlives attempts, so their sweeps spare it. The keeper's does not."""

    def __init__(self, loop: Loop, uplink: Uplink, order: Message, scratch: str, source: str) -> None:
        path = os.path.join(scratch, "zygote.py")
        write_file(path, source)
        self._output = OutputPipe(loop, uplink, None)
        self._line, theirs = socket.socketpair()
        self._lock = threading.Lock()
        self._readiness: Message | None = None
        folder = os.path.expanduser(order["folder"])
        # Forked ranks keep this in /proc, where a later agent looks for the processes of this one.
        env = {**os.environ, **order["env"], "TORCHELASTIC_ERROR_FILE": os.path.join(scratch, "error.json")}
        with theirs, open(self._output.child_end, "wb") as output:
            self._process = subprocess.Popen(
                [*order["command"][:2], path, *order["command"][2:]],
                env=env,
                cwd=folder if os.path.isdir(folder) else None,
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._line.sendall(json.dumps({"modules": order["modules"]}).encode() + b"\n")

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def ended(self, returncode: int) -> None:
        self._process.returncode = returncode

    def ready(self) -> list[str]:
        """Wait for the imports, on a thread. Returns warnings, each only once, or raises OSError."""
        with self._lock:
            if self._readiness is None:
                self._readiness = self._read()
            if "error" in self._readiness:
                raise OSError(self._readiness["error"])
            return list(self._readiness.pop("warnings", []))

    def fork(self, command: list[str], env: dict[str, str], out: int, err: int) -> int:
        """Returns the rank's pid, which is by then a session's leader."""
        line = json.dumps({"command": command, "env": env}).encode() + b"\n"
        self._line.settimeout(_FORK_TIMEOUT)
        self._line.sendmsg([line[:1]], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [out, err]))])
        self._line.sendall(line[1:])
        return int(self._read()["pid"])

    def _read(self) -> Message:
        line = b""
        while not line.endswith(b"\n"):
            data = self._line.recv(65536)
            if not data:
                raise OSError(f"the process of --preload has died\n{self._output.tail[-1000:]}")
            line += data
        return dict(json.loads(line))
