"""`exec`: a shell command on every host that can be reached."""

from __future__ import annotations

import dataclasses

from ..events import Outcome
from ..plan.command import command_plan
from ..plan.facts import Login
from ..plan.request import Request
from ..spec import ClusterSpec
from ..transport.stream import Unfit
from .attempt import Attempt
from .fleet import judge
from .link import Link
from .supervisor import Supervisor
from .survey import CHECK_LIMIT, furnish


async def run_exec(request: Request[ClusterSpec], command: str, supervisor: Supervisor) -> Outcome:
    fleet, spec = supervisor.fleet, request.spec

    async def place(link: Link) -> tuple[Login, str]:
        # Looking after a host must not depend on it having our current folder.
        named = link.host.workdir or spec.workdir
        choices = [request.folder_on(link.host), *([] if named else ["~", "/"])]
        folder = await link.request("machine.first_folder", choices=choices)
        if folder is None:
            raise Unfit(f"there is no folder {named}. Check --workdir")
        return link.login, folder

    await fleet.connect(request.pool.hosts)
    links, failures = await furnish(supervisor, request, request.pool.hosts)
    places, unfit = await fleet.each("checking", links, place, CHECK_LIMIT)
    bad = judge(failures + unfit)
    if bad is not None and not places:
        return bad
    plan = command_plan(request, command, places)
    outcome = await supervisor.watch(Attempt(fleet, plan, spec, independent=True))
    if bad is None or outcome.reason == "stopped":
        return outcome
    return dataclasses.replace(
        outcome, reason=bad.reason, returncode=255, problems=bad.problems + outcome.problems
    )
