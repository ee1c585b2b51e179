"""Which modules and parameters FSDP can take."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.optim.shards import is_sharded
from trainer.parallel.blocks import Blocks

Slot = tuple[nn.Module, str]  # where a parameter is registered: its module, and its name there


def parameter_slots(module: nn.Module) -> list[tuple[Slot, Tensor]]:
    """Returns each slot with its parameter. A tied one has several."""
    named = ((part, part.named_parameters(recurse=False, remove_duplicate=False)) for part in module.modules())
    return [((part, name), p) for part, parameters in named for name, p in parameters]


def self_contained(module: nn.Module, blocks: Blocks) -> Blocks:
    """The blocks whose parameters are reached only through them."""

    def names_per_parameter(part: nn.Module) -> collections.Counter[Tensor]:
        return collections.Counter(p for _, p in part.named_parameters(remove_duplicate=False))

    everywhere = names_per_parameter(module)
    uses = collections.Counter(part for _, part in module.named_modules(remove_duplicate=False))
    return {
        name: block
        for name, block in blocks.items()
        if all(everywhere[p] == count * uses[block] for p, count in names_per_parameter(block).items())
    }


def unshardable(parameters: Sequence[Tensor]) -> set[Tensor]:
    """FSDP takes no scalars, and in one unit it trains one dtype."""
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for p in parameters:
        sizes[p.dtype] += p.numel() if p.requires_grad and p.is_floating_point() else 0
    usual = max(sizes, key=sizes.__getitem__, default=None)
    return {p for p in parameters if not p.ndim or p.is_complex() or (p.requires_grad and p.dtype != usual)}


def whole_parameters(slots: Mapping[Slot, Tensor], value_of: Callable[[Tensor], Any]) -> dict[Slot, nn.Parameter]:
    """For each slot, the gathered value of its parameter. All ranks call this."""
    whole = {}
    for p in dict.fromkeys(slots.values()):
        value = value_of(p).detach()
        whole[p] = nn.Parameter((value.full_tensor() if is_sharded(p) else value).to(p.dtype), False)
    return {slot: whole[p] for slot, p in slots.items()}
