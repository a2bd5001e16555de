"""Hosts, and the ordered pool of them that a job draws on."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from sshlaunch.errors import InputError
from sshlaunch.textfile import quoted

MAX_HOSTS = 65_536
MAX_SLOTS = 1024
MAX_RANKS = 1_048_576
MAX_NAME_LENGTH = 255

# Names reach ssh's command line, and through a ProxyCommand a shell. So no leading dash, and nothing
# that a shell would read.
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_USER = re.compile(r"\w[\w.@-]*", re.ASCII)
_IPV6 = re.compile(r"[0-9A-Fa-f:.]+(%\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class Host:
    """One machine. `name` is what SSH dials; `label` is what messages, filters and the pool call it.

    Where `devices` are given, `slots` is their number: fewer slots keep the first devices.
    """

    name: str
    label: str
    slots: int | None = None
    user: str | None = None
    port: int | None = None
    devices: tuple[str, ...] | None = None
    addr: str | None = None
    interface: str | None = None
    python: str | None = None
    workdir: str | None = None
    env: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        check_name(self.name)
        if self.user is not None and not (len(self.user) <= MAX_NAME_LENGTH and _USER.fullmatch(self.user)):
            raise InputError(
                f"{quoted(self.user)} is not a user name: use letters, digits and . _ - @, "
                "and start with a letter or digit"
            )
        if self.devices is not None:
            if self.slots is not None and self.slots > len(self.devices):
                raise InputError(
                    f"{self.label} has {self.slots} slots, but devices= lists {len(self.devices)}"
                )
            devices = self.devices[: self.slots]
            object.__setattr__(self, "devices", devices)
            object.__setattr__(self, "slots", len(devices))


class ResourcePool(Mapping[str, int | None]):
    """The hosts of a job in rank order, as a mapping of label to slots (None where not declared)."""

    def __init__(self, hosts: Iterable[Host], warnings: Iterable[str] = ()) -> None:
        self._hosts = tuple(hosts)
        self._warnings = tuple(warnings)
        self._slots: dict[str, int | None] = {}
        for host in self._hosts:
            if host.label in self._slots:
                raise InputError(f"two hosts have the label {quoted(host.label)}; each needs its own")
            self._slots[host.label] = host.slots

    @property
    def hosts(self) -> tuple[Host, ...]:
        return self._hosts

    @property
    def warnings(self) -> tuple[str, ...]:
        """What was ignored while the hosts were read."""
        return self._warnings

    def __getitem__(self, label: str) -> int | None:
        return self._slots[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __repr__(self) -> str:
        return f"ResourcePool({self._slots!r})"


def check_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH or not (_NAME.fullmatch(name) or is_ipv6(name)):
        raise InputError(
            f"{quoted(name)} is not a host name or address: use up to {MAX_NAME_LENGTH} letters, digits "
            "and . _ -, and start with a letter or digit"
        )


def check_total(slots: int) -> None:
    if slots > MAX_RANKS:
        raise InputError(
            f"the hosts have more than the limit of {MAX_RANKS:,} slots in all; use fewer hosts or slots"
        )


def is_ipv6(text: str) -> bool:
    if ":" not in text or not _IPV6.fullmatch(text):
        return False
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def with_port(name: str, port: int | None) -> str:
    """The label of a host that shares its name with another."""
    if port is None:
        return name
    return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"
