"""The socket on which torchrun's shims and the ranks' hooks call the agent."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from typing import Callable

from .loop import Loop
from .wire import Message


class Callers:
    """Accepts connections in the scratch folder, and passes each on with its first line."""

    def __init__(
        self,
        loop: Loop,
        scratch: str,
        sources: dict[str, str],
        on_call: Callable[[Message, socket.socket], None],
    ) -> None:
        self._loop = loop
        self._on_call = on_call
        self._connections: list[socket.socket] = []
        self.hook_folder = os.path.join(scratch, "hook")
        # Written anew for each attempt: a cleaner of temporary files may have come by since the last.
        os.makedirs(scratch, 0o700, exist_ok=True)
        os.makedirs(self.hook_folder, exist_ok=True)
        write_file(os.path.join(self.hook_folder, "sitecustomize.py"), sources["hook"])
        write_file(os.path.join(scratch, "shim.py"), sources["shim"])
        path = os.path.join(scratch, "socket")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen(socket.SOMAXCONN)
        loop.watch(self._listener.fileno(), self._accept)

    def close(self) -> None:
        for connection in [self._listener, *self._connections]:
            if connection.fileno() >= 0:
                self._loop.unwatch(connection.fileno())
                connection.close()

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        self._connections = [other for other in self._connections if other.fileno() >= 0] + [connection]
        line = bytearray()

        def read() -> None:
            data = connection.recv(65536)
            line.extend(data)
            if not data or line.endswith(b"\n"):
                self._loop.unwatch(connection.fileno())
                if data:
                    self._on_call(json.loads(line), connection)
                else:
                    connection.close()

        self._loop.watch(connection.fileno(), read)


def write_file(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)
