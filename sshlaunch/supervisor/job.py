"""A training job, from the first connection to the last exit."""

from __future__ import annotations

from ..events import Notice, Outcome
from ..hosts import fold
from ..plan.launchers import LAUNCHERS
from ..plan.plan import make_plan
from ..plan.request import JobRequest
from . import rendezvous
from .attempt import Attempt
from .fleet import fail_on
from .supervisor import Supervisor
from .survey import survey


async def run_job(request: JobRequest, supervisor: Supervisor) -> Outcome:
    spec, fleet = request.spec, supervisor.fleet
    await fleet.connect(request.pool.hosts)
    needs_torch = LAUNCHERS[spec.launcher].uses_torchrun
    facts, failures = await survey(fleet, request, str(spec.training_script), needs_torch=needs_torch)
    fail_on(failures)
    meeting = await rendezvous.arrange(fleet, spec, facts)
    fail_on(fleet.failures)
    plan = make_plan(request, facts, meeting, supervisor.run_id)
    ranks = f"{plan.world_size} rank{'s' * (plan.world_size > 1)}"
    fleet.emit(
        Notice(
            "info", f"starting {ranks} on {fold(host.label for host in facts)}; logs in {supervisor.log_dir}"
        )
    )
    return await supervisor.watch(Attempt(fleet, plan, spec, hang_timeout=spec.hang_timeout))
