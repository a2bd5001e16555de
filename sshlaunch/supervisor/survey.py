"""The check state: asking every host about itself before anything starts."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence

from ..events import Notice, StateChanged
from ..hosts import Host, fold
from ..plan import checks
from ..plan.environment import chosen_environment
from ..plan.facts import Facts, Inspection
from ..plan.request import Request
from ..spec import ClusterSpec, GroupSpec
from ..transport.stream import Unfit
from .fleet import Fleet
from .link import Link
from .supervisor import Supervisor
from .sync import sync

CHECK_LIMIT = 90.0


async def survey(
    supervisor: Supervisor,
    request: Request[GroupSpec],
    hosts: Sequence[Host],
    program: str | None,
    *,
    needs_torch: bool,
) -> tuple[dict[Host, Facts], list[tuple[Host, Exception]]]:
    """The facts of the hosts that answered, and every problem of every host, the unreachable included."""
    fleet = supervisor.fleet
    spec = request.spec
    kind = "module" if spec.module else "program" if spec.no_python else "script"

    async def inspect(link: Link) -> Facts:
        env = chosen_environment(request.layers, link.host, link.login)
        folder = request.folder_on(link.host)
        found = await link.request(
            "probe.inspect", folder=folder, env=env, kind=kind, program=program, their_python=sys.executable
        )
        return Facts(link.login, Inspection(**found), env)

    fleet.emit(StateChanged("check"))
    links, failures = await furnish(supervisor, request, hosts)
    facts, unanswered = await fleet.each("checking", links, inspect, CHECK_LIMIT)
    failures += unanswered
    for host, found in facts.items():
        texts = checks.problems(host, found, program, kind, spec, needs_torch=needs_torch)
        failures += [(host, Unfit(text)) for text in texts]
    _show_interpreters(fleet, request, facts)
    for text in checks.differences(facts, program):
        fleet.emit(Notice("warning", text))
    return facts, failures


async def furnish(
    supervisor: Supervisor, request: Request[ClusterSpec], hosts: Sequence[Host]
) -> tuple[list[Link], list[tuple[Host, Exception]]]:
    """Ship the project if asked to. Returns the links that are fit to go on, and why the others are not."""
    links = [supervisor.fleet.links[host] for host in hosts]
    failures = [(link.host, link.failure) for link in links if link.failure is not None]
    links = [link for link in links if link.alive]
    if request.spec.sync and links:
        failures += await sync(supervisor, request, links)
    failed = {host for host, _ in failures}
    return [link for link in links if link.host not in failed], failures


def _show_interpreters(fleet: Fleet, request: Request[GroupSpec], facts: Mapping[Host, Facts]) -> None:
    groups: dict[tuple[str, str], list[str]] = {}
    for host, found in facts.items():
        expected = found.login.python in (sys.executable, host.python or request.spec.python)
        text = f"using {found.login.python} in {found.inspection.folder}"
        groups.setdefault(("verbose" if expected else "info", text), []).append(host.label)
    for (level, text), labels in groups.items():
        fleet.emit(Notice(level, f"{fold(labels)}: {text}"))
