"""`check`: what each host has, and whether all of them can all-reduce together."""

from __future__ import annotations

import asyncio
import dataclasses
import json
import time
from collections.abc import Callable

from ..events import Outcome
from ..plan.facts import Facts, Findings, HostFindings
from ..plan.plan import Seat, make_plan, slots_of
from ..plan.request import JobRequest
from . import blobs, rendezvous
from .attempt import Attempt
from .fleet import HostsFailed, judge
from .link import Link
from .supervisor import Supervisor
from .survey import CHECK_LIMIT, survey


async def run_check(
    request: JobRequest,
    program: str | None,
    findings: Findings,
    show: Callable[[], None],
    supervisor: Supervisor,
) -> Outcome:
    """Fills in `findings`, and calls `show` once the hosts' part is there. `request` is the all-reduce's job."""
    fleet, spec, hosts = supervisor.fleet, request.spec, request.pool.hosts
    await fleet.connect(hosts)
    facts, failures = await survey(supervisor, request, hosts, program, needs_torch=True)
    examined, unanswered = await fleet.each(
        "examining",
        [fleet.links[host] for host in facts],
        lambda link: _examine(link, facts[link.host]),
        CHECK_LIMIT,
    )
    findings.hosts = {host.label: examined.get(host) for host in hosts}
    verdict = judge(failures + unanswered)
    try:
        if verdict is not None:
            return dataclasses.replace(verdict, cause="the cluster is not ready")
        meeting = await rendezvous.arrange(fleet, facts, spec.master_addr, spec.master_port)
        for host in hosts:
            examined[host].interface = meeting.routes.get(host.label)
    except HostsFailed as failure:
        return dataclasses.replace(failure.outcome, cause="the cluster is not ready")
    finally:
        await asyncio.to_thread(show)

    seats = [Seat(slots_of(host, facts[host]), host, facts[host]) for host in hosts]
    plan = make_plan(_as_script(request), seats, meeting, supervisor.run_id)
    outcome = await supervisor.watch(Attempt(fleet, plan, spec, hang_timeout=spec.hang_timeout))
    if outcome.reason == "succeeded":
        timing = await fleet.all(
            "checking", [fleet.links[hosts[0]]], lambda link: blobs.get(link, "timing.json")
        )
        findings.all_reduce = json.loads(timing[hosts[0]] or "null")
    return outcome


def _as_script(request: JobRequest) -> JobRequest:
    """--module and --no-python speak of the user's SCRIPT, not of ours."""
    return dataclasses.replace(request, spec=request.spec.replace(module=False, no_python=False))


async def _examine(link: Link, facts: Facts) -> HostFindings:
    found = await link.request("health.examine", folder=facts.inspection.folder, env=facts.env)
    return HostFindings(
        python=".".join(map(str, link.login.python_version)),
        torch=facts.inspection.torch,
        clock_skew=await _skew(link),
        **found,
    )


async def _skew(link: Link) -> float:
    """Against this machine, from the quickest of a few round trips."""
    samples = []
    for _ in range(3):
        before = time.time()
        theirs: float = await link.request("health.clock")
        after = time.time()
        samples.append((after - before, theirs - (before + after) / 2))
    return round(min(samples)[1], 3)
