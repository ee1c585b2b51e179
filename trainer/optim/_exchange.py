"""How ranks share out Newton-Schulz: each matrix has one owner, which orthogonalises it for all.

Among the ranks that hold a matrix's rows, one all-to-all brings the rows to the owner and another takes the result
back, as in microsoft/dion and torchtitan. Replicas own different matrices, and then gather each other's results.
"""

from collections.abc import Callable, Iterable
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.optim._stacks import Stack, Wave
from trainer.optim.shards import rank, size

Fill = Callable[[Stack, Tensor], None]  # writes this rank's rows of a stack's directions into an fp32 tensor
Orthogonalise = Callable[[Stack, Tensor], Tensor]  # takes whole directions, which it may overwrite


def updates(wave: Wave, fill: Fill, orthogonalise: Orthogonalise) -> list[tuple[Stack, Tensor]]:
    """Returns each stack of the wave with this rank's rows of its result, (B, rows here, columns)."""
    first = wave[0][0][0]
    replicas, shards = first.ranks.replicas, first.ranks.shards
    width, shard, device = size(shards), rank(shards), first.param.device
    by_replica = [wave[start : start + width] for start in range(0, len(wave), width)]
    ours = by_replica[rank(replicas)]

    def whole(stack: Stack) -> Tensor:
        directions = torch.empty(len(stack), *stack[0].shape, dtype=torch.float32, device=device)
        fill(stack, directions)
        return orthogonalise(stack, directions)

    if not replicas and not shards:
        return [(stack, whole(stack)) for stack in ours[0]]
    longest = max(_elements(chain(*shares), shard) for shares in by_replica)
    results = torch.empty(longest, dtype=first.dtype, device=device)
    if shards:
        _through_owners(ours, fill, orthogonalise, shards, out=results)
    else:
        for stack, slot in _slots(ours[0], shard, results):
            slot.copy_(whole(stack))
    gathered = [results]
    if replicas:
        gathered = list(results.new_empty(len(by_replica), longest))
        dist.all_gather(gathered, results, group=replicas)
    return [
        pair for shares, flat in zip(by_replica, gathered, strict=True) for pair in _slots(chain(*shares), shard, flat)
    ]


def _through_owners(
    shares: list[list[Stack]], fill: Fill, orthogonalise: Orthogonalise, shards: dist.ProcessGroup, out: Tensor
) -> None:
    """Writes this rank's rows of the results of all shares into the start of the flat tensor `out`."""
    shard = shards.rank()
    owned = shares[shard]
    to_owners = [_elements(share, shard) for share in shares]
    from_holders = [_elements(owned, holder) for holder in range(len(shares))]

    sent = out.new_empty(sum(to_owners), dtype=torch.float32)  # as on one process, the norm is taken in fp32
    for stack, slot in _slots(chain(*shares), shard, sent):
        fill(stack, slot)
    received = sent.new_empty(sum(from_holders))
    dist.all_to_all_single(received, sent, from_holders, to_owners, group=shards)
    del sent

    def pieces(flat: Tensor) -> Iterable[tuple[Tensor, ...]]:
        """For each owned stack, every holder's rows."""
        parts = enumerate(flat.split(from_holders))
        return zip(*([slot for _, slot in _slots(owned, holder, part)] for holder, part in parts), strict=True)

    results = received if out.dtype == received.dtype else out.new_empty(len(received))
    for stack, sources, targets in zip(owned, pieces(received), pieces(results), strict=True):
        result = orthogonalise(stack, torch.cat(sources, dim=1))  # (B, rows, columns)
        torch._foreach_copy_(targets, result.split([target.shape[1] for target in targets], dim=1))
    dist.all_to_all_single(out[: sum(to_owners)], results, to_owners, from_holders, group=shards)


def _elements(stacks: Iterable[Stack], shard: int) -> int:
    return sum(len(stack) * len(stack[0].rows_on(shard)) * stack[0].shape[1] for stack in stacks)


def _slots(stacks: Iterable[Stack], shard: int, flat: Tensor) -> list[tuple[Stack, Tensor]]:
    """Cuts a flat tensor into one shard's rows of each stack."""
    slots, start = [], 0
    for stack in stacks:
        stop = start + _elements([stack], shard)
        slots.append((stack, flat[start:stop].view(len(stack), len(stack[0].rows_on(shard)), stack[0].shape[1])))
        start = stop
    return slots
