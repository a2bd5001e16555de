"""`--preload`: having each host import the modules as early as it can."""

from __future__ import annotations

from collections.abc import Mapping

from ..events import Notice
from ..hosts import Host, fold
from ..plan.environment import chosen_environment, unless_set
from ..plan.launchers import rank_command
from ..plan.plan import automatic_for_ranks, script_and_arguments
from ..plan.request import JobRequest
from .fleet import Fleet
from .link import Link


def start_early(request: JobRequest, link: Link) -> None:
    """While other hosts are still connecting, unless the code or the number of ranks is yet to come."""
    if link.host.slots and not request.spec.sync:
        _start(request, link, link.host.slots)


async def await_warmth(request: JobRequest, fleet: Fleet, slots: Mapping[Host, int]) -> None:
    links = [fleet.links[host] for host in slots]
    for link in links:
        _start(request, link, slots[link.host])
    warnings: dict[str, list[str]] = {}
    for host, texts in (
        await fleet.all("preloading", links, lambda link: link.request("warmth"), request.spec.hang_timeout)
    ).items():
        for text in texts:
            warnings.setdefault(text, []).append(host.label)
    for text, labels in warnings.items():
        fleet.emit(Notice("warning", f"{fold(labels)}: {text}"))


def _start(request: JobRequest, link: Link, slots: int) -> None:
    """An agent that has a warm process for this very order keeps it."""
    login = link.login
    script, args = script_and_arguments(request, login.scratch)
    env = {
        **unless_set(automatic_for_ranks(slots), login),
        **chosen_environment(request.layers, link.host, login),
    }
    command = rank_command(request.spec, login.python, script, args, "0", slots)
    order = {
        "modules": request.preload,
        "folder": request.folder_on(link.host),
        "env": env,
        "command": command,
    }
    link.send({"type": "preload", **order})
