"""The supervisor's end of one agent. Two threads do the blocking, so that the loop never has to."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from ..agent import wire
from ..errors import SshlaunchError
from ..hosts import Host
from ..plan.facts import AgentInfo
from ..transport import bootstrap
from ..transport.stream import Abort, Offline, Stream, Unfit, Unreachable

# Runs on the client's thread. It is given a function to call once it has a shell, with the seconds that the agent
# then has to say hello. Returns the stream, and the first bytes of the agent's frames.
Dial = Callable[[Abort, Callable[[float], None]], tuple[Stream, bytes]]


class Lost(SshlaunchError):
    """The agent was there, and is no longer."""


class AgentClient:
    """Its methods belong to the loop's thread, but for `send` and `acknowledge`."""

    def __init__(
        self,
        host: Host,
        dial: Dial,
        window: int,
        on_message: Callable[[AgentClient, wire.Message, bytes], None],
    ) -> None:
        self.host = host
        self.silence = 0.0
        # Why the client is of no more use. It is set once.
        self.failure: Exception | None = None
        self.failed_at = 0.0
        self._loop = asyncio.get_running_loop()
        self._window = window
        self._on_message = on_message
        self._info: AgentInfo | None = None
        self._settled = asyncio.Event()
        self._ended = asyncio.Event()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._ids = itertools.count()
        self._unsent: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._untaken = 0
        self._lock = threading.Lock()
        self._abort = Abort()
        self._thread = threading.Thread(target=self._read, args=(dial,), name="sshlaunch-read", daemon=True)
        self._thread.start()

    @property
    def label(self) -> str:
        return self.host.label

    @property
    def info(self) -> AgentInfo:
        assert self._info is not None
        return self._info

    @property
    def alive(self) -> bool:
        return self._info is not None and self.failure is None

    @property
    def throttled(self) -> bool:
        """Whether the host's ranks are waiting for our console or disk."""
        return self._untaken >= self._window

    async def settle(self) -> None:
        """Wait until the client is alive or has failed."""
        await self._settled.wait()

    def send(self, message: wire.Message, body: bytes = b"") -> None:
        self._unsent.put(wire.encode(message, body))

    def acknowledge(self, size: int) -> None:
        with self._lock:
            self._untaken -= size
        self.send({"type": "ack", "size": size})

    async def request(self, name: str, data: bytes = b"", /, **args: Any) -> Any:
        """Call a function of the agent. Raises Unfit if it raised, and Lost if the agent is gone."""
        if self.failure is not None:
            raise self.failure
        number = next(self._ids)
        self._replies[number] = self._loop.create_future()
        self.send({"type": "request", "id": number, "name": name, "args": args}, data)
        try:
            return await self._replies[number]
        finally:
            del self._replies[number]

    def fail(self, failure: Exception) -> None:
        """Give the client up. The agent, if it lives, notices and cleans up by itself."""
        if self.failure is None:
            was_alive = self.alive
            self.failure, self.failed_at = failure, time.monotonic()
            self._abort.fire()
            self._settled.set()
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(failure)
            if was_alive:
                self._on_message(self, {"type": "lost"}, b"")

    async def close(self, patience: float) -> None:
        """End the agent's input, and give it `patience` seconds to hang up, which it does once it is clean."""
        self._on_message = lambda *_: None
        if self.alive:
            self._unsent.put(None)
            await self._wait_for_end(patience)
        self.fail(Lost("the connection was closed"))
        # A thread in a name look-up cannot be woken. It is left to end by itself.
        await self._wait_for_end(0.5 if self._info is None else 3)
        if self._ended.is_set():
            self._thread.join()

    async def _wait_for_end(self, seconds: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._ended.wait(), seconds)

    def _expect_hello(self, seconds: float) -> None:
        """Until then there are no beats, and a write or a half-read frame could wait for ever."""

        def give_up() -> None:
            if self._info is None:
                self.fail(Offline("it fell silent after the login. Check the network, and try again"))

        self._post(lambda: self._loop.call_later(seconds, give_up))

    def _receive(self, frames: list[tuple[wire.Message, bytes]]) -> None:
        self.silence = 0.0
        for message, body in frames if self.failure is None else ():
            if message["type"] == "hello":
                self._info = _info(message)
                self._settled.set()
            elif message["type"] == "reply":
                self._resolve(message, body)
            elif message["type"] != "beat":
                with self._lock:
                    self._untaken += len(body)
                self._on_message(self, message, body)

    def _resolve(self, message: wire.Message, body: bytes) -> None:
        reply = self._replies.get(message["id"])
        if reply is None or reply.done():
            return
        if "error" in message:
            reply.set_exception(Unfit(bootstrap.last_lines(message["error"])))
        else:
            reply.set_result(message.get("value", body))

    def _end(self, failure: Exception) -> None:
        self.fail(failure)
        self._ended.set()

    def _post(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The run is over, and its loop closed.
            self._loop.call_soon_threadsafe(callback)

    def _read(self, dial: Dial) -> None:
        try:
            failure: Exception = self._relay(*dial(self._abort, self._expect_hello))
        except OSError as error:
            failure = Unreachable(f"this machine could not open the connection: {error}")
        except Exception as error:
            failure = error
        self._post(functools.partial(self._end, failure))

    def _relay(self, stream: Stream, first: bytes) -> Lost:
        writer = threading.Thread(target=self._write, args=(stream,), name="sshlaunch-write", daemon=True)
        writer.start()
        decoder = wire.Decoder()
        data = first or None
        why = "the connection was closed"
        try:
            while data != b"":
                if data is not None:
                    self._post(functools.partial(self._receive, decoder.feed(data)))
                data = stream.read()
        except wire.WireError as error:
            why = f"something else wrote to the agent's output ({error})"
        finally:
            self._abort.fire()
            self._abort.by(None)
            self._unsent.put(None)
            writer.join()
            stream.close()
        return Lost(f"{why}\n{bootstrap.last_lines(stream.errors, 3)}".strip())

    def _write(self, stream: Stream) -> None:
        with contextlib.suppress(OSError):
            for data in iter(self._unsent.get, None):
                stream.write(data)
            stream.end_input()


def _info(hello: wire.Message) -> AgentInfo:
    return AgentInfo(
        hostname=hello["hostname"],
        python=hello["python"],
        python_version=tuple(hello["python_version"]),
        environ=hello["environ"],
        nccl_conf=frozenset(hello["nccl_conf"]),
        interfaces=tuple((name, address) for name, address in hello["interfaces"]),
        scratch=hello["scratch"],
        identity=hello["identity"],
    )
