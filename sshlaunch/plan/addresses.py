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


def candidates(master: Facts) -> list[tuple[str, list[str]]]:
    """Rounds of addresses, best first, each with what speaks for it. A round is tried all at once."""
    login = master.login
    usable = [(name, own) for name, own in login.interfaces if not ipaddress.ip_address(own).is_link_local]
    named = {**login.environ, **master.env}.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if any(name == named for name, _ in usable):
        return [(f"its address on {named}", [own for name, own in usable if name == named])]
    dialled = [*login.environ.get("SSH_CONNECTION", "").split(), "", "", ""][2]
    first = dialled if dialled and (login.interface_of(dialled) or not usable) else "127.0.0.1"
    rest = sorted(usable, key=lambda entry: (entry[0].startswith(_VIRTUAL), ":" in entry[1]))
    return [
        (
            "the address at which SSH reached it" if first == dialled else "they share its network stack",
            [first],
        ),
        (
            "the first of its addresses that works",
            [own for _, own in rest if own != first and not is_loopback(own)],
        ),
    ]


def interface_settings(facts: Facts, route: str, own_address: str | None) -> dict[str, tuple[str, str]]:
    """The variables, with reasons, for a host whose address on the way to the master is `route`."""
    login = facts.login
    interface = login.interface_of(route)
    if interface is None or is_loopback(route):
        return {}
    settings = {}
    if own_address != route:
        found = f"its name resolves to {own_address}" if own_address else "its name does not resolve"
        settings["GLOO_SOCKET_IFNAME"] = (interface, f"{found}, and it reaches the master from {route}")
    names = list(dict.fromkeys(name for name, own in login.interfaces if not own.startswith("fe80:")))
    # NCCL takes InfiniBand if there is any, which is right, and otherwise everything that it does not ignore.
    taken = [name for name in names if not name.startswith(_IGNORED_BY_NCCL)]
    if not any(name.startswith("ib") for name in names) and taken != [interface]:
        others = ", ".join(name for name in taken if name != interface) or "another"
        settings["NCCL_SOCKET_IFNAME"] = (nccl_interface(interface, login), f"NCCL would also use {others}")
    chosen = {*login.environ, *login.nccl_conf, *facts.env}
    return {name: setting for name, setting in settings.items() if name not in chosen}
