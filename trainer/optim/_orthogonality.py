"""Measures how far one step's updates are from orthogonal."""

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.optim._stacks import Matrix, Stack
from trainer.optim.newton_schulz import without_autocast


class Orthogonality:
    """Collects each matrix's error. Only its owner sees a sharded matrix whole, and tells the other ranks."""

    def __init__(self) -> None:
        self._errors: dict[Matrix, Tensor] = {}

    def add_owned(self, stack: Stack, updates: Tensor) -> None:
        if stack[0].ranks.shards:
            self._errors.update(zip(stack, _squared_errors(updates), strict=True))

    def add_wave(self, results: list[tuple[Stack, Tensor]]) -> None:
        first = results[0][0][0]
        matrices = [matrix for stack, _ in results for matrix in stack]
        if first.ranks.shards:
            zero = torch.zeros((), device=first.param.device)
            errors = torch.stack([self._errors.get(matrix, zero) for matrix in matrices])
            for group in filter(None, (first.ranks.shards, first.ranks.replicas)):
                dist.all_reduce(errors, group=group)
        else:
            errors = torch.cat([_squared_errors(updates) for _, updates in results])
        self._errors.update(zip(matrices, errors, strict=True))

    def by_group(self, names: list[str]) -> dict[str, Tensor]:
        """Returns the RMS of (singular value² − 1) for each group that has matrices."""
        groups: dict[str, list[Tensor]] = {}
        for matrix in sorted(self._errors, key=lambda matrix: matrix.group):
            groups.setdefault(names[matrix.group], []).append(self._errors[matrix])
        # Sorted, so that ranks which learnt the errors in different orders add them up alike.
        return {
            name: torch.stack([error.to(errors[0].device) for error in errors]).sort().values.mean().sqrt()
            for name, errors in groups.items()
        }


def _squared_errors(updates: Tensor) -> Tensor:
    """The mean of (singular value² − 1)² for each matrix. Unlike an SVD, it needs no synchronisation."""
    x = updates.float()
    with without_autocast(x.device):
        gram = x.mT @ x if x.shape[1] > x.shape[2] else x @ x.mT  # (B, short, short)
    gram.diagonal(dim1=1, dim2=2).sub_(1)
    return gram.square().sum((1, 2)) / gram.shape[1]  # (B,)
