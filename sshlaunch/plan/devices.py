"""The variables that limit which GPUs a process sees.

NVIDIA has one. On AMD's GPUs, ROCR_VISIBLE_DEVICES chooses among the host's. HIP_VISIBLE_DEVICES, or without it
CUDA_VISIBLE_DEVICES, then chooses among those, by position.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def variables(vendor: str | None) -> tuple[str, ...]:
    return (ROCR, HIP, CUDA) if vendor == "amd" else (CUDA,)


def visible(environ: Mapping[str, str], vendor: str | None) -> list[str] | None:
    """The GPUs that the variables leave, by the host's own numbers or by UUID. None if nothing limits them."""
    if not _is_amd(environ, vendor):
        return _listed(environ, CUDA)
    outer, inner = _listed(environ, ROCR), _listed(environ, HIP if HIP in environ else CUDA)
    if outer is None or inner is None:
        return outer if inner is None else inner
    valid = itertools.takewhile(lambda entry: not entry.isdecimal() or int(entry) < len(outer), inner)
    return [outer[int(entry)] if entry.isdecimal() else entry for entry in valid]


def assignment(devices: Sequence[str], environ: Mapping[str, str], vendor: str | None) -> dict[str, str]:
    """The variables that leave just these devices, in a process that would otherwise have `environ`."""
    if not _is_amd(environ, vendor):
        return {CUDA: ",".join(devices)}
    outer = _listed(environ, ROCR) or []
    positions = [str(outer.index(device)) if device in outer else device for device in devices]
    return dict.fromkeys((HIP, CUDA), ",".join(positions))


def _is_amd(environ: Mapping[str, str], vendor: str | None) -> bool:
    """Where no tool has told, the variables do. Slurm sets ROCR's beside CUDA's on any GPU."""
    return vendor == "amd" if vendor else HIP in environ or (ROCR in environ and CUDA not in environ)


def _listed(environ: Mapping[str, str], name: str) -> list[str] | None:
    """A driver stops at the first entry that is not valid."""
    if name not in environ:
        return None
    entries = map(str.strip, environ[name].split(","))
    return list(
        itertools.takewhile(lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")), entries)
    )
