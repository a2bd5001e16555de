"""A training job, from the first connection to the last exit of its last attempt."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Mapping

from ..hosts import Host, fold
from ..inputs.request import JobRequest
from ..plan.facts import Facts, Rendezvous
from ..plan.plan import Plan, make_plan
from ..remote.group import AgentGroup, HostsFailed, fail_on
from ..runs.events import Notice, Outcome, Restarting, StateChanged
from ..transport.stream import Unfit
from . import preload, rendezvous
from .attempt import Attempt
from .inspection import CHECK_LIMIT
from .recovery import Roster
from .supervisor import Supervisor

# An attempt that ends sooner has failed quickly. The pause before the next doubles with each one in a row.
_QUICK, _LONGEST_PAUSE = 60.0, 60.0


class JobHooks:
    """What a job carries to its hosts and back, beside its script. A plain job carries nothing."""

    async def deliver(self, agents: AgentGroup, facts: Mapping[Host, Facts]) -> None:
        """Called before each attempt."""

    async def collect(self, agents: AgentGroup, outcome: Outcome) -> None:
        """Called after the last."""


async def run_job(request: JobRequest, hooks: JobHooks, supervisor: Supervisor) -> Outcome:
    spec, agents = request.spec, supervisor.agents
    roster = Roster(request, supervisor)
    if request.preload:
        agents.on_connected = functools.partial(preload.start_early, request)
    await roster.gather()
    if spec.max_restarts:
        await _warn_of_private_disks(agents, roster.facts, supervisor.run_id)
    pause = 0.0
    while True:
        number = len(supervisor.attempts)
        try:
            plan = await _prepare(request, hooks, roster, supervisor)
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
            agents.emit(
                Notice(
                    "warning", f"--show-ranks names none of the ranks, which are 0 to {plan.world_size - 1}"
                )
            )
        attempt, began = Attempt(agents, plan, spec, hang_timeout=spec.hang_timeout), time.monotonic()
        outcome = await supervisor.watch(attempt)
        if outcome.reason == "succeeded" or supervisor.stopped_by or number == spec.max_restarts:
            await hooks.collect(agents, outcome)
            return outcome

        pause = pause if time.monotonic() - began < _QUICK else 0
        agents.emit(Restarting(outcome))
        agents.emit(StateChanged("restart"))
        later = f" in {pause:g} s" if pause else ""
        agents.emit(Notice("warning", f"restarting{later} ({number + 1} of {spec.max_restarts})"))
        await asyncio.sleep(pause)
        pause = min(2 * pause or 1, _LONGEST_PAUSE)
        await roster.mend(attempt, outcome)


async def _prepare(request: JobRequest, hooks: JobHooks, roster: Roster, supervisor: Supervisor) -> Plan:
    agents = supervisor.agents
    await hooks.deliver(agents, roster.facts)
    meeting = await _meet(request, agents, roster.facts)
    if request.preload:
        await preload.await_warmth(
            request, agents, {seat.host: seat.slots for seat in roster.seats if seat.host}
        )
    fail_on((host, error) for host, error in agents.failures if host in roster.facts)
    return make_plan(request, roster.seats, meeting, supervisor.run_id, len(supervisor.attempts))


async def _meet(request: JobRequest, agents: AgentGroup, facts: Mapping[Host, Facts]) -> Rendezvous:
    first = next(iter(facts))
    if request.selection.layout is not None:
        return await rendezvous.join(agents, first, facts[first], request.selection.layout)
    # The user's address is that of the master that they chose, and not of a spare in its place.
    address = request.spec.master_addr if first == request.pool.hosts[0] else None
    return await rendezvous.arrange(agents, facts, address, request.spec.master_port)


def _announce(supervisor: Supervisor, plan: Plan) -> None:
    ranks = f"{plan.world_size} rank{'s' * (plan.world_size > 1)}"
    hosts = fold(node.host.label for node in plan.nodes)
    logs = "" if plan.attempt or supervisor.log_dir is None else f"; logs in {supervisor.log_dir}"
    supervisor.emit(Notice("info", f"starting {ranks} on {hosts}{logs}"))


async def _warn_of_private_disks(agents: AgentGroup, facts: Mapping[Host, Facts], run_id: str) -> None:
    """Resuming needs a checkpoint that every node can read, spares included."""
    first, *others = sorted(agents.alive, key=lambda client: client.host not in facts)
    if not others:
        return
    name = f".sshlaunch-{run_id}"
    folder = facts[first.host].inspection.folder
    try:
        await first.request("machine.leave_mark", folder=folder, name=name)
    except Unfit:
        return  # Nothing can be written there, so the checkpoints go somewhere else.
    try:
        seen, _ = await agents.each(
            "checking",
            others,
            lambda client: client.request(
                "machine.has_mark", folder=agents.request.folder_on(client.host), name=name
            ),
            CHECK_LIMIT,
        )
    finally:
        await agents.each(
            "checking",
            [first],
            lambda client: client.request("machine.remove_mark", folder=folder, name=name),
            5,
        )
    apart = [host.label for host, found in seen.items() if not found]
    if apart:
        text = f"{first.label} does not share {folder} with {fold(apart)}"
        agents.emit(
            Notice("warning", f"{text}. A restart can resume only from checkpoints that every node can read")
        )
