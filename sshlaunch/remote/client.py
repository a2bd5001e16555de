"""The supervisor's end of one agent: who it is, the calls that it has yet to answer, and whether it lives."""

from __future__ import annotations

import asyncio
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from ..agent import codec, health, protocol
from ..agent.serve import Agent
from ..errors import SshlaunchError
from ..hosts import Host
from ..runs.background import Background
from ..runs.events import ConnectionLost
from ..textfile import last_lines
from ..transport.stream import Lost, Unfit
from .connection import Connection, Dial

_P = ParamSpec("_P")
_R = TypeVar("_R")
# What an agent tells without being asked.
News = (
    protocol.AttemptNews
    | protocol.Output
    | protocol.Samples
    | protocol.Prompt
    | protocol.Terminated
    | ConnectionLost
)


class AgentClient:
    """It knows nothing of streams or threads. Its methods belong to the loop, but for `send` and `acknowledge`."""

    def __init__(
        self,
        host: Host,
        dial: Dial,
        window: int,
        background: Background,
        on_news: Callable[[AgentClient, News], None],
    ) -> None:
        self.host = host
        self.label = host.label
        # For how long it has not been heard, and what its last beat said that it was waiting for.
        self.silence = 0.0
        self.stuck: tuple[str, ...] = ()
        # Why the agent is of no more use. It is set once.
        self.failure: SshlaunchError | None = None
        self.failed_at = 0.0
        self._window = window
        self._background = background
        self._on_news = on_news
        self._info: protocol.AgentInfo | None = None
        self._settled = asyncio.Event()
        self._replies: dict[int, asyncio.Future[protocol.Reply]] = {}
        self._ids = itertools.count()
        self._untaken = 0
        self._lock = threading.Lock()
        self._connection = Connection(host.label, dial, background, self._receive, self.fail)

    @property
    def info(self) -> protocol.AgentInfo:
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
        """Wait until the agent is alive or has failed."""
        await self._settled.wait()

    def send(self, message: protocol.ToAgent) -> None:
        self._connection.send(message)

    def acknowledge(self, size: int) -> None:
        with self._lock:
            self._untaken -= size
        self.send(protocol.Ack(size))

    @overload
    async def call(
        self, method: Callable[Concatenate[Agent, _P], _R], /, *_: _P.args, **arguments: _P.kwargs
    ) -> _R: ...

    @overload
    async def call(self, function: Callable[_P, _R], /, *_: _P.args, **arguments: _P.kwargs) -> _R: ...

    async def call(self, function: Callable[..., Any], /, *by_position: Any, **arguments: Any) -> Any:
        """Have the agent call its own copy of `function`, with keyword arguments. mypy checks them as for ours.

        Raises Unfit if that raised OSError, Lost if the agent is gone, and WrongType for a value of another type.
        """
        assert not by_position
        if self.failure is not None:
            raise self.failure
        number, data = next(self._ids), arguments.pop("data", None)
        self._replies[number] = asyncio.get_running_loop().create_future()
        try:
            self.send(protocol.Call(number, protocol.name_of(function), arguments, data))
            reply = await self._replies[number]
        finally:
            del self._replies[number]
        returns = codec.annotations_of(function)["return"]
        return (
            reply.data
            if returns is bytes and reply.data is not None
            else codec.from_json(returns, reply.value)
        )

    async def ping(self) -> None:
        await self.call(health.clock)

    def fail(self, failure: SshlaunchError) -> None:
        """Give the agent up. If it lives, it notices and cleans up by itself."""
        was_alive = self.alive
        self._retire(failure)
        self._connection.abort()
        if was_alive:
            self._on_news(self, ConnectionLost(self.label, str(failure)))

    async def close(self, patience: float) -> None:
        self._retire(Lost("the connection was closed"))
        await self._connection.close(patience)

    def _retire(self, failure: SshlaunchError) -> None:
        if self.failure is None:
            self.failure, self.failed_at = failure, time.monotonic()
            self._settled.set()
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(failure)

    def _receive(self, messages: list[protocol.FromAgent]) -> None:
        self.silence = 0.0
        for message in messages:
            if self.failure is not None:
                return
            match message:
                case protocol.AgentInfo():
                    self._info = message
                    self._settled.set()
                case protocol.Beat():
                    self.stuck = message.stuck
                case protocol.Reply() | protocol.Refusal():
                    self._resolve(message)
                case protocol.Bug():
                    self._background.report(f"the agent on {self.label}", message.traceback)
                case protocol.Output():
                    with self._lock:
                        self._untaken += len(message.data)
                    self._on_news(self, message)
                case _:
                    self._on_news(self, message)

    def _resolve(self, answer: protocol.Reply | protocol.Refusal) -> None:
        reply = self._replies.get(answer.id)
        if reply is None or reply.done():
            return
        if isinstance(answer, protocol.Refusal):
            reply.set_exception(Unfit(last_lines(answer.text)))
        else:
            reply.set_result(answer)
