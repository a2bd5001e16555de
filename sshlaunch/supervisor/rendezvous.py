"""Finding an address and a port of the first host that every host has really reached."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Mapping

from ..agent.wire import Message
from ..events import Notice
from ..hosts import Host
from ..plan import addresses
from ..plan.facts import Facts, Meeting
from ..spec import GroupSpec
from ..transport.stream import Unfit
from .fleet import Fleet, fail_on
from .link import Link

_REACH_TIMEOUT = 3.0


async def arrange(fleet: Fleet, spec: GroupSpec, facts: Mapping[Host, Facts]) -> Meeting:
    links = [fleet.links[host] for host in facts]
    master = links[0]
    token = secrets.token_hex(8)

    async def listen(link: Link) -> int:
        try:
            return int(await link.request("network.listen", port=spec.master_port, token=token))
        except Unfit as error:
            if spec.master_port is None:
                raise
            cure = "Choose another --master-port, or leave it out to get a free one"
            raise Unfit(f"port {spec.master_port} cannot be used: {error}. {cure}") from None

    port = (await fleet.all("checking", [master], listen))[master.host]
    named = spec.master_addr or master.host.addr
    if len(links) == 1 and not named:
        meeting = Meeting("127.0.0.1", port)
    else:
        rounds = [("as given", [named.strip("[]")])] if named else addresses.candidates(facts[master.host])
        (address, routes), own = await asyncio.gather(
            _reach(fleet, links, rounds, port, token),
            asyncio.gather(*(link.request("network.own_address") for link in links), return_exceptions=True),
        )
        resolved = {
            link.host: found for link, found in zip(links, own, strict=True) if isinstance(found, str)
        }
        meeting = Meeting(address, port, _interfaces(fleet, facts, routes, resolved))
    await fleet.all("checking", [master], lambda link: link.request("network.stop_listening"))
    return meeting


async def _reach(
    fleet: Fleet, links: list[Link], rounds: list[tuple[str, list[str]]], port: int, token: str
) -> tuple[str, dict[Host, Message]]:
    master = links[0]
    tried: dict[str, dict[Host, Message]] = {}
    for why, batch in rounds:

        async def call(link: Link, batch: list[str] = batch) -> Message:
            args = {"addresses": batch, "port": port, "token": token, "timeout": _REACH_TIMEOUT}
            return dict(await link.request("network.reach", **args))

        answers = await fleet.all("checking the network", links, call)
        for address in batch:
            tried[address] = {host: answer[address] for host, answer in answers.items()}
            if all("source" in route for route in tried[address].values()):
                text = f"MASTER_ADDR={address}, port {port}: every host reached {master.label} there ({why})"
                fleet.emit(Notice("verbose", text))
                return address, tried[address]
    real = {address: routes for address, routes in tried.items() if address != "127.0.0.1"} or tried
    best = max(real.values(), key=lambda routes: sum("source" in route for route in routes.values()))
    cure = (
        "Check the address and any firewall between the hosts: ranks also use other ports. "
        "--master-addr, --master-port and --interface choose by hand"
    )

    def problem(host: Host) -> Unfit:
        found = ", ".join(
            f"{address} ({routes[host].get('error', 'works')})" for address, routes in real.items()
        )
        return Unfit(f"cannot reach port {port} of {master.label} at {found}.\n{cure}")

    fail_on((host, problem(host)) for host, route in best.items() if "error" in route)
    raise AssertionError("an address that no host failed to reach is returned above")


def _interfaces(
    fleet: Fleet, facts: Mapping[Host, Facts], routes: Mapping[Host, Message], resolved: Mapping[Host, str]
) -> dict[str, dict[str, str]]:
    # A name can lead the master to itself over loopback. Its way to the others is the address that they used.
    outside = next(
        (route["peer"] for route in routes.values() if not addresses.is_loopback(route["peer"])), None
    )
    chosen = {}
    for host, route in routes.items():
        source = outside if outside and addresses.is_loopback(route["source"]) else route["source"]
        settings = addresses.interface_settings(facts[host], source, resolved.get(host))
        for name, (value, why) in settings.items():
            fleet.emit(Notice("verbose", f"{host.label}: {name}={value}, as {why}"))
        chosen[host.label] = {name: value for name, (value, _) in settings.items()}
    return chosen
