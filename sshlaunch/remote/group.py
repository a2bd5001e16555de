"""The agents of one run: connecting to all, asking all, and noticing when one falls silent."""

from __future__ import annotations

import asyncio
import functools
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from ..agent import wire
from ..hosts import Host, fold
from ..inputs.request import Request
from ..inputs.spec import ClusterSpec
from ..runs.events import Emit, Notice, Outcome, Problem, Progress, Reason, StateChanged
from ..textfile import printable
from ..transport import bootstrap
from ..transport.connector import Connector
from ..transport.prompts import Prompter
from ..transport.stream import Abort, Stream, Unfit, UnknownKey, Unreachable
from .client import AgentClient, Lost

_T = TypeVar("_T")
Listener = Callable[[AgentClient, wire.Message, bytes], bool]

# How long a wait lasts before the user is told who is holding things up.
_PATIENCE = 9.0
# Output that may be on its way from all hosts together, and the bounds for one.
_WINDOWS, _LEAST_WINDOW, _MOST_WINDOW = 32 << 20, 128 << 10, 2 << 20
_REASONS: dict[type[Exception], Reason] = {Unreachable: "unreachable", Lost: "lost", Unfit: "unfit"}


class HostsFailed(Exception):
    """Hosts have problems that end the run before, or without, an attempt."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def judge(failures: Iterable[tuple[Host, Exception]]) -> Outcome | None:
    """One outcome for all of these, if there are any. An error that is not the host's is raised."""
    failures = list(failures)
    for _, error in failures:
        if not isinstance(error, tuple(_REASONS)):
            raise error
    problems = tuple(Problem(host.label, str(error)) for host, error in failures)
    found = (
        reason for kind, reason in _REASONS.items() if any(isinstance(error, kind) for _, error in failures)
    )
    return Outcome(next(found), 255, problems=problems) if failures else None


def fail_on(failures: Iterable[tuple[Host, Exception]]) -> None:
    outcome = judge(failures)
    if outcome is not None:
        raise HostsFailed(outcome)


class AgentGroup:
    def __init__(self, request: Request[ClusterSpec], emit: Emit, prompter: Prompter) -> None:
        self.emit = emit
        self.clients: dict[Host, AgentClient] = {}
        # Gets every message that is not a reply, and {"type": "lost"} when a client fails. It says
        # whether the client is its concern.
        self.listener: Listener | None = None
        self.on_connected: Callable[[AgentClient], None] = lambda _: None
        self.on_leaving: Callable[[], None] = lambda: None
        self.request = request
        self._spec = request.spec
        self._connector = Connector(request.spec, prompter, request.selection.route)
        self._window = max(_LEAST_WINDOW, min(_MOST_WINDOW, _WINDOWS // len(request.pool)))
        self._retired: list[AgentClient] = []
        self._silent: set[AgentClient] = set()
        self._beats = asyncio.create_task(self._beat())

    @property
    def alive(self) -> list[AgentClient]:
        return [client for client in self.clients.values() if client.alive]

    @property
    def failures(self) -> list[tuple[Host, Exception]]:
        return [(host, client.failure) for host, client in self.clients.items() if client.failure is not None]

    def is_silent(self, client: AgentClient) -> bool:
        return client in self._silent

    async def connect(self, hosts: Sequence[Host]) -> None:
        """Try all of these at once. Those that could not be reached are in `failures` afterwards."""
        if hosts:
            self.emit(StateChanged("connect"))
        try:
            while hosts:
                self._retired += [self.clients[host] for host in hosts if host in self.clients]
                for host in hosts:
                    self.clients[host] = AgentClient(
                        host, functools.partial(self._dial, host), self._window, self._on_message
                    )
                await self.each("connecting", [self.clients[host] for host in hosts], self._settle)
                hosts = await self._ask_about_keys(hosts)
        finally:
            if all(client.alive or client.failure for client in self.clients.values()):
                self._connector.rest()

    async def each(
        self,
        doing: str,
        clients: Sequence[AgentClient],
        action: Callable[[AgentClient], Awaitable[_T]],
        limit: float | None = None,
    ) -> tuple[dict[Host, _T], list[tuple[Host, Exception]]]:
        """Run `action` for all clients at once, showing progress. Returns the results and the failures."""
        waiting = dict.fromkeys(client.label for client in clients)

        def show() -> None:
            done = f"{len(clients) - len(waiting)}/{len(clients)}"
            rest = f", waiting for {fold(waiting)}" if 0 < len(waiting) <= 16 else ""
            self.emit(Progress(f"{doing}: {done} hosts{rest}" if waiting else ""))

        def name_the_slow() -> None:
            if not self._connector.prompter.busy:
                self.emit(Notice("info", f"still {doing}: waiting for {fold(waiting)}"))

        async def run(client: AgentClient) -> _T:
            try:
                return await asyncio.wait_for(action(client), limit)
            except asyncio.TimeoutError:
                raise Unfit(
                    f"no answer in {limit:g} s while {doing}. Is a file system stuck there?"
                ) from None
            finally:
                del waiting[client.label]
                show()

        show()
        reminder = asyncio.get_running_loop().call_later(_PATIENCE, name_the_slow)
        try:
            answers = await asyncio.gather(*map(run, clients), return_exceptions=True)
        finally:
            reminder.cancel()
        pairs = [(client.host, answer) for client, answer in zip(clients, answers, strict=True)]
        results = {host: answer for host, answer in pairs if not isinstance(answer, BaseException)}
        return results, [(host, answer) for host, answer in pairs if isinstance(answer, Exception)]

    async def all(
        self,
        doing: str,
        clients: Sequence[AgentClient],
        action: Callable[[AgentClient], Awaitable[_T]],
        limit: float | None = None,
    ) -> dict[Host, _T]:
        """As `each`, where one failure ends the run."""
        results, failures = await self.each(doing, clients, action, limit)
        fail_on(failures)
        return results

    async def close(self) -> None:
        self._beats.cancel()
        self._connector.prompter.close()
        clients = [*self.clients.values(), *self._retired]
        await asyncio.gather(*(client.close(0 if client in self._silent else 2) for client in clients))
        self._connector.rest()

    async def _settle(self, client: AgentClient) -> None:
        await client.settle()
        if client.alive:
            self.on_connected(client)

    def _dial(self, host: Host, abort: Abort, expect_hello: Callable[[float], None]) -> tuple[Stream, bytes]:
        def note(level: str, text: str) -> None:
            self.emit(Notice(level, f"{host.label}: {text}"))

        spec, python = self._spec, self.request.python_on(host)
        folder = self.request.folder_on(host)
        startup = bootstrap.Startup(python or sys.executable, python is None, folder, spec.setup, spec.wrap)
        settings = {"lost_timeout": spec.lost_timeout, "window": self._window}
        stream = self._connector.open_shell(host, abort, note)
        try:
            timeout = max(spec.lost_timeout, spec.connect_timeout)
            # Later than the waits of the start itself, which can say more: for a login shell, and for Python.
            expect_hello((2 if spec.setup else 1) * (timeout + 3))
            return stream, bootstrap.start_agent(stream, startup, settings, timeout)
        except BaseException:
            abort.by(None)
            stream.close()
            raise

    async def _ask_about_keys(self, dialled: Sequence[Host]) -> list[Host]:
        """One question for all unknown hosts. Returns those to dial again."""
        approved = self._connector.known.approved
        unknown = {
            host: error
            for host, error in self.failures
            if isinstance(error, UnknownKey) and error.fingerprint not in approved and host in dialled
        }
        if not unknown:
            return []
        keys = dict.fromkeys(f"  {printable(error.name)}  {error.fingerprint}" for error in unknown.values())
        question = "\n".join(["These hosts are not in known_hosts:", *keys, "Trust them and add their keys?"])
        if not await asyncio.to_thread(self._connector.prompter.confirm, question):
            return []
        approved.update(error.fingerprint for error in unknown.values())
        return list(unknown)

    def _on_message(self, client: AgentClient, message: wire.Message, body: bytes) -> None:
        if message["type"] == "leaving":
            self.on_leaving()
        heard = self.listener is not None and self.listener(client, message, body)
        if not heard and message["type"] == "leaving":
            client.fail(Lost("its agent was told to end"))

    async def _beat(self) -> None:
        timeout = self._spec.lost_timeout
        interval = wire.beat_interval(timeout)
        while True:
            await asyncio.sleep(interval)
            clients = self.alive
            for client in clients:
                client.send({"type": "beat"})
                # Counted in beats, so time that this process spent frozen is not held against the host.
                client.silence += interval
            silent = {client for client in clients if client.silence > min(_PATIENCE, timeout / 2)}
            new = [client.label for client in clients if client in silent - self._silent]
            back = [client.label for client in clients if client in self._silent - silent]
            self._silent = silent
            if new:
                text = f"{fold(new)}: silent; it counts as lost after {timeout:g} s (--lost-timeout)"
                self.emit(Notice("warning", text))
            if back:
                self.emit(Notice("warning", f"{fold(back)}: answering again"))
            for client in clients:
                if client.silence > timeout + interval / 2:
                    client.fail(Lost(f"silent for {timeout:g} s (--lost-timeout)"))
