"""The thread that conducts a run, and the way in for the user's signals."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import signal
import socket
from collections.abc import Awaitable, Callable

from ..inputs.request import Request
from ..inputs.spec import ClusterSpec
from ..remote.group import AgentGroup, HostsFailed
from ..runs.events import Emit, Outcome
from ..transport.prompts import Hush, Prompter
from .attempt import Attempt

# `timeout` signals both its child and the child's group. Within this time, that counts as one signal.
_ECHO = 0.02

Work = Callable[["Supervisor"], Awaitable[Outcome]]


class Supervisor:
    """Runs `work`, which is a job, a command, a check or a copy, and closes every connection after it."""

    agents: AgentGroup

    def __init__(
        self,
        request: Request[ClusterSpec],
        run_id: str,
        log_dir: str | None,
        work: Work,
        emit: Emit,
        hush: Hush,
    ) -> None:
        self.run_id = run_id
        self.log_dir = log_dir
        self.emit = emit
        self.on_stop_order: Callable[[], None] = lambda: self.deliver(signal.SIGTERM)
        self.attempts: list[Outcome] = []
        self.stopped_by: signal.Signals | None = None
        self.prompter = Prompter(hush)
        self._request = request
        self._work = work
        self._loop = asyncio.new_event_loop()
        self._task: asyncio.Future[Outcome] | None = None
        self._attempt: Attempt | None = None
        self._pending: set[signal.Signals] = set()

    def run(self, control: socket.socket | None) -> Outcome:
        """Blocks until the run is over and the hosts are clean. Other commands may call on `control`."""
        try:
            outcome = self._loop.run_until_complete(self._serve(control))
            return dataclasses.replace(outcome, attempts=tuple(self.attempts))
        finally:
            self._loop.run_until_complete(self._loop.shutdown_default_executor())
            self._loop.close()

    def deliver(self, number: signal.Signals) -> None:
        """Safe from any thread and from a signal handler, at any time."""
        with contextlib.suppress(RuntimeError):  # The run is over, and its loop closed.
            self._loop.call_soon_threadsafe(self._await_echo, number)

    async def watch(self, attempt: Attempt) -> Outcome:
        """While an attempt runs, signals go to its ranks. At any other time they cancel the work."""
        self._attempt = attempt
        try:
            self.attempts.append(await attempt.run())
            return self.attempts[-1]
        finally:
            self._attempt = None

    async def _serve(self, control: socket.socket | None) -> Outcome:
        # A copy, as the run counts as alive for as long as the socket is open, and must until it is on record.
        server = control and await asyncio.start_unix_server(self._answer, sock=control.dup())
        try:
            return await self._conduct()
        finally:
            if server:
                server.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, asyncio.CancelledError):
            order = await reader.readline()
            if order == b"stop\n":
                self.on_stop_order()
            elif order == b"stacks\n":
                stacks = {} if self._attempt is None else await self._attempt.stacks(force=False)
                writer.write(json.dumps(list(stacks.items())).encode())
                await writer.drain()

    async def _conduct(self) -> Outcome:
        self.agents = AgentGroup(self._request, self.emit, self.prompter)
        if self._request.selection.managed:
            self.agents.on_leaving = lambda: self._interrupt(signal.SIGTERM)
        try:
            self._task = asyncio.ensure_future(self._work(self))
            return await self._task
        except HostsFailed as failure:
            return failure.outcome
        except asyncio.CancelledError:
            pass
        finally:
            await self.agents.close()
        assert self.stopped_by is not None
        return Outcome("stopped", 128 + self.stopped_by, cause=self.stopped_by.name)

    def _await_echo(self, number: signal.Signals) -> None:
        if number not in self._pending:
            self._pending.add(number)
            self._loop.call_later(_ECHO, self._on_signal, number)

    def _on_signal(self, number: signal.Signals) -> None:
        self._pending.remove(number)
        if number in (signal.SIGUSR1, signal.SIGUSR2):
            if self._attempt is not None:
                self._attempt.relay(number)
            return
        self._interrupt(number)

    def _interrupt(self, number: signal.Signals) -> None:
        self.stopped_by = self.stopped_by or number
        if self._attempt is not None:
            self._attempt.interrupt(number)
        elif self._task is not None:
            self._task.cancel()
