"""Pairs a model's parameters with those of its base, and says how each has grown."""

import collections
import math
import operator
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from trainer.errors import UsageError
from trainer.optim import _roles
from trainer.plan.scaling import Growth

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "d_head", "dim_head", "d_k")
_HEAD_COUNTS = ("num_heads", "n_head", "n_heads", "nhead", "heads", "num_attention_heads")

Blocks = Mapping[str, list[set[str]]]


class Pair(NamedTuple):
    name: str
    partner: Tensor
    growth: Growth


def pair_up(
    root: nn.Module, base: nn.Module, summed: Mapping[Tensor, set[int]], prefix: str = ""
) -> dict[Tensor, Pair]:
    """Empty if no parameter has grown. `summed` has the axes that the base was seen to sum over."""
    layouts, tables, base_names = _roles.layouts(root), _roles.embeddings(root), dict(base.named_parameters(prefix))
    heads, both = _roles.head(root) | _roles.head(base), layouts | _roles.layouts(base)
    kinds: dict[Tensor, object] = {p: (p.ndim, p in heads, both.get(p)) for m in (root, base) for p in m.parameters()}
    # Unlike that of a convolution, the weight of a transposed one has all inputs and one group's outputs.
    layers = (layer for module in (root, base) for layer in module.modules() if getattr(layer, "transposed", 0) is True)
    groups = {p: getattr(layer, "groups", 1) for layer in layers for p in _roles.layouts(layer)}
    partners, ratios, blocks = {}, {}, (_blocks(dict(root.named_parameters(prefix))), _blocks(base_names))
    for name, p in root.named_parameters(prefix):
        if nn.parameter.is_lazy(p):
            raise UsageError(f"lr_scaling.base cannot tell how {name} grows, as its layer is lazy. Give it a size.")
        partner = _partner(name, p, base_names, kinds, *blocks)
        axes = {_roles.OUT_IN: {*range(1, p.ndim)}, _roles.IN_OUT: {0, *range(2, p.ndim)}}.get(layouts.get(p, ""))
        fan_in, fan_out = _ratios(name, p, partner, None if p in tables else axes or summed.get(partner))
        more_groups = groups.get(p, 1) / groups.get(partner, 1)
        partners[p], ratios[p] = (name, partner), (fan_in / more_groups, fan_out * more_groups)
    widths = [fan_in for fan_in, fan_out in ratios.values() if fan_in != 1 != fan_out]
    widths = widths or [ratio for pair in ratios.values() for ratio in pair if ratio != 1]
    if not widths:
        return {}
    of_model = collections.Counter(widths).most_common(1)[0][0]

    def growth(fan_in: float, fan_out: float) -> Growth:
        return Growth("input", of_model) if fan_in == 1 else Growth("head" if fan_out == 1 else "hidden", fan_in)

    return {p: Pair(*partners[p], growth(*ratios[p])) for p in partners}


def _blocks(names: Collection[str]) -> Blocks:
    """For each parameter's name, the names within each numbered module that contains it, such as `blocks.3`."""
    ends = {name: [number.end() for number in re.finditer(r"\d+", name)] for name in names}
    held = collections.defaultdict(set)
    for name in names:
        for end in ends[name]:
            held[name[:end]].add(name[end:])
    return {name: [held[name[:end]] for end in ends[name]] for name in names}


def _partner(
    name: str, p: Tensor, base: Mapping[str, Tensor], kinds: Mapping[Tensor, object], ours: Blocks, theirs: Blocks
) -> Tensor:
    """The one of the same name and kind, or for an extra block the last one's. In a `Sequential`, numbers move."""

    def fits(other: Tensor) -> bool:
        return kinds[other] == kinds[p]

    if name in base and fits(base[name]):
        return base[name]
    numbers = re.findall(r"\d+", name)
    alike = [other for other in base if re.sub(r"\d+", "", other) == re.sub(r"\d+", "", name) and fits(base[other])]
    if not alike:
        raise UsageError(f"The model of lr_scaling.base has nothing like {name}. Let it differ in sizes alone.")

    def likeness(other: str) -> list[bool]:
        """The same stage, and the same layer in a block that lists them. Then a block that has the same layers."""
        return [*map(operator.eq, numbers, re.findall(r"\d+", other)), *map(operator.eq, ours[name], theirs[other])]

    return base[max(reversed(alike), key=likeness)]


def _ratios(name: str, p: Tensor, partner: Tensor, summed: set[int] | None) -> tuple[float, float]:
    """Its fan-in and its fan-out over its partner's."""
    sides = [ours / theirs if theirs else 1.0 for ours, theirs in zip(p.shape, partner.shape, strict=True)]
    if summed:
        fan_in = math.prod(side for axis, side in enumerate(sides) if axis in summed)
        return fan_in, math.prod(side for axis, side in enumerate(sides) if axis not in summed)
    grown = [side for side in sides if side != 1]
    if len(grown) < 2:  # a table, a gain or a bias
        return 1.0, math.prod(grown)
    if len(set(grown)) > 1:
        raise UsageError(
            f"lr_scaling.base cannot tell which side of {name} is its fan-in, and they grow unequally, from "
            f"{tuple(partner.shape)} to {tuple(p.shape)}. Grow them alike, or keep that weight in an nn.Linear."
        )
    return grown[0], grown[0]


def check_multipliers(model: nn.Module, base: nn.Module, pairs: Mapping[Tensor, Pair]) -> None:
    """Refuses what needs a factor in the model's own code, for a model that has no parameter `tuned_at`."""
    advice = "or give the model's target a parameter tuned_at, and apply that factor there"
    for p in _roles.head(model) & _roles.embeddings(model):
        if p in pairs and p.shape != pairs[p].partner.shape:
            raise UsageError(
                f"lr_scaling.base: the head is tied to {pairs[p].name}, so its logits need a factor of 1/width. "
                f"Untie them, {advice}."
            )
    base_parts = dict(base.named_modules())
    for name, part in model.named_modules():
        if (other := base_parts.get(name)) is not None and _heads_grow(part, other, pairs):
            raise UsageError(
                f"lr_scaling.base: the attention heads of {name or 'the model'} differ in size from the base's, so "
                f"their scores need a factor of 1/size. Grow the number of heads with the width, {advice}."
            )


def _heads_grow(part: nn.Module, other: nn.Module, pairs: Mapping[Tensor, Pair]) -> bool:
    def numbers(names: Collection[str]) -> tuple[int, int] | None:
        found = ((getattr(part, name, None), getattr(other, name, None)) for name in names)
        return next(((ours, theirs) for ours, theirs in found if type(ours) is type(theirs) is int), None)

    if sizes := numbers(_HEAD_SIZES):
        return sizes[0] != sizes[1]
    widths = {pairs[p].growth.m for p in part.parameters() if p in pairs and pairs[p].growth.role == "hidden"}
    counts = numbers(_HEAD_COUNTS)
    return bool(counts and widths and counts[0] / counts[1] not in widths)
