"""The check state: asking every host about itself before anything starts."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence

from ..files.sync import sync
from ..hosts import Host, fold
from ..inputs.request import Request
from ..inputs.spec import ClusterSpec, GroupSpec
from ..inputs.variables import not_forwarded
from ..plan import checks
from ..plan.environment import chosen_environment
from ..plan.facts import Facts, Inspection
from ..remote.client import AgentClient
from ..remote.group import AgentGroup
from ..runs.events import Notice, StateChanged
from ..transport.stream import Unfit
from .supervisor import Supervisor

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
    agents = supervisor.agents
    spec = request.spec
    kind = "module" if spec.module else "program" if spec.no_python else "script"

    async def inspect(client: AgentClient) -> Facts:
        env = chosen_environment(request.layers, client.host, client.info)
        folder = request.folder_on(client.host)
        found = await client.request(
            "probe.inspect", folder=folder, env=env, kind=kind, program=program, their_python=sys.executable
        )
        return Facts(client.info, Inspection(**found), env)

    agents.emit(StateChanged("check"))
    clients, failures = await furnish(supervisor, request, hosts)
    facts, unanswered = await agents.each("checking", clients, inspect, CHECK_LIMIT)
    failures += unanswered
    for host, found in facts.items():
        texts = checks.problems(host, found, program, kind, spec, needs_torch=needs_torch)
        failures += [(host, Unfit(text)) for text in texts]
    _show_interpreters(agents, request, facts)
    for text in checks.differences(facts, program):
        agents.emit(Notice("warning", text))
    environs = {host.label: {**found.info.environ, **found.env} for host, found in facts.items()}
    for text in not_forwarded(request.layers, environs):
        agents.emit(Notice("info", text))
    return facts, failures


async def furnish(
    supervisor: Supervisor, request: Request[ClusterSpec], hosts: Sequence[Host]
) -> tuple[list[AgentClient], list[tuple[Host, Exception]]]:
    """Ship the project if asked to. Returns the clients that are fit to go on, and why the others are not."""
    clients = [supervisor.agents.clients[host] for host in hosts]
    failures = [(client.host, client.failure) for client in clients if client.failure is not None]
    clients = [client for client in clients if client.alive]
    if request.spec.sync and clients:
        failures += await sync(supervisor, request, clients)
    failed = {host for host, _ in failures}
    return [client for client in clients if client.host not in failed], failures


def _show_interpreters(agents: AgentGroup, request: Request[GroupSpec], facts: Mapping[Host, Facts]) -> None:
    groups: dict[tuple[str, str], list[str]] = {}
    for host, found in facts.items():
        expected = found.info.python in (sys.executable, host.python or request.spec.python)
        text = f"using {found.info.python} in {found.inspection.folder}"
        groups.setdefault(("verbose" if expected else "info", text), []).append(host.label)
    for (level, text), labels in groups.items():
        agents.emit(Notice(level, f"{fold(labels)}: {text}"))
