"""Which matrices are orthogonalised together, on which rank, and how the ranks exchange the results."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.optim._base import buckets
from trainer.optim.newton_schulz import Coefficients

# The most elements in one stack, unless a single matrix has more. A CPU gains nothing from large stacks.
_CPU_STACK_ELEMENTS = 2**22
_GPU_STACK_ELEMENTS = 2**26
# The ranks exchange their results once they have about this many elements, and a matrix each.
_EXCHANGE_ELEMENTS = 2**27


@dataclass(slots=True, eq=False)
class Matrix:
    """A parameter flattened to two dimensions, or one third of a fused QKV weight."""

    param: Tensor
    group: int
    part: tuple[int, int, int] | None  # (dim, start, length)
    shape: tuple[int, int]
    fans: tuple[int, int]  # (out, in)
    cost: int
    dtype: torch.dtype
    coefficients: Coefficients

    @property
    def elements(self) -> int:
        return self.shape[0] * self.shape[1]

    def of(self, tensor: Tensor) -> Tensor:
        """This matrix's share of a tensor shaped like the parameter."""
        return tensor.narrow(*self.part) if self.part else tensor


Stack = list[Matrix]
Wave = list[list[Stack]]  # each rank's stacks between two exchanges


def stacks(matrices: Iterable[Matrix]) -> list[Stack]:
    """Matrices that can go through Newton-Schulz together, in the fewest and evenest stacks that fit."""
    result = []
    for alike in buckets(matrices, lambda m: (m.shape, m.param.device, m.dtype, m.coefficients)):
        limit = _CPU_STACK_ELEMENTS if alike[0].param.is_cpu else _GPU_STACK_ELEMENTS
        count = -(-len(alike) // max(limit // alike[0].elements, 1))
        result += [alike[first::count] for first in range(count)]
    return result


def waves(matrices: Iterable[Matrix], ranks: int) -> list[Wave]:
    """Share the matrices out: the costliest first, each to the rank with the least work in its wave."""
    result = []
    for alike in buckets(matrices, lambda m: (m.param.device, m.dtype)):
        pending = sorted(alike, key=lambda m: (m.cost, m.shape))
        while pending:
            shares: list[list[Matrix]] = [[] for _ in range(ranks)]
            loads = [0] * ranks
            taken = elements = 0
            while pending and (elements < _EXCHANGE_ELEMENTS or taken % ranks):
                matrix = pending.pop()
                rank = loads.index(min(loads))
                shares[rank].append(matrix)
                loads[rank] += matrix.cost
                taken += 1
                elements += matrix.elements
            result.append([stacks(share) for share in shares])
    return result


def exchange(
    wave: Wave, compute: Callable[[Stack], Tensor], process_group: dist.ProcessGroup
) -> Iterator[tuple[Stack, Tensor]]:
    """Compute this rank's stacks, and yield every rank's with their results, after one collective."""
    first = wave[0][0][0]
    longest = max(sum(len(stack) * stack[0].elements for stack in share) for share in wave)
    received = torch.empty(len(wave), longest, dtype=first.dtype, device=first.param.device)
    sent = torch.empty_like(received[0])
    for stack, slot in _slots(wave[dist.get_rank(process_group)], sent):
        slot.copy_(compute(stack))
    dist.all_gather(list(received), sent, group=process_group)
    for share, row in zip(wave, received, strict=True):
        yield from _slots(share, row)


def _slots(share: list[Stack], flat: Tensor) -> Iterator[tuple[Stack, Tensor]]:
    start = 0
    for stack in share:
        stop = start + len(stack) * stack[0].elements
        yield stack, flat[start:stop].view(len(stack), *stack[0].shape)
        start = stop
