"""The agent's end of the connection: frames in and out, heartbeats, and the allowance for output."""

from __future__ import annotations

import os

from . import wire
from .lean import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Callable

    from .loop import Callback, Loop


class Uplink:
    def __init__(
        self,
        loop: Loop,
        settings: wire.Message,
        on_message: Callable[[wire.Message, bytes], None],
        on_lost: Callback,
    ) -> None:
        self._loop = loop
        self._on_message = on_message
        self._on_lost = on_lost
        self._lost_timeout: float = settings["lost_timeout"]
        self._allowance: int = settings["window"]
        self._waiting: list[Callback] = []
        self._silence = 0.0
        self._decoder = wire.Decoder()
        self._unsent = bytearray(wire.READY)
        self.lost = False
        # Private copies, so that nothing a library prints or a child reads can touch the frames.
        self._in, self._out = os.dup(0), os.dup(1)
        with open(os.devnull, "r+b") as null:
            os.dup2(null.fileno(), 0)
            os.dup2(null.fileno(), 1)
        os.set_blocking(self._out, False)
        loop.watch(self._in, self._receive)
        loop.soon(self._beat)

    def send(self, message: wire.Message, body: bytes = b"") -> None:
        if not self.lost:
            self._unsent += wire.encode(message, body)
            self._flush()

    def send_output(self, message: wire.Message, body: bytes) -> None:
        self._allowance -= len(body)
        self.send(message, body)

    @property
    def has_room(self) -> bool:
        """Whether more output is welcome. With no supervisor it is: ranks must not block while they save."""
        return self.lost or self._allowance > 0

    def when_room(self, callback: Callback) -> None:
        self._waiting.append(callback)

    def _resume(self) -> None:
        waiting, self._waiting = self._waiting, []
        for callback in waiting:
            callback()

    def _receive(self) -> None:
        try:
            data = os.read(self._in, wire.CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.lose()
        self._silence = 0.0
        for message, body in self._decoder.feed(data):
            if message["type"] == "ack":
                self._allowance += message["size"]
                self._resume()
            elif message["type"] != "beat":
                self._on_message(message, body)

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self._out, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.lose()
        if self._unsent:
            self._loop.watch(self._out, self._flush, write=True)
        else:
            self._loop.unwatch(self._out)

    def _beat(self) -> None:
        # Silence is counted in beats, so time that this process spent frozen is not held against the other.
        if self._silence >= self._lost_timeout:
            self.lose()
        else:
            interval = wire.beat_interval(self._lost_timeout)
            self._silence += interval
            self.send({"type": "beat"})
            self._loop.later(interval, self._beat)

    def lose(self) -> None:
        if not self.lost:
            self.lost = True
            self._unsent.clear()
            self._loop.unwatch(self._in)
            self._loop.unwatch(self._out)
            self._loop.soon(self._resume)
            self._loop.soon(self._on_lost)
