"""A training job, from the first connection to the last exit of its last attempt."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Mapping

from ..events import Notice, Outcome, Restarting, StateChanged
from ..hosts import Host, fold
from ..plan.facts import Facts, Meeting
from ..plan.plan import Plan, make_plan
from ..plan.request import JobRequest
from ..transport.stream import Unfit
from . import preload, rendezvous
from .attempt import Attempt
from .fleet import Fleet, HostsFailed, fail_on
from .roster import Roster
from .supervisor import Supervisor
from .survey import CHECK_LIMIT

# An attempt that ends sooner has failed quickly. The pause before the next doubles with each one in a row.
_QUICK, _LONGEST_PAUSE = 60.0, 60.0


class Cargo:
    """What a job carries to its hosts and back, beside its script. A plain job carries nothing."""

    async def deliver(self, fleet: Fleet, facts: Mapping[Host, Facts]) -> None:
        """Called before each attempt."""

    async def collect(self, fleet: Fleet, outcome: Outcome) -> None:
        """Called after the last."""


async def run_job(request: JobRequest, cargo: Cargo, supervisor: Supervisor) -> Outcome:
    spec, fleet = request.spec, supervisor.fleet
    roster = Roster(request, supervisor)
    if request.preload:
        fleet.on_connected = functools.partial(preload.start_early, request)
    await roster.gather()
    if spec.max_restarts:
        await _warn_of_private_disks(fleet, roster.facts, supervisor.run_id)
    pause = 0.0
    while True:
        number = len(supervisor.attempts)
        try:
            plan = await _prepare(request, cargo, roster, supervisor)
        except HostsFailed as failure:
            if number == 0:
                raise
            await roster.recover(failure)
            continue
        # From here on, nobody may be there to answer.
        supervisor.prompter.mute()
        _announce(supervisor, plan)
        if (
            number == 0
            and not plan.partial
            and request.shown_ranks
            and request.shown_ranks.isdisjoint(plan.hosts)
        ):
            fleet.emit(
                Notice(
                    "warning", f"--show-ranks names none of the ranks, which are 0 to {plan.world_size - 1}"
                )
            )
        attempt, began = Attempt(fleet, plan, spec, hang_timeout=spec.hang_timeout), time.monotonic()
        outcome = await supervisor.watch(attempt)
        if outcome.reason == "succeeded" or supervisor.stopped_by or number == spec.max_restarts:
            await cargo.collect(fleet, outcome)
            return outcome

        pause = pause if time.monotonic() - began < _QUICK else 0
        fleet.emit(Restarting(outcome))
        fleet.emit(StateChanged("restart"))
        later = f" in {pause:g} s" if pause else ""
        fleet.emit(Notice("warning", f"restarting{later} ({number + 1} of {spec.max_restarts})"))
        await asyncio.sleep(pause)
        pause = min(2 * pause or 1, _LONGEST_PAUSE)
        await roster.mend(attempt, outcome)


async def _prepare(request: JobRequest, cargo: Cargo, roster: Roster, supervisor: Supervisor) -> Plan:
    fleet = supervisor.fleet
    await cargo.deliver(fleet, roster.facts)
    meeting = await _meet(request, fleet, roster.facts)
    if request.preload:
        await preload.await_warmth(
            request, fleet, {seat.host: seat.slots for seat in roster.seats if seat.host}
        )
    fail_on((host, error) for host, error in fleet.failures if host in roster.facts)
    return make_plan(request, roster.seats, meeting, supervisor.run_id, len(supervisor.attempts))


async def _meet(request: JobRequest, fleet: Fleet, facts: Mapping[Host, Facts]) -> Meeting:
    first = next(iter(facts))
    if request.source.layout is not None:
        return await rendezvous.join(fleet, first, facts[first], request.source.layout)
    # The user's address is that of the master that they chose, and not of a spare in its place.
    address = request.spec.master_addr if first == request.pool.hosts[0] else None
    return await rendezvous.arrange(fleet, facts, address, request.spec.master_port)


def _announce(supervisor: Supervisor, plan: Plan) -> None:
    ranks = f"{plan.world_size} rank{'s' * (plan.world_size > 1)}"
    hosts = fold(node.host.label for node in plan.nodes)
    logs = "" if plan.attempt or supervisor.log_dir is None else f"; logs in {supervisor.log_dir}"
    supervisor.emit(Notice("info", f"starting {ranks} on {hosts}{logs}"))


async def _warn_of_private_disks(fleet: Fleet, facts: Mapping[Host, Facts], run_id: str) -> None:
    """Resuming needs a checkpoint that every node can read, spares included."""
    first, *others = sorted(fleet.alive, key=lambda link: link.host not in facts)
    if not others:
        return
    name = f".sshlaunch-{run_id}"
    folder = facts[first.host].inspection.folder
    try:
        await first.request("machine.leave_mark", folder=folder, name=name)
    except Unfit:
        return  # Nothing can be written there, so the checkpoints go somewhere else.
    try:
        seen, _ = await fleet.each(
            "checking",
            others,
            lambda link: link.request(
                "machine.has_mark", folder=fleet.request.folder_on(link.host), name=name
            ),
            CHECK_LIMIT,
        )
    finally:
        await fleet.each(
            "checking", [first], lambda link: link.request("machine.remove_mark", folder=folder, name=name), 5
        )
    apart = [host.label for host, found in seen.items() if not found]
    if apart:
        text = f"{first.label} does not share {folder} with {fold(apart)}"
        fleet.emit(
            Notice("warning", f"{text}. A restart can resume only from checkpoints that every node can read")
        )
