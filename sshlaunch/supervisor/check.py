"""`check`: what each host has, and whether all of them can all-reduce together."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Callable

from ..agent import health
from ..inputs.request import JobRequest
from ..plan.facts import Facts, Findings, HostFindings
from ..plan.placement import place
from ..plan.plan import make_plan
from ..remote import blobs
from ..remote.client import AgentClient
from ..remote.failures import HostsFailed, outcome_of
from ..remote.group import CALL_LIMIT
from ..runs.background import in_thread
from ..runs.events import Outcome
from .inspection import describe_hosts, inspect_hosts, ready_hosts
from .rendezvous import arrange_rendezvous
from .supervisor import Supervisor


async def run_check(
    request: JobRequest,
    program: str | None,
    findings: Findings,
    show: Callable[[], None],
    supervisor: Supervisor,
) -> Outcome:
    """Fills in `findings`, and calls `show` once the hosts' part is there. `request` is the all-reduce's job."""
    agents, spec, hosts = supervisor.agents, request.spec, request.pool.hosts
    await agents.connect(hosts)
    clients, failures = await ready_hosts(supervisor, hosts)
    facts, unfit = await inspect_hosts(agents, request, clients, program, needs_torch=True)
    describe_hosts(agents, facts, program)
    examined, unanswered = await agents.each(
        "examining",
        agents.of(facts),
        lambda client: _examine(client, facts[client.host]),
        CALL_LIMIT,
    )
    findings.hosts = {host.label: examined.get(host) for host in hosts}
    verdict = outcome_of(failures + unfit + unanswered)
    try:
        if verdict is not None:
            return dataclasses.replace(verdict, cause="the cluster is not ready")
        rendezvous = await arrange_rendezvous(agents, facts, spec.master_addr, spec.master_port)
        for host in hosts:
            examined[host].interface = rendezvous.routes.get(host.label)
    except HostsFailed as failure:
        return dataclasses.replace(failure.outcome, cause="the cluster is not ready")
    finally:
        await in_thread(show)

    plan = make_plan(
        _as_script(request), place(request.selection, facts), facts, rendezvous, supervisor.run_id
    )
    outcome, _ = await supervisor.watch(plan)
    if outcome.reason == "succeeded":
        timing = await agents.all(
            "checking", [agents.clients[hosts[0]]], lambda client: blobs.get(client, "timing.json")
        )
        findings.all_reduce = json.loads(timing[hosts[0]] or "null")
    return outcome


def _as_script(request: JobRequest) -> JobRequest:
    """--module and --no-python speak of the user's SCRIPT, not of ours."""
    return dataclasses.replace(request, spec=request.spec.replace(module=False, no_python=False))


async def _examine(client: AgentClient, facts: Facts) -> HostFindings:
    found = await client.call(health.examine, folder=facts.inspection.folder, env=facts.env)
    return HostFindings(
        python=".".join(map(str, client.info.python_version)),
        torch=facts.inspection.torch,
        clock_skew=await _skew(client),
        **found,
    )


async def _skew(client: AgentClient) -> float:
    """Against this machine, from the quickest of a few round trips."""
    samples = []
    for _ in range(3):
        before = time.time()
        theirs = await client.call(health.clock)
        after = time.time()
        samples.append((after - before, theirs - (before + after) / 2))
    return round(min(samples)[1], 3)
