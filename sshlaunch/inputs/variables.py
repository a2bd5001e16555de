"""Reading the variables that the user chose for the ranks, from options, files and their own environment."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import InputError
from ..textfile import printable
from .envfile import Template, read_env_file
from .secrets import is_secret_name
from .spec import ClusterSpec, GroupSpec, as_tuple

_FORWARDED = re.compile(r"(NCCL|TORCH|PYTORCH|GLOO|FI|UCX|DS|ACCELERATE)_.*|OMP_NUM_THREADS")
_MENTIONED = ("HF_", "WANDB_")
_PRESETS = {
    "ib": {"NCCL_NET": "IB", "NCCL_IB_DISABLE": "0"},
    "tcp": {"NCCL_NET": "Socket", "NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "4"},
    "efa": {"FI_PROVIDER": "efa", "FI_EFA_USE_HUGE_PAGE": "0"},
}
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_GLOB = re.compile(r"[\w*?\[\]!-]+", re.ASCII)


@dataclass(frozen=True, repr=False)
class Layers:
    """The user's choices, read and checked before any host is asked."""

    forwarded: Mapping[str, str]
    python_path: str | None
    tuning: Mapping[str, str]
    interface: str | None
    files: tuple[tuple[str, Template], ...]
    given: Mapping[str, str]


def read_layers(spec: ClusterSpec, local: Mapping[str, str], more_files: tuple[str, ...] = ()) -> Layers:
    files = tuple(pair for path in (*more_files, *as_tuple(spec.env_file)) for pair in read_env_file(path))
    given = dict(pair for entry in as_tuple(spec.env) for pair in _given(entry, local))
    if not isinstance(spec, GroupSpec):
        return Layers({}, None, {}, None, files, given)
    forwarded = {
        name: value
        for name, value in local.items()
        if _FORWARDED.fullmatch(name) and not is_secret_name(name)
    }
    tuning = {
        **({"NCCL_DEBUG": "info"} if spec.nccl_info else {}),
        **_PRESETS.get(spec.nccl_preset or "", {}),
    }
    return Layers(forwarded, local.get("PYTHONPATH"), tuning, spec.interface, files, given)


def not_forwarded(layers: Layers, local: Mapping[str, str]) -> str | None:
    """One line on the settings that people most often expect to travel."""
    chosen = {*layers.given, *(name for name, _ in layers.files)}
    globs = [f"{start}*" for start in _MENTIONED if any(n.startswith(start) for n in set(local) - chosen)]
    if not globs:
        return None
    flags = " ".join(f"--env '{glob}'" for glob in globs)
    return f"your {' and '.join(globs)} variables stay on this machine; {flags} forwards them"


def _given(entry: str, local: Mapping[str, str]) -> list[tuple[str, str]]:
    name, has_value, value = entry.partition("=")
    if _NAME.fullmatch(name):
        if not has_value and name not in local:
            raise InputError(f"--env {name}: that variable is not set here. Export it, or write {name}=VALUE")
        return [(name, value if has_value else local[name])]
    if not has_value and _GLOB.fullmatch(name) and set(name) & set("*?["):
        return [(other, local[other]) for other in local if fnmatch.fnmatchcase(other, name)]
    shown = printable(re.split(r"[\s:]", name)[0][:40])
    raise InputError(f"--env {shown}: expected NAME=VALUE, NAME or a glob such as 'WANDB_*'")
