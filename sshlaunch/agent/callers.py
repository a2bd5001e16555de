"""The socket on which torchrun's shims and the ranks' hooks call the agent."""

from __future__ import annotations

import _socket
import os

from .lean import TYPE_CHECKING, Socket, from_json, suppress
from .loop import Loop
from .wire import Message

if TYPE_CHECKING:
    from typing import Callable


class Hook:
    """The thread in a rank that tells where the rank is."""

    def __init__(self, pid: int, connection: Socket) -> None:
        self.pid = pid
        self.connection = connection


class Callers:
    """Accepts connections in the scratch folder, and passes each on with its first line."""

    def __init__(
        self,
        loop: Loop,
        scratch: str,
        sources: dict[str, str],
        on_call: Callable[[Message, Socket], None],
    ) -> None:
        self._loop = loop
        self._on_call = on_call
        self._scratch = scratch
        self._sources = sources
        self._hook_folder = os.path.join(scratch, "hook")
        self._sockets: list[Socket] = []

    def open(self) -> None:
        os.makedirs(self._hook_folder, exist_ok=True)
        write_file(os.path.join(self._hook_folder, "sitecustomize.py"), self._sources["hook"])
        write_file(os.path.join(self._scratch, "shim.py"), self._sources["shim"])
        path = os.path.join(self._scratch, "socket")
        with suppress(FileNotFoundError):
            os.unlink(path)
        listener = Socket(_socket.AF_UNIX)
        self._sockets.append(listener)
        listener.bind(path)
        listener.listen(_socket.SOMAXCONN)
        self._loop.watch(listener.fileno(), lambda: self._accept(listener))

    def hooked(self, env: dict[str, str]) -> dict[str, str]:
        """With these variables, a Python runs the hook as it starts."""
        path = os.pathsep.join(filter(None, [self._hook_folder, env.get("PYTHONPATH")]))
        return {**env, "PYTHONPATH": path}

    def close(self) -> None:
        for connection in self._sockets:
            if connection.fileno() >= 0:
                self._loop.unwatch(connection.fileno())
                connection.close()

    def _accept(self, listener: Socket) -> None:
        connection = listener.accept()
        self._sockets = [other for other in self._sockets if other.fileno() >= 0] + [connection]
        line = bytearray()

        def read() -> None:
            data = connection.recv(65536)
            line.extend(data)
            if not data or line.endswith(b"\n"):
                self._loop.unwatch(connection.fileno())
                if data:
                    self._on_call(from_json(line), connection)
                else:
                    connection.close()

        self._loop.watch(connection.fileno(), read)


def write_file(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)
