"""Which host has which place in a job, and filling the place of one that is lost or keeps failing."""

from __future__ import annotations

import asyncio
import collections
import dataclasses
import time
from collections.abc import Sequence

from ..agent.processes import KILL_WAIT
from ..agent.wire import beat_interval
from ..errors import SshlaunchError
from ..hosts import Host, fold
from ..inputs.launchers import launcher_of
from ..inputs.request import JobRequest
from ..plan.facts import Facts
from ..plan.plan import NodeAssignment, seats_for, slots_of
from ..remote.client import AgentClient, Lost
from ..remote.group import HostsFailed, fail_on
from ..runs.events import Notice, Outcome, Problem
from ..transport.stream import Offline
from .attempt import Attempt
from .inspection import survey
from .supervisor import Supervisor

# How often a host may lose its connection during one recovery and still be trusted with its place.
_BREAKS = 3


class Roster:
    """The others keep their node ranks when a host is replaced, and the world size never changes."""

    def __init__(self, request: JobRequest, supervisor: Supervisor) -> None:
        self._request = request
        self._supervisor = supervisor
        self._agents = supervisor.agents
        self._spares = list(request.selection.spares)
        # Replaced for being the culprit. They are better than nobody.
        self._benched: list[Host] = []
        # Spares that have a place, and have not yet been through a start.
        self._untried: list[Host] = []
        self._breaks: collections.Counter[Host] = collections.Counter()
        self._last_culprit: str | None = None
        self.seats: list[NodeAssignment] = []

    @property
    def facts(self) -> dict[Host, Facts]:
        """Of the nodes that this supervisor starts, in order."""
        return {seat.host: seat.facts for seat in self.seats if seat.host and seat.facts}

    async def gather(self) -> None:
        """Connect to and check every host. Only a spare may fail."""
        hosts = [*self._request.pool.hosts, *self._spares]
        await self._agents.connect(hosts)
        facts, failures = await self._survey(hosts)
        fail_on((host, error) for host, error in failures if host not in self._spares)
        self.seats = seats_for(self._request, facts)
        unready = {host: _first_line(error) for host, error in failures}
        for host in self._spares:
            if host not in unready and slots_of(host, facts[host]) < min(seat.slots for seat in self.seats):
                unready[host] = "it has fewer slots than any node"
        for host, why in unready.items():
            self._say("warning", f"the spare {host.label} is not ready: {why}")
        if ready := [host.label for host in self._spares if host not in unready]:
            self._say("info", f"standing by: {fold(ready)}")

    async def mend(self, attempt: Attempt, outcome: Outcome) -> None:
        """Return once nothing of `attempt` can be running and every place has a sound host, or raise."""
        self._untried.clear()
        self._breaks.clear()
        if any(states != {"D"} for states in attempt.survivors.values()):
            raise _cannot_restart("the last attempt's processes are not all gone", unclean=outcome.unclean)
        for client in attempt.leaving:
            client.fail(Lost("its agent was told to end"))
        regained = await asyncio.gather(*map(self._see_off, attempt.unconfirmed))
        # A process that is stuck in the kernel will never run again, but it holds its GPU.
        stuck = {client.host: "has a process that cannot be killed" for client in attempt.survivors}
        await self._refill(stuck, regained)
        culprit = outcome.culprit.host if outcome.culprit else None
        twice = next((host for host in self.facts if host.label == culprit == self._last_culprit), None)
        self._last_culprit = culprit
        if twice is not None and await self._replace(twice, "was the culprit twice running", self._spares):
            self._benched.append(twice)

    async def recover(self, failure: HostsFailed) -> None:
        """After trouble in preparing a restart: deal with the hosts at fault, or raise."""
        problems = {problem.host: problem.text.partition("\n")[0] for problem in failure.outcome.problems}
        # A master that nobody reaches shows as everybody else's problem, so the newcomers go first.
        suspects = [host for host in self.facts if host in self._untried]
        suspects = suspects or [host for host in self.facts if host.label in problems]
        if all(self._agents.clients[host].alive for host in self.facts):
            why = next(iter(problems.values()))
            await self._refill(
                {host: f"is unfit ({problems.get(host.label, why)})" for host in suspects[:1]}, []
            )
        else:
            await self._refill({}, [])

    async def _refill(self, vacant: dict[Host, str], dialled: list[Host]) -> None:
        """Until all places are filled by live hosts. Another may break while this waits for one."""
        while True:
            broken = [host for host in self.facts if not self._agents.clients[host].alive]
            again = [host for host in broken if host not in dialled and host not in vacant]
            if not (vacant or dialled or again):
                return
            self._breaks.update(again)
            vacant |= {host: "keeps losing its connection" for host in again if self._breaks[host] > _BREAKS}
            again = [host for host in again if host not in vacant]
            await self._agents.connect(again)
            facts, failures = await self._survey([*dialled, *again])
            vacant |= {host: f"stays lost ({_first_line(error)})" for host, error in failures}
            self.seats = [
                dataclasses.replace(seat, facts=facts[seat.host]) if seat.host in facts else seat
                for seat in self.seats
            ]
            for host, why in vacant.items():
                if not await self._replace(host, why, self._spares + self._benched):
                    raise _cannot_restart("no spare with enough slots is ready", (Problem(host.label, why),))
                await self._agents.clients[host].close(0)
            vacant, dialled = {}, []

    async def _survey(self, hosts: Sequence[Host]) -> tuple[dict[Host, Facts], list[tuple[Host, Exception]]]:
        request = self._request
        needs_torch = launcher_of(request.spec).uses_torchrun
        return await survey(self._supervisor, request, hosts, request.program, needs_torch=needs_torch)

    async def _see_off(self, old: AgentClient) -> Host:
        """Dial a host again until it has confirmed its clean-up, or has had the time to do it alone."""
        spec, host, clients = self._request.spec, old.host, self._agents.clients
        # Counted from when we gave up: until then it may still have heard us.
        deadline = (
            old.failed_at + spec.lost_timeout + spec.grace + 2 * beat_interval(spec.lost_timeout) + KILL_WAIT
        )
        pause, announced = 0.5, False
        while True:
            last_try = time.monotonic() >= deadline
            if not clients[host].alive:
                await self._agents.connect([host])
            if await self._confirms(clients[host], old) or last_try:
                return host
            left = deadline - time.monotonic()
            if left > 0 and not announced:
                announced = True
                self._say("info", f"{host.label} may still be running its ranks: waiting up to {left:.0f} s")
            # A refused login is not tried again and again, but a host that was booting gets one more chance.
            await asyncio.sleep(min(pause, left) if isinstance(clients[host].failure, Offline) else left)
            pause = min(2 * pause, 30)

    async def _confirms(self, client: AgentClient, old: AgentClient) -> bool:
        found = {"old": old.info.identity, "scratch": old.info.scratch, "grace": self._request.spec.grace}
        try:
            answer = await client.request("fencing.end_predecessor", **found)
        except SshlaunchError:
            return False
        if answer == "survives":
            problem = Problem(client.label, "processes of the last attempt have survived SIGKILL")
            raise _cannot_restart("the last attempt's processes are not all gone", unclean=(problem,))
        return bool(answer == "gone")

    async def _replace(self, host: Host, why: str, candidates: Sequence[Host]) -> bool:
        index, seat = next((index, seat) for index, seat in enumerate(self.seats) if seat.host == host)
        for spare in [spare for spare in candidates if (spare.slots or seat.slots) >= seat.slots]:
            if not self._agents.clients[spare].alive:
                await self._agents.connect([spare])
            facts, failures = await self._survey([spare])
            if failures:
                self._say("warning", f"the spare {spare.label} is not ready: {_first_line(failures[0][1])}")
            elif slots_of(spare, facts[spare]) >= seat.slots:
                (self._spares if spare in self._spares else self._benched).remove(spare)
                self._untried.append(spare)
                self.seats[index] = NodeAssignment(seat.slots, spare, facts[spare])
                self._say("warning", f"{host.label} {why}; {spare.label} takes its place as node {index}")
                return True
        return False

    def _say(self, level: str, text: str) -> None:
        self._agents.emit(Notice(level, text))


def _cannot_restart(
    why: str, problems: tuple[Problem, ...] = (), unclean: tuple[Problem, ...] = ()
) -> HostsFailed:
    return HostsFailed(
        Outcome("lost", 255, problems=problems, unclean=unclean, cause=f"cannot restart: {why}")
    )


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
