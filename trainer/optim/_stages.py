"""Two optional stages of GMuon's step: NorMuon's normalisation, and cautious weight decay."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.optim._stacks import Stack
from trainer.optim.shards import rank

_FLOOR = 1e-10


def sums_of_squares(results: list[tuple[Stack, Tensor]]) -> list[Tensor]:
    """For each stack of a wave, its whole updates' squares summed along the shorter axis, (B, longer side)."""
    shards, sums = results[0][0][0].ranks.shards, []
    for stack, updates in results:
        like = stack[0]
        own = updates.float().square().sum(2 if like.has_row_statistics else 1)
        if shards and like.has_row_statistics:  # zeros stand for the other ranks' rows
            rows = like.rows_on(rank(shards))
            own = torch.nn.functional.pad(own, (rows.start, like.shape[0] - rows.stop))
        sums.append(own)
    if not shards:
        return sums
    flat = torch.cat([own.flatten() for own in sums])
    dist.all_reduce(flat, group=shards)
    return [part.view_as(own) for part, own in zip(flat.split([own.numel() for own in sums]), sums, strict=True)]


def normalising_factors(stack: Stack, sums: Tensor, means: list[Tensor], betas: list[float]) -> Tensor:
    """Moves each matrix's running mean square on, and returns the factors for this rank's rows of the updates."""
    like = stack[0]
    torch._foreach_lerp_(means, (sums / min(like.shape)).unbind(), [1 - beta for beta in betas])
    factors = torch.stack(means).clamp_(min=_FLOOR).rsqrt_()  # (B, longer side)
    before, after = sums.sum(1, keepdim=True), (sums * factors.square()).sum(1, keepdim=True)  # squared norms
    factors *= (before / after.clamp_(min=torch.finfo(after.dtype).tiny)).sqrt_()
    rows = like.rows_on(rank(like.ranks.shards))
    return factors[:, rows.start : rows.stop, None] if like.has_row_statistics else factors[:, None, :]


def decay_cautiously(weights: Sequence[Tensor], directions: Sequence[Tensor], amount: Any) -> None:
    """Shrinks by the share `amount` those weights that a step against `directions` does not move away from zero."""
    weights, directions = ([torch.view_as_real(t) if t.is_complex() else t for t in ts] for ts in (weights, directions))
    shares = torch._foreach_mul(directions, weights)
    torch._foreach_sign_(shares)
    torch._foreach_add_(shares, 1)
    torch._foreach_clamp_max_(shares, 1)  # 1 where the product is at least 0, else 0
    torch._foreach_mul_(shares, amount)
    torch._foreach_addcmul_(weights, shares, weights, -1)
