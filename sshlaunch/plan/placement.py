"""Which host is which node of a job."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..hosts import Host
from ..inputs.selection import HostSelection
from .facts import Facts


@dataclass(frozen=True)
class NodeAssignment:
    """One node of the job. It has no host where another supervisor starts it, or where none could be found."""

    slots: int
    host: Host | None = None
    # The GPUs that --gpus has claimed for it.
    devices: tuple[str, ...] | None = None


# In the order of node ranks.
Placement = tuple[NodeAssignment, ...]


def place(
    selection: HostSelection,
    facts: Mapping[Host, Facts],
    previous: Placement | None = None,
    ruled_out: Collection[Host] = (),
    demoted: Collection[Host] = (),
) -> Placement:
    """The first placement follows the pool. A later one keeps every node's size, and moves as few as it can.

    A node moves if its host is ruled out or has become too small, to the first free host that is large enough.
    Demoted hosts come last, and one that has a node gives way to any other. A host with no facts is taken at its word.
    An elastic job instead gets as many hosts as it may have, each with its own size.
    """
    if selection.least is not None:
        chosen = _choose_some(selection, hosts_of(previous or ()), ruled_out, demoted)
        return tuple(NodeAssignment(slots_of(h, facts[h]) if h in facts else h.slots or 1, h) for h in chosen)
    if previous is None:
        ours = [NodeAssignment(slots_of(host, facts[host]), host) for host in selection.hosts]
        layout = selection.layout
        if layout is None:
            return tuple(ours)
        return tuple(
            ours[0] if node_rank == layout.node_rank else NodeAssignment(slots or ours[0].slots)
            for node_rank, slots in enumerate(layout.slots)
        )

    def fits(host: Host | None, slots: int) -> bool:
        if host is None or host in ruled_out:
            return False
        return (slots_of(host, facts[host]) if host in facts else host.slots or slots) >= slots

    taken = set(hosts_of(previous))
    free = [host for host in (*selection.spares, *selection.hosts) if host not in taken]
    free.sort(key=lambda host: host in demoted)
    nodes = list(previous)
    # Nodes that must move choose first, and the largest among them, as the fewest hosts can take those.
    for index, node in sorted(
        enumerate(previous), key=lambda pair: (fits(pair[1].host, pair[1].slots), -pair[1].slots)
    ):
        must_move = not fits(node.host, node.slots)
        if must_move or node.host in demoted:
            new = next(
                (host for host in free if fits(host, node.slots) and (must_move or host not in demoted)), None
            )
            if must_move or new is not None:
                nodes[index] = NodeAssignment(node.slots, new)
                free = [host for host in free if host != new]
    return tuple(nodes)


def _choose_some(
    selection: HostSelection, previous: list[Host], ruled_out: Collection[Host], demoted: Collection[Host]
) -> list[Host]:
    usable = [host for host in dict.fromkeys([*previous, *selection.everyone]) if host not in ruled_out]
    return in_their_places(previous, sorted(usable, key=lambda host: host in demoted)[: len(selection.hosts)])


def in_their_places(previous: list[Host], chosen: list[Host]) -> list[Host]:
    """A newcomer takes the place of a host that has gone, or else goes last."""
    newcomers = (host for host in chosen if host not in previous)
    places = [host if host in chosen else next(newcomers, None) for host in previous]
    return [host for host in (*places, *newcomers) if host is not None]


def hosts_of(placement: Placement) -> list[Host]:
    return [node.host for node in placement if node.host is not None]


def slots_of(host: Host, facts: Facts) -> int:
    return given_slots(host, facts) or facts.inspection.gpus.number or 1


def given_slots(host: Host, facts: Facts) -> int | None:
    """The number of ranks, where it does not depend on counting the host's GPUs."""
    visible, granted = facts.visible_devices, facts.info.environ.get("SLURM_GPUS_ON_NODE", "")
    if visible is not None:
        return host.slots or len(visible) or 1
    return host.slots or (int(granted) or 1 if granted.isdecimal() else None)
