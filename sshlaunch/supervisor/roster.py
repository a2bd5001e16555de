"""Which host has which place in a job, and filling the place of one that is lost or keeps failing."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Sequence

from ..agent.processes import KILL_WAIT
from ..agent.wire import beat_interval
from ..errors import SshlaunchError
from ..events import Notice, Outcome, Problem
from ..hosts import Host, fold
from ..plan.facts import Facts
from ..plan.launchers import launcher_of
from ..plan.plan import Seat, seats_for, slots_of
from ..plan.request import JobRequest
from ..transport.stream import Offline
from .attempt import Attempt
from .fleet import HostsFailed, fail_on
from .link import Link, Lost
from .supervisor import Supervisor
from .survey import survey


class Roster:
    """The others keep their node ranks when a host is replaced, and the world size never changes."""

    def __init__(self, request: JobRequest, supervisor: Supervisor) -> None:
        self._request = request
        self._supervisor = supervisor
        self._fleet = supervisor.fleet
        self._spares = list(request.source.spares)
        self._last_culprit: str | None = None
        self.seats: list[Seat] = []

    @property
    def facts(self) -> dict[Host, Facts]:
        """Of the nodes that this supervisor starts, in order."""
        return {seat.host: seat.facts for seat in self.seats if seat.host and seat.facts}

    async def gather(self) -> None:
        """Connect to and check every host. Only a spare may fail."""
        hosts = [*self._request.pool.hosts, *self._spares]
        await self._fleet.connect(hosts)
        facts, failures = await self._survey(hosts)
        fail_on((host, error) for host, error in failures if host not in self._spares)
        for host, error in failures:
            self._say("warning", f"the spare {host.label} is not ready: {_first_line(error)}")
        ready = [host.label for host in self._spares if host not in dict(failures)]
        if ready:
            self._say("info", f"standing by: {fold(ready)}")
        self.seats = seats_for(self._request, facts)

    async def mend(self, attempt: Attempt, outcome: Outcome) -> None:
        """Return once nothing of `attempt` can be running and every seat has a sound host, or raise."""
        if any(states != {"D"} for states in attempt.survivors.values()):
            raise self._give_up(outcome, [], "the last attempt's processes are not all gone")
        # A process that is stuck in the kernel will never run again, but it holds its GPU.
        vacant = {link.host: "has a process that cannot be killed" for link in attempt.survivors}
        for link in attempt.leaving:
            link.fail(Lost("its agent was told to end"))
        broken = [self._fleet.links[host] for host in self.facts if not self._fleet.links[host].alive]
        await asyncio.gather(*(self._regain(link, link in attempt.unconfirmed) for link in broken))
        if broken:
            facts, failures = await self._survey([link.host for link in broken])
            vacant |= {host: f"stays lost ({_first_line(error)})" for host, error in failures}
            self.seats = [
                dataclasses.replace(seat, facts=facts[seat.host]) if seat.host in facts else seat
                for seat in self.seats
            ]
        unfilled = [
            Problem(host.label, why) for host, why in vacant.items() if not await self._replace(host, why)
        ]
        if unfilled:
            raise self._give_up(outcome, unfilled, "no spare with enough slots is ready")
        culprit = outcome.culprit.host if outcome.culprit else None
        twice = next((host for host in self.facts if host.label == culprit == self._last_culprit), None)
        self._last_culprit = culprit
        if twice is not None:
            await self._replace(twice, "was the culprit twice running")

    async def _survey(self, hosts: Sequence[Host]) -> tuple[dict[Host, Facts], list[tuple[Host, Exception]]]:
        request = self._request
        needs_torch = launcher_of(request.spec).uses_torchrun
        return await survey(self._supervisor, request, hosts, request.program, needs_torch=needs_torch)

    async def _regain(self, old: Link, unconfirmed: bool) -> None:
        """Dial again until the host has confirmed its clean-up, or has had the time to do it alone."""
        spec, host = self._request.spec, old.host
        # Counted from when we gave up: until then it may still have heard us.
        margin = 2 * beat_interval(spec.lost_timeout) + KILL_WAIT
        deadline = old.failed_at + (spec.lost_timeout + spec.grace + margin if unconfirmed else 0)
        pause = 0.5
        await self._fleet.connect([host])
        if not self._fleet.links[host].alive and unconfirmed:
            left = max(0, deadline - time.monotonic())
            self._say(
                "info",
                f"{host.label} may still be running its ranks: waiting up to {left:.0f} s for their end",
            )
        while isinstance(self._fleet.links[host].failure, Offline) and time.monotonic() + pause < deadline:
            await asyncio.sleep(pause)
            pause = min(2 * pause, 30)
            await self._fleet.connect([host])
        with contextlib.suppress(SshlaunchError):
            found = {"old": old.login.identity, "scratch": old.login.scratch, "timeout": spec.grace + margin}
            if not unconfirmed or await self._fleet.links[host].request("succession.confirm_gone", **found):
                return
        await asyncio.sleep(deadline - time.monotonic())

    async def _replace(self, host: Host, why: str) -> bool:
        index, seat = next((index, seat) for index, seat in enumerate(self.seats) if seat.host == host)
        for spare in [spare for spare in self._spares if (spare.slots or seat.slots) >= seat.slots]:
            if not self._fleet.links[spare].alive:
                await self._fleet.connect([spare])
            facts, failures = await self._survey([spare])
            if failures:
                self._say("warning", f"the spare {spare.label} is not ready: {_first_line(failures[0][1])}")
            elif slots_of(spare, facts[spare]) >= seat.slots:
                self._spares.remove(spare)
                self.seats[index] = Seat(seat.slots, spare, facts[spare])
                self._say("warning", f"{host.label} {why}; {spare.label} takes its place as node {index}")
                await self._fleet.links[host].close(0)
                return True
        return False

    def _give_up(self, outcome: Outcome, problems: list[Problem], why: str) -> HostsFailed:
        cause = f"cannot restart: {why}"
        unclean = () if problems else outcome.unclean
        return HostsFailed(Outcome("lost", 255, problems=tuple(problems), unclean=unclean, cause=cause))

    def _say(self, level: str, text: str) -> None:
        self._fleet.emit(Notice(level, text))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
