"""Which matrices are orthogonalised together, and on which rank."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.optim._base import buckets
from trainer.optim.newton_schulz import Coefficients
from trainer.optim.shards import MatrixGroups, local, rank, row_bounds, size

# The most elements in one stack, unless a single matrix has more. A CPU gains nothing from large stacks.
_CPU_STACK_ELEMENTS = 2**21
_GPU_STACK_ELEMENTS = 2**26
# Replicas exchange their results once they have about this many elements, and a matrix each.
# Ranks with shards are there to save memory, so they do when each has about a stack.
_EXCHANGE_ELEMENTS = 2**27


@dataclass(slots=True, eq=False)
class Matrix:
    """A parameter flattened to two dimensions, or one third of a fused QKV weight."""

    param: Tensor
    group: int
    third: int  # 0 for a whole parameter
    part: tuple[int, int, int] | None  # (dim, start, length) within this rank's share of the parameter
    ranks: MatrixGroups
    bounds: tuple[int, ...]  # shard s has the rows from bounds[s] to bounds[s + 1]
    shape: tuple[int, int]
    transposed: bool  # it is read as (in, out)
    cost: int
    dtype: torch.dtype
    coefficients: Coefficients

    @property
    def elements(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def fans(self) -> tuple[int, int]:
        """(out, in)"""
        return (self.shape[1], self.shape[0]) if self.transposed else self.shape

    @property
    def has_row_statistics(self) -> bool:
        """Whether NorMuon keeps a mean per row, not per column: the longer side has them, else the outputs."""
        return self.shape[0] > self.shape[1] or (self.shape[0] == self.shape[1] and not self.transposed)

    def rows_on(self, shard: int) -> range:
        return range(self.bounds[shard], self.bounds[shard + 1])

    def of(self, tensor: Tensor) -> Tensor:
        """This rank's rows of this matrix, in a tensor shaped like the parameter or like its shard."""
        return local(tensor).narrow(*self.part) if self.part else local(tensor)


Stack = list[Matrix]
Wave = list[list[Stack]]  # each rank's stacks between two exchanges, one replica's ranks after another's


def parts(
    p: Tensor, qkv_dim: int | None, ranks: MatrixGroups
) -> Iterator[tuple[tuple[int, int], tuple[int, int, int] | None, tuple[int, ...]]]:
    """Yields the `shape`, `part` and `bounds` of each matrix in a parameter: three if it has a `qkv_dim`, else one."""
    shape = len(p), p.numel() // len(p)
    bounds, side = row_bounds(len(p), size(ranks.shards)), min(shape)
    if qkv_dim is None:
        yield shape, None, tuple(bounds)
        return
    for start in range(0, 3 * side, side):
        if qkv_dim == 1:
            yield (side, side), (1, start, side), tuple(bounds)
        else:  # a shard can end in the middle of one third, or hold none of it
            top, bottom = bounds[rank(ranks.shards) :][:2]
            first, last = (min(max(row, top), bottom) - top for row in (start, start + side))
            yield (side, side), (0, first, last - first), tuple(min(max(row - start, 0), side) for row in bounds)


def stacks(matrices: Iterable[Matrix]) -> list[Stack]:
    """Matrices that can go through Newton-Schulz together, in the fewest and evenest stacks that fit."""
    result = []
    for alike in buckets(
        matrices, lambda m: (m.shape, m.transposed, m.bounds, m.param.device, m.dtype, m.coefficients)
    ):
        count = -(-len(alike) // max(_stack_elements(alike[0]) // alike[0].elements, 1))
        result += [alike[first::count] for first in range(count)]
    return result


def _stack_elements(matrix: Matrix) -> int:
    return _CPU_STACK_ELEMENTS if matrix.param.is_cpu else _GPU_STACK_ELEMENTS


def waves(matrices: Iterable[Matrix]) -> list[Wave]:
    """Share the matrices out: the costliest first, each to the rank with the least work in its wave."""
    result: list[Wave] = []
    for alike in buckets(matrices, lambda m: (m.ranks, m.param.device, m.dtype)):
        replicas, shards = size(alike[0].ranks.replicas), size(alike[0].ranks.shards)
        if (ranks := replicas * shards) == 1:
            result += [[[stack]] for stack in stacks(alike)]
            continue
        limit = shards * _stack_elements(alike[0]) if shards > 1 else _EXCHANGE_ELEMENTS
        pending = sorted(alike, key=lambda m: (m.cost, m.shape))
        while pending:
            shares: list[list[Matrix]] = [[] for _ in range(ranks)]
            loads = [0] * ranks
            taken = elements = 0
            while pending and (elements < limit or taken % ranks):
                matrix = pending.pop()
                rank = loads.index(min(loads))
                shares[rank].append(matrix)
                loads[rank] += matrix.cost
                taken += 1
                elements += matrix.elements
            result.append([stacks(share) for share in shares])
    return result
