"""The agent's end of the connection: frames in and out, heartbeats, and the allowance for output."""

from __future__ import annotations

import os
from typing import Callable

from . import protocol, stuck, wire
from .loop import Callback, Loop


class Uplink:
    def __init__(
        self,
        loop: Loop,
        settings: protocol.Settings,
        on_message: Callable[[protocol.Beat | protocol.Call | protocol.AttemptOrder], None],
        on_lost: Callback,
    ) -> None:
        self._loop = loop
        self._on_message = on_message
        self._on_lost = on_lost
        self.lost_timeout = settings["lost_timeout"]
        self._allowance = settings["window"]
        self._waiting: list[Callback] = []
        self._silence = 0.0
        self._decoder = wire.Decoder(protocol.ToAgent)
        self._unsent = bytearray(protocol.READY)
        self.lost = False
        # Private copies, so that nothing a library prints or a child reads can touch the frames.
        self._in, self._out = os.dup(0), os.dup(1)
        with open(os.devnull, "r+b") as null:
            os.dup2(null.fileno(), 0)
            os.dup2(null.fileno(), 1)
        os.set_blocking(self._out, False)
        loop.watch(self._in, self._receive)
        loop.soon(self._beat)

    def send(self, message: protocol.FromAgent) -> None:
        if not self.lost:
            self._unsent += wire.encode(message)
            self._flush()

    def send_output(self, output: protocol.Output) -> None:
        self._allowance -= len(output.data)
        self.send(output)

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
        messages: list[protocol.ToAgent] = self._decoder.feed(data)
        for message in messages:
            if isinstance(message, protocol.Ack):
                self._allowance += message.size
                self._resume()
            else:
                self._on_message(message)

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
        if self._silence >= self.lost_timeout:
            self.lose()
        else:
            interval = protocol.beat_interval(self.lost_timeout)
            self._silence += interval
            self.send(protocol.Beat(stuck.longer_than(protocol.warning_time(self.lost_timeout))))
            self._loop.later(interval, self._beat)

    def lose(self) -> None:
        if not self.lost:
            self.lost = True
            self._unsent.clear()
            self._loop.unwatch(self._in)
            self._loop.unwatch(self._out)
            self._loop.soon(self._resume)
            self._loop.soon(self._on_lost)
