"""A stream to a process on this machine: the agent itself, or a client that carries it to a host."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence

from .stream import Stream


def kill_group(leader: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, number)


class ProcessStream(Stream):
    """A client is killed when the stream closes. An agent is not: it may still be cleaning up."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None, *, is_client: bool) -> None:
        super().__init__()
        self.is_local = not is_client
        # A socket, because shutdown() wakes a thread that is blocked on it, and closing a pipe does not.
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                # In its own session, the terminal's Ctrl-C cannot end it before the stop order is out.
                self._process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    env=env,
                    start_new_session=True,
                )
            except OSError:
                self._socket.close()
                raise
        self.pid = self._process.pid
        assert self._process.stderr is not None
        self._stderr = self._process.stderr
        os.set_blocking(self._stderr.fileno(), False)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._poll.register(self._stderr, select.POLLIN)

    def read(self) -> bytes | None:
        ready = dict(self._poll.poll(1000))
        if self._stderr.fileno() in ready and not self._read_errors():
            self._poll.unregister(self._stderr)
        if self._socket.fileno() not in ready:
            return None
        try:
            return self._socket.recv(1 << 20)
        except OSError:
            return b""

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def end_input(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._stderr.closed:
            return
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)
        if not self.is_local:
            # Also after its own end: a proxy that is stuck does not notice that.
            kill_group(self.pid)
        elif self._process.returncode is None:
            # An agent has a session of its own, and its keeper takes this as an order to clean up.
            kill_group(self.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._read_errors()
        self._stderr.close()

    def _read_errors(self) -> bool:
        """False at the end of the stream."""
        try:
            data = os.read(self._stderr.fileno(), 65536)
        except BlockingIOError:
            return True
        self._keep_errors(data)
        return bool(data)
