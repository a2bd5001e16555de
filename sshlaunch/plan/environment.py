"""The variables that a host's ranks get on top of its login environment. docs/environment.md has the order."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ..agent.protocol import AgentInfo
from ..hosts import Host
from ..inputs.variables import Layers
from . import devices


def chosen_environment(
    layers: Layers, host: Host, info: AgentInfo, vendor: str | None = None
) -> dict[str, str]:
    """Everything but the automatic values and the rank variables. `vendor` is that of the GPUs, once known."""
    env: dict[str, str] = {}
    if "/" in info.python and "PATH" in info.environ:
        env["PATH"] = _leading(os.path.dirname(info.python), info.environ["PATH"])
    env |= layers.forwarded
    if layers.python_path and info.python == layers.python:
        env["PYTHONPATH"] = layers.python_path
    env |= layers.tuning
    env |= _interface(layers.interface, info)
    for name, template in layers.files:
        env[name] = template.expand({**info.environ, **env})
    env |= layers.given
    env |= _interface(host.interface, info)
    if host.devices is not None:
        env |= devices.assignment(host.devices, {**info.environ, **env, **dict(host.env)}, vendor)
    return env | dict(host.env)


def unless_set(automatic: Mapping[str, str], info: AgentInfo) -> dict[str, str]:
    """Automatic values give way to the host's environment and to its nccl.conf."""
    taken = info.nccl_conf | set(info.environ)
    return {name: value for name, value in automatic.items() if name not in taken}


def nccl_interface(names: str, info: AgentInfo) -> str:
    """NCCL reads a name as a prefix, so eth1 needs its exact form on a host that has an eth10."""
    wanted = names.split(",")
    ambiguous = any(name.startswith(tuple(wanted)) and name not in wanted for name, _ in info.interfaces)
    return "=" + names if ambiguous else names


def _interface(names: str | None, info: AgentInfo) -> dict[str, str]:
    if names is None:
        return {}
    return {"NCCL_SOCKET_IFNAME": nccl_interface(names, info), "GLOO_SOCKET_IFNAME": names}


def _leading(folder: str, path: str) -> str:
    return path if path.split(":")[0] == folder else f"{folder}:{path}"
