"""Policies for torch's FullyShardedDataParallel: which modules to wrap, and how much memory to save."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from torch import nn
from torch.distributed.fsdp import BackwardPrefetch, CPUOffload
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

from ..errors import InputError

__all__ = ["get_fsdp_memory_policy", "get_fsdp_wrap_policy"]

_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


@dataclass(frozen=True)
class MemoryPolicy:
    """Keywords for FSDP: `FullyShardedDataParallel(model, **vars(policy))`."""

    backward_prefetch: BackwardPrefetch | None
    cpu_offload: CPUOffload | None = None
    limit_all_gathers: bool = True


def get_fsdp_memory_policy(policy: Literal["standard", "low", "very_low"] = "standard") -> MemoryPolicy:
    """Each policy needs less GPU memory than the one before, and is slower. `very_low` needs a GPU."""
    if policy == "standard":
        return MemoryPolicy(BackwardPrefetch.BACKWARD_PRE)
    if policy == "low":
        return MemoryPolicy(BackwardPrefetch.BACKWARD_POST)
    if policy == "very_low":
        return MemoryPolicy(None, CPUOffload(offload_params=True))
    raise InputError(f"there is no memory policy {policy!r}. Choose 'standard', 'low' or 'very_low'")


def get_fsdp_wrap_policy(
    model: nn.Module,
    wrap_granularity: Literal["layer", "stack", "model"] = "layer",
    classes: Iterable[type[nn.Module]] | None = None,
) -> tuple[Callable[..., bool] | None, list[nn.Module] | None]:
    """FSDP's `auto_wrap_policy` and `ignored_modules` for a transformer. No module is ignored.

    Args:
        wrap_granularity: What FSDP gathers at a time: a layer, a stack of layers, or the whole model.
        classes: The classes to wrap. By default the layers are torch.nn's and those in Hugging Face's
            `_no_split_modules`, and a stack is a module with a ModuleList of them.
    """
    if wrap_granularity == "model":
        return None, None
    if wrap_granularity not in ("layer", "stack"):
        raise InputError(
            f"there is no wrap granularity {wrap_granularity!r}. Choose 'layer', 'stack' or 'model'"
        )
    if classes is not None:
        kinds = tuple(classes)
    else:
        kinds = _layer_classes(model) if wrap_granularity == "layer" else _stack_classes(model)

    units = [module for module in model.modules() if isinstance(module, kinds)]
    if not units:
        raise InputError(
            f"found no {wrap_granularity} to wrap in {type(model).__name__}. "
            "Name the classes of its blocks, as in classes=[Block], or use wrap_granularity='model'"
        )
    # FSDP cannot share a parameter between two of its units, so a tied module stays in the one around it.
    uses = _parameter_uses(model)
    tied = {unit for unit in units if any(uses[key] > count for key, count in _parameter_uses(unit).items())}
    if tied.issuperset(units):
        raise InputError(
            f"every {wrap_granularity} of {type(model).__name__} shares a parameter with another module, "
            "so FSDP cannot wrap it apart. Choose another wrap_granularity"
        )

    def is_unit(module: nn.Module) -> bool:
        return isinstance(module, kinds) and module not in tied

    return functools.partial(lambda_auto_wrap_policy, lambda_fn=is_unit), None


def _layer_classes(model: nn.Module) -> tuple[type[nn.Module], ...]:
    # Every module is asked, as the Hugging Face model may be inside one of the user's.
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    return (*_LAYERS, *{type(module) for module in model.modules() if type(module).__name__ in names})


def _stack_classes(model: nn.Module) -> tuple[type[nn.Module], ...]:
    layers = _layer_classes(model)

    def lists_layers(module: nn.Module) -> bool:
        return isinstance(module, nn.ModuleList) and any(isinstance(item, layers) for item in module)

    # A ModuleList has no forward, so FSDP would never gather its parameters. Its owner has one.
    owners = (module for module in model.modules() if not isinstance(module, (nn.ModuleList, nn.ModuleDict)))
    return tuple({type(owner) for owner in owners if any(map(lists_layers, owner.children()))})


def _parameter_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for part in module.modules() for parameter in part.parameters(recurse=False))
