"""What only a host can tell."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


class Unknown(str):
    """Stands for a fact in a dry run, which asks no host. Its text describes what is missing."""


@dataclass(frozen=True)
class AgentInfo:
    """What the agent says as it starts."""

    hostname: str
    python: str
    python_version: tuple[int, ...]
    environ: Mapping[str, str] = field(repr=False)
    nccl_conf: frozenset[str]
    # Each (interface, address), in the kernel's order.
    interfaces: tuple[tuple[str, str], ...]
    # A private folder that goes when the agent does.
    scratch: str
    # What a later agent on the host needs in order to find this one.
    identity: Mapping[str, object] = field(default_factory=dict)

    def interface_of(self, address: str) -> str | None:
        return next((name for name, own in self.interfaces if own == address), None)


@dataclass(frozen=True)
class Inspection:
    """The host as the ranks would see it."""

    folder: str
    folder_exists: bool
    program_found: bool
    checksum: int | None
    torch: str | None
    other_pythons: list[str]
    gpus: int


@dataclass(frozen=True)
class Facts:
    info: AgentInfo
    inspection: Inspection
    # The variables that the user's choices add to the login environment.
    env: Mapping[str, str] = field(repr=False)

    @property
    def visible_devices(self) -> list[str] | None:
        return device_list({**self.info.environ, **self.env})


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks find each other, and by host label, the variables that put them on that network."""

    address: str
    port: int | Unknown
    interfaces: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # By host label, the interface that leads to the master.
    routes: Mapping[str, str | None] = field(default_factory=dict)


@dataclass
class HostFindings:
    """What `check` learns of a host. Sizes are in bytes: a file system's whole, and then what is free."""

    python: str
    torch: str | None
    cuda: str | None
    nccl: str | None
    gpus: list[dict[str, Any]]
    shm: list[int] | None
    memlock: int | None
    disk: list[int] | None
    clock_skew: float
    interface: str | None = None


@dataclass
class Findings:
    # By label. None for a host that did not answer.
    hosts: dict[str, HostFindings | None] = field(default_factory=dict)
    all_reduce: dict[str, Any] | None = None


def device_list(environ: Mapping[str, str]) -> list[str] | None:
    """The GPUs that CUDA_VISIBLE_DEVICES names, or None if it is not set. CUDA stops at an invalid entry."""
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return None
    devices = []
    for entry in map(str.strip, environ["CUDA_VISIBLE_DEVICES"].split(",")):
        if not (entry.isdigit() or entry.startswith(("GPU-", "MIG-"))):
            break
        devices.append(entry)
    return devices
