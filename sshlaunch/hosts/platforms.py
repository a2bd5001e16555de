"""Platforms that start the same command once on every host, so that each copy runs only its own node."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError
from ..textfile import MIB, read_text
from .pool import MAX_SLOTS, check_name
from .ranges import expand
from .schedulers import in_slurm_step

_SAGEMAKER_PORT = 7777
_EFA_RDMA = {"ml.p4d.24xlarge", "ml.p4de.24xlarge", "ml.trn1.32xlarge", "ml.p6e-gb200.36xlarge"}
_EFA = _EFA_RDMA | {
    "ml.g4dn.8xlarge",
    "ml.g4dn.12xlarge",
    "ml.g5.48xlarge",
    "ml.p3dn.24xlarge",
    "ml.p5.48xlarge",
    "ml.p5e.48xlarge",
}


@dataclass(frozen=True)
class Platform:
    """What it says of the job. The user's options win over all of it."""

    name: str
    # In the order of their node ranks.
    hosts: tuple[str, ...]
    node_rank: int
    port: int | None = None
    slots: int | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    # A command that goes before torchrun's.
    wrapper: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        try:
            for host in self.hosts:
                check_name(host)
            if self.port is not None and not 0 < self.port < 65536:
                raise InputError(f"{self.port} is no port: use one from 1 to 65535")
            if (self.slots or 0) > MAX_SLOTS:
                raise InputError(f"{self.slots} devices are more than the limit of {MAX_SLOTS} on a host")
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None


def find_platform(environ: Mapping[str, str]) -> Platform | None:
    return _sagemaker(environ) or _tf_config(environ) or _srun(environ)


def _sagemaker(environ: Mapping[str, str]) -> Platform | None:
    config = _sagemaker_config(environ, "SM_RESOURCE_CONFIG", "resourceconfig.json")
    hosts = _json(environ["SM_HOSTS"], "SM_HOSTS", list) if environ.get("SM_HOSTS") else config.get("hosts")
    if hosts is None:
        return None
    current = environ.get("SM_CURRENT_HOST") or config.get("current_host")
    if not isinstance(hosts, list) or current not in hosts:
        raise InputError(
            f"SageMaker's hosts are {hosts!r:.200}, without this one ({current!r}). Check SM_CURRENT_HOST"
        )
    hosts = _distribution_hosts(environ, config, current) or hosts
    kind = environ.get("SM_CURRENT_INSTANCE_TYPE") or str(config.get("current_instance_type"))
    interface = environ.get("SM_NETWORK_INTERFACE_NAME") or config.get("network_interface_name")
    env = {
        **({"NCCL_SOCKET_IFNAME": str(interface)} if interface else {}),
        **({"FI_PROVIDER": "efa"} if kind in _EFA else {}),
        **({"FI_EFA_USE_DEVICE_RDMA": "1"} if kind in _EFA_RDMA else {}),
    }
    slots = _number(environ, "SM_NUM_GPUS") or _number(environ, "SM_NUM_NEURONS") or 1
    wrapper = ("neuron_parallel_compile",) if environ.get("RUN_NEURON_PARALLEL_COMPILE") == "1" else ()
    return Platform(
        "SageMaker", tuple(map(str, hosts)), hosts.index(current), _SAGEMAKER_PORT, slots, env, wrapper
    )


def _sagemaker_config(environ: Mapping[str, str], variable: str, name: str) -> Any:
    if environ.get(variable):
        return _json(environ[variable], variable, dict)
    path = os.path.join(environ.get("SAGEMAKER_BASE_DIR") or "/opt/ml", "input/config", name)
    is_there = os.path.isfile(path)
    return (
        _json(read_text(path, kind="SageMaker's configuration", limit=MIB).text, path, dict)
        if is_there
        else {}
    )


def _distribution_hosts(environ: Mapping[str, str], config: Mapping[str, Any], current: object) -> list[str]:
    """With several instance groups, the job is on those that its `distribution` names, or else on this host's own."""
    try:
        groups = {
            group["instance_group_name"]: list(group["hosts"])
            for group in config.get("instance_groups") or ()
        }
    except (KeyError, TypeError):
        raise InputError(
            "SageMaker's instance_groups must each have an instance_group_name and hosts"
        ) from None
    if len(groups) < 2:
        return []
    key = "sagemaker_distribution_instance_groups"
    named: object = environ.get("SM_DISTRIBUTION_INSTANCE_GROUPS")
    named = named or _sagemaker_config(environ, "SM_FRAMEWORK_PARAMS", "hyperparameters.json").get(key) or []
    names = named if isinstance(named, list) else _json(str(named), key, list)
    hosts = [
        host for name, own in groups.items() if (name in names if names else current in own) for host in own
    ]
    if current not in hosts:
        raise InputError(
            f"SageMaker's distribution is over the instance groups {names!r:.200}, and {current} is in none of them. "
            "Launch the job only where SM_CURRENT_INSTANCE_GROUP is one of those"
        )
    return hosts


def _tf_config(environ: Mapping[str, str]) -> Platform | None:
    config = _json(environ.get("TF_CONFIG") or "{}", "TF_CONFIG", dict)
    if not config.get("cluster"):
        return None
    try:
        # Older platforms call the chief "master".
        roles = [(role, index, address) for role in ("chief", "master", "worker")
                 for index, address in enumerate(config["cluster"].get(role, []))]  # fmt: skip
        task = (config["task"]["type"], int(config["task"].get("index", 0)))
        node_rank = [(role, index) for role, index, _ in roles].index(task)
        places = [address.rpartition(":") for _, _, address in roles]
        port = int(places[0][2])
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise InputError(
            'TF_CONFIG: expected a "cluster" with a chief and workers as HOST:PORT, and a "task" that is one of '
            "them. Other tasks, such as evaluators, should not launch the job"
        ) from None
    return Platform("TF_CONFIG", tuple(host.strip("[]") for host, _, _ in places), node_rank, port)


def _srun(environ: Mapping[str, str]) -> Platform | None:
    if not in_slurm_step(environ):
        return None
    hosts = tuple(expand(environ.get("SLURM_STEP_NODELIST") or "localhost"))
    tasks = _number(environ, "SLURM_STEP_NUM_TASKS")
    if tasks != len(hosts):
        raise InputError(
            f"srun has started {tasks} copies of sshlaunch on {len(hosts)} nodes, and each would start all of its "
            "node's ranks. Leave srun out, or give it --ntasks-per-node=1"
        )
    # Jobs may share a node, so the port comes from the job and the step, which all copies know.
    port = 20000 + (_number(environ, "SLURM_JOB_ID") * 31 + _number(environ, "SLURM_STEP_ID")) % 12000
    return Platform("srun", hosts, _number(environ, "SLURM_NODEID"), port)


def _number(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name) or "0"
    if not (text.isdecimal() and len(text) < 12):
        raise InputError(f"{name}: expected a whole number, got {text!r:.80}")
    return int(text)


def _json(text: str, source: str, kind: type) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise InputError(
            f"{source}: expected a JSON {'list' if kind is list else 'object'}, got {text!r:.80}"
        )
    return value
