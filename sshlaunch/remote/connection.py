"""One login to a host, as messages in both directions. Two threads do the blocking, so the loop never has to."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import queue
from collections.abc import Callable

from ..agent import protocol, wire
from ..errors import SshlaunchError
from ..runs.background import Background
from ..textfile import last_lines
from ..transport.bootstrap import crash_in
from ..transport.stream import Abort, AgentBug, Lost, Offline, Stream, Unreachable

# Runs on the connection's thread. It is given a function to call once it has a shell, with the seconds that the
# agent then has for its first message. Returns the stream, and the first bytes of the agent's frames.
Dial = Callable[[Abort, Callable[[float], None]], tuple[Stream, bytes]]


class Connection:
    """Both callbacks run in the loop. `on_messages` gets an empty list for part of a frame: the host is there."""

    def __init__(
        self,
        label: str,
        dial: Dial,
        background: Background,
        on_messages: Callable[[list[protocol.FromAgent]], None],
        on_failure: Callable[[SshlaunchError], None],
    ) -> None:
        self._label = label
        self._background = background
        self._on_messages = on_messages
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._unsent: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._abort = Abort()
        self._heard = False
        self._ended = asyncio.Event()
        self._reader = background.thread("read", functools.partial(self._read, dial))

    def send(self, message: protocol.ToAgent) -> None:
        """Never blocks, from any thread."""
        self._unsent.put(wire.encode(message))

    def abort(self) -> None:
        self._abort.fire()

    async def close(self, patience: float) -> None:
        """End the agent's input, and give it `patience` seconds to hang up, which it does once it is clean."""
        if self._heard and not self._abort.fired:
            self._unsent.put(None)
            await self._wait_for_end(patience)
        self.abort()
        # A thread in a name look-up cannot be woken. It is left to end by itself.
        await self._wait_for_end(3 if self._heard else 0.5)
        if self._ended.is_set():
            self._reader.join()

    async def _wait_for_end(self, seconds: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._ended.wait(), seconds)

    def _expect_agent(self, seconds: float) -> None:
        """Until it speaks there are no beats, and a write or a half-read frame could wait for ever."""

        def give_up() -> None:
            if not self._heard:
                self._on_failure(Offline("it fell silent after the login. Check the network, and try again"))

        self._post(lambda: self._loop.call_later(seconds, give_up))

    def _post(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The run is over, and its loop closed.
            self._loop.call_soon_threadsafe(callback)

    def _read(self, dial: Dial) -> None:
        failure: SshlaunchError = Lost("an internal error has ended the connection")
        try:
            failure = self._relay(*dial(self._abort, self._expect_agent))
        except OSError as error:
            failure = Unreachable(f"this machine could not open the connection: {error}")
        except SshlaunchError as error:
            failure = error
        except AgentBug as bug:
            self._background.report(f"the agent on {self._label}", str(bug))
        except Exception as error:
            # Here and not by the thread's guard, so that the bug is known before the loss that it causes.
            self._background.report(f"the connection to {self._label}", error)
        self._post(self._ended.set)
        self._post(functools.partial(self._on_failure, failure))

    def _relay(self, stream: Stream, first: bytes) -> Lost:
        writer = self._background.thread("write", functools.partial(self._write, stream))
        decoder = wire.Decoder(protocol.FromAgent)
        data = first or None
        why = "the connection was closed"
        try:
            while data != b"":
                if data is not None:
                    messages = decoder.feed(data)
                    self._heard |= bool(messages)
                    self._post(functools.partial(self._on_messages, messages))
                data = stream.read()
        except wire.WireError as error:
            why = f"something else wrote to the agent's output ({error})"
        finally:
            self._abort.fire()
            self._abort.by(None)
            self._unsent.put(None)
            writer.join()
            stream.close()
        if bug := crash_in(stream.errors):
            raise bug
        return Lost(f"{why}\n{last_lines(stream.errors, 3)}".strip())

    def _write(self, stream: Stream) -> None:
        with contextlib.suppress(OSError):
            try:
                for data in iter(self._unsent.get, None):
                    stream.write(data)
            finally:
                stream.end_input()
