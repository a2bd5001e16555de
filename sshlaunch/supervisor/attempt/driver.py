"""Running an attempt: telling its state machine what happens, and carrying out the orders."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time

from ...agent import protocol
from ...agent.serve import Agent
from ...errors import SshlaunchError
from ...plan.plan import Plan
from ...remote.client import AgentClient
from ...remote.group import AgentGroup
from ...runs.events import AttemptEnded, ConnectionLost, Outcome, Output, Stack
from ...transport.stream import Lost
from .state import Disconnect, Heard, Hung, Input, Order, Phase, Send, SetTimer, State, TimedOut, Timer
from .step import begin, step

# A host takes up to 3 s to give up on its ranks' stacks, and may be answering another question first.
_STACKS_LIMIT = 7.0


class Driver:
    def __init__(self, agents: AgentGroup, plan: Plan, hang_timeout: float | None, independent: bool) -> None:
        self.clients = {node.host.label: agents.clients[node.host] for node in plan.nodes}
        self._agents = agents
        self._hang_timeout = hang_timeout
        silent = frozenset(label for label, client in self.clients.items() if client in agents.silent)
        self.state: State
        self.state, self._first_orders = begin(
            plan, agents.request.spec.grace, independent=independent, silent=silent
        )
        self._timers: dict[Timer, asyncio.TimerHandle] = {}
        self._last_output = time.monotonic()
        self._collecting: asyncio.Future[dict[int, Stack]] | None = None
        self._outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

    async def run(self) -> Outcome:
        for order in self._first_orders:
            self._obey(order)
        for client in self.clients.values():
            if not client.alive:
                self.tell(ConnectionLost(client.label, str(client.failure)))
        timeout = self._hang_timeout
        watcher = self._agents.background.task("hang", self._watch_for_hang(timeout)) if timeout else None
        try:
            return await self._outcome
        finally:
            for timer in self._timers.values():
                timer.cancel()
            if watcher is not None:
                watcher.cancel()

    def tell(self, happened: Input) -> None:
        if isinstance(happened, Heard) and isinstance(happened.message, protocol.Started):
            self._last_output = time.monotonic()
        try:
            self.state, orders = step(self.state, happened)
            for order in orders:
                self._obey(order)
        except Exception as error:
            # A machine that is broken cannot be asked to stop itself. The hosts do that once we hang up.
            if not self._outcome.done():
                self._outcome.set_exception(error)

    def pass_on(self, client: AgentClient, output: protocol.Output) -> None:
        """Output decides nothing, so it does not go through the machine."""
        self._last_output = time.monotonic()
        event = Output(output.attempt, output.rank, client.label, output.stream, output.data)
        self._agents.emit(event, functools.partial(client.acknowledge, len(output.data)))

    async def stacks(self) -> dict[int, Stack]:
        """Where each running rank is. Callers who ask at the same time share one answer."""
        if self._collecting is None or self._collecting.done():
            self._collecting = asyncio.ensure_future(self._collect_stacks(force=False))
        return await asyncio.shield(self._collecting)

    def _obey(self, order: Order) -> None:
        match order:
            case Send(host, message):
                self.clients[host].send(message)
            case SetTimer(timer, seconds):
                if timer in self._timers:
                    self._timers[timer].cancel()
                self._timers[timer] = asyncio.get_running_loop().call_later(
                    seconds, self.tell, TimedOut(timer)
                )
            case Disconnect(host, why):
                self.clients[host].fail(Lost(why))
            case _:
                self._agents.emit(order)
                if isinstance(order, AttemptEnded):
                    self._outcome.set_result(order.outcome)

    async def _collect_stacks(self, *, force: bool) -> dict[int, Stack]:
        """A rank that does not say has an empty stack."""
        found: dict[int, Stack] = {}

        async def ask(client: AgentClient) -> None:
            with contextlib.suppress(SshlaunchError, asyncio.TimeoutError):
                found.update(
                    await asyncio.wait_for(client.call(Agent.collect_stacks, force=force), _STACKS_LIMIT)
                )

        await asyncio.gather(
            *(ask(client) for client in self.clients.values() if client not in self._agents.silent)
        )
        return {rank: found.get(rank, ()) for rank in sorted(self.state.running)}

    async def _watch_for_hang(self, timeout: float) -> None:
        while self.state.phase <= Phase.RUNNING:
            await asyncio.sleep(min(1, timeout / 10))
            busy = [self.clients[host] for host in self.state.busy]
            # Ranks that have not started, wait for our console or cannot be heard are not the ones that hang.
            if self.state.awaited or any(
                client.throttled or client in self._agents.silent for client in busy
            ):
                self._last_output = time.monotonic()
            elif time.monotonic() - self._last_output > timeout:
                # An outage that is too young to be announced looks the same, so all hosts must answer first.
                quiet_since = self._last_output
                await self._agents.each("checking", busy, AgentClient.ping)
                if self._last_output == quiet_since and self.state.phase is Phase.RUNNING:
                    self.tell(Hung(timeout, await self._collect_stacks(force=True)))
