"""Which of the master's addresses to try, and which interface each library then needs to be told."""

from __future__ import annotations

import ipaddress

from .environment import nccl_interface
from .facts import Facts

# Bridges, tunnels and overlays. They are tried last.
_VIRTUAL = (
    "docker",
    "br-",
    "virbr",
    "veth",
    "cni",
    "flannel",
    "cali",
    "tun",
    "tailscale",
    "wg",
    "lxc",
    "lxd",
)
_IGNORED_BY_NCCL = ("docker", "lo", "virbr")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def outside(facts: Facts) -> list[str]:
    """The addresses at which another host might reach this one, the likeliest first."""
    ordered = sorted(
        facts.info.interfaces, key=lambda entry: (entry[0].startswith(_VIRTUAL), ":" in entry[1])
    )
    return [own for _, own in ordered if not is_loopback(own) and not ipaddress.ip_address(own).is_link_local]


def outward(facts: Facts, source: str, master: str) -> str:
    """The master's own name may lead it to itself over loopback, while other hosts come from outside."""
    meant = master == "localhost" or master.startswith("127.") or master == "::1"
    return next(iter(outside(facts)), source) if is_loopback(source) and not meant else source


def candidates(master: Facts) -> list[tuple[str, list[str]]]:
    """Rounds of addresses, best first, each with what speaks for it. A round is tried all at once."""
    info = master.info
    named = {**info.environ, **master.env}.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    on_named = [own for name, own in info.interfaces if name == named and not own.startswith("fe80:")]
    if on_named:
        return [(f"the master's address on {named}", on_named)]
    dialled = [*info.environ.get("SSH_CONNECTION", "").split(), "", "", ""][2]
    first = dialled if dialled and (info.interface_of(dialled) or not info.interfaces) else "127.0.0.1"
    return [
        ("SSH reached the master there" if first == dialled else "they are all one machine", [first]),
        ("the first of the master's addresses that works", [own for own in outside(master) if own != first]),
    ]


def interface_settings(facts: Facts, route: str, own_address: str | None) -> dict[str, tuple[str, str]]:
    """The variables, with reasons, for a host whose address on the way to the master is `route`."""
    info = facts.info
    interface = info.interface_of(route)
    if interface is None or is_loopback(route):
        return {}
    settings = {}
    if own_address != route:
        found = f"its name resolves to {own_address}" if own_address else "its name does not resolve"
        settings["GLOO_SOCKET_IFNAME"] = (interface, f"{found}, and it reaches the master from {route}")
    names = list(dict.fromkeys(name for name, own in info.interfaces if not own.startswith("fe80:")))
    # NCCL takes InfiniBand if there is any, which is right, and otherwise everything that it does not ignore.
    taken = [name for name in names if not name.startswith(_IGNORED_BY_NCCL)]
    if not any(name.startswith("ib") for name in names) and taken != [interface]:
        others = ", ".join(name for name in taken if name != interface) or "another"
        settings["NCCL_SOCKET_IFNAME"] = (nccl_interface(interface, info), f"NCCL would also use {others}")
    chosen = {*info.environ, *info.nccl_conf, *facts.env}
    return {name: setting for name, setting in settings.items() if name not in chosen}
