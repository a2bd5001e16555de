"""The plan of `exec`: one shell command on each host."""

from __future__ import annotations

from collections.abc import Mapping

from ..hosts import Host
from ..spec import ClusterSpec
from .environment import chosen_environment
from .facts import Login
from .plan import Node, Plan, Rank
from .request import Request


def command_plan(
    request: Request[ClusterSpec], command: str, places: Mapping[Host, tuple[Login, str]]
) -> Plan:
    """`places` holds each reached host's login and folder. A host's rank is its place in the pool."""
    nodes = []
    for index, host in enumerate(request.pool.hosts):
        if host in places:
            login, folder = places[host]
            rank = Rank(index, [login.environ.get("SHELL") or "/bin/sh", "-c", command], {})
            env = chosen_environment(request.layers, host, login)
            nodes.append(Node(host, index, login.python, folder, env, (rank,)))
    return Plan(tuple(nodes))
