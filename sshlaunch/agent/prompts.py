"""Passing the prompts of ranks that are at a `breakpoint()` to the supervisor, and its commands back."""

from __future__ import annotations

import contextlib
import itertools
import socket

from . import protocol
from .uplink import Uplink


class Prompts:
    """Each stop has a number of its own, as a rank's threads and workers can stop too."""

    def __init__(self, uplink: Uplink, attempt: int) -> None:
        self._uplink = uplink
        self._attempt = attempt
        self._numbers = itertools.count()
        self._stops: dict[socket.socket, tuple[int, int]] = {}

    def on_prompt(self, connection: socket.socket, rank: int, text: str) -> None:
        _, number = self._stops.setdefault(connection, (rank, next(self._numbers)))
        self._uplink.send(protocol.Prompt(self._attempt, rank, number, text))

    def on_hang_up(self, connection: socket.socket) -> None:
        if connection in self._stops:
            self._uplink.send(protocol.Prompt(self._attempt, *self._stops.pop(connection), None))

    def answer(self, command: protocol.DebugCommand) -> None:
        for connection, (_, number) in self._stops.items():
            if number == command.stop:
                with contextlib.suppress(OSError):
                    connection.sendall(command.line.encode("utf-8", "replace") + b"\n")
