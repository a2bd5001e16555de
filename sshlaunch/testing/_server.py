"""Starting and stopping one host's SSH server, whichever program it is."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from sshlaunch.errors import SshlaunchError
from sshlaunch.testing import _keeper
from sshlaunch.testing._files import HostFiles

LOOPBACK = "127.0.0.1"
_START_TIMEOUT = 60
_STOP_TIMEOUT = 10
_PORT_TRIES = 10


class ServerError(SshlaunchError):
    """An SSH server did not start, or does not let this user in."""


class PortTaken(ServerError):
    """Something else listens on the server's port."""


class Server:
    """A server that is listening, under a keeper. `wrapper` is a command that runs the keeper."""

    def __init__(
        self, host: HostFiles, port: int, command: Sequence[str], wrapper: Sequence[str] = ()
    ) -> None:
        self.port = port
        host.log.write_bytes(b"")
        with host.log.open("ab") as log:
            self.keeper = subprocess.Popen(
                [*wrapper, sys.executable, "-I", "-S", _keeper.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                # Ctrl-C is for the job, which needs its hosts while it cleans up.
                start_new_session=True,
            )
        try:
            self._wait_until_listening(host)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """End the server and everything that its sessions started."""
        if self.keeper.stdin is None or self.keeper.stdin.closed:
            return
        # The keeper outlasts this only while waiting for a process that the kernel cannot kill yet.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.keeper.communicate(b"\n", timeout=_STOP_TIMEOUT)

    def _wait_until_listening(self, host: HostFiles) -> None:
        # The log is asked, not the port: whatever answers there might be someone else's server.
        deadline = time.monotonic() + _START_TIMEOUT
        while True:
            over = self.keeper.poll() is not None or time.monotonic() > deadline
            log = host.log.read_text(errors="replace")
            if "Server listening on" in log:
                return
            if over or _keeper.EXITED in log:
                error = PortTaken if "address already in use" in log.lower() else ServerError
                raise error(f"The SSH server for {host.name} did not start:\n{log.strip()}")
            time.sleep(0.005)


def serve_on_loopback(host: HostFiles, command_for: Callable[[int], Sequence[str]]) -> Server:
    """Start the server that `command_for(port)` describes, on a free port."""
    # sshd cannot take port 0 or an open socket, so a port found free may be gone when it binds.
    for _ in range(_PORT_TRIES - 1):
        with contextlib.suppress(PortTaken):
            return _serve_on_any_port(host, command_for)
    return _serve_on_any_port(host, command_for)


def _serve_on_any_port(host: HostFiles, command_for: Callable[[int], Sequence[str]]) -> Server:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    return Server(host, port, command_for(port))
