"""`--preload`: having each host import the modules as early as it can."""

from __future__ import annotations

from collections.abc import Mapping

from ..hosts import Host, fold
from ..inputs.request import JobRequest
from ..plan.commands import rank_command
from ..plan.environment import chosen_environment, unless_set
from ..plan.plan import automatic_for_ranks, script_and_arguments
from ..remote.client import AgentClient
from ..remote.group import AgentGroup
from ..runs.events import Notice


def start_early(request: JobRequest, client: AgentClient) -> None:
    """While other hosts are still connecting, unless the code or the number of ranks is yet to come."""
    if client.host.slots and not request.spec.sync:
        _start(request, client, client.host.slots)


async def await_warmth(request: JobRequest, agents: AgentGroup, slots: Mapping[Host, int]) -> None:
    clients = [agents.clients[host] for host in slots]
    for client in clients:
        _start(request, client, slots[client.host])
    warnings: dict[str, list[str]] = {}
    for host, texts in (
        await agents.all(
            "preloading", clients, lambda client: client.request("warmth"), request.spec.hang_timeout
        )
    ).items():
        for text in texts:
            warnings.setdefault(text, []).append(host.label)
    for text, labels in warnings.items():
        agents.emit(Notice("warning", f"{fold(labels)}: {text}"))


def _start(request: JobRequest, client: AgentClient, slots: int) -> None:
    """An agent that has a warm process for this very order keeps it."""
    info = client.info
    script, args = script_and_arguments(request, info.scratch)
    env = {
        **unless_set(automatic_for_ranks(slots), info),
        **chosen_environment(request.layers, client.host, info),
    }
    command = rank_command(request.spec, info.python, script, args, "0", slots)
    order = {
        "modules": request.preload,
        "folder": request.folder_on(client.host),
        "env": env,
        "command": command,
    }
    client.send({"type": "preload", **order})
