"""Sums the gradients over the ranks, once per update, while the last backward pass is still running.

This takes the place of DistributedDataParallel, which regroups its buckets after the first update (so a
resumed run would add in another order) and needs a backward pass from every rank (an empty one has none).
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.errors import RunError

BUCKET_BYTES = 25 * 2**20


class _Bucket:
    def __init__(self, parameters: list[Tensor], dtype: torch.dtype | None) -> None:
        self.parameters = parameters
        sizes = [p.numel() for p in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes), dtype=dtype)
        # With each parameter's own strides: fused optimizers need a channels_last gradient for such a weight.
        self.views = [
            part.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for part, p in zip(self.flat.split(sizes), parameters, strict=True)
        ]
        self.arrived: set[int] = set()
        self.work: Any = None

    def send(self) -> None:
        present = [(view, p.grad) for view, p in zip(self.views, self.parameters, strict=True) if p.grad is not None]
        if len(present) < len(self.views):
            self.flat.zero_()
        if present:
            torch._foreach_copy_([view for view, _ in present], [grad for _, grad in present])
        self.work = dist.all_reduce(self.flat, async_op=True)


class GradientSum:
    def __init__(self, parameters: Sequence[Tensor], dtype: torch.dtype | None, overlap: bool) -> None:
        self.parameters, self.overlap = parameters, overlap
        groups: list[list[Tensor]] = []
        size = 0
        for p in reversed(parameters):  # about the order in which backward finishes them
            if not groups or size >= BUCKET_BYTES or p.dtype != groups[-1][0].dtype:
                groups.append([])
                size = 0
            groups[-1].append(p)
            size += p.nbytes
        self._buckets = [_Bucket(group, dtype) for group in groups]
        self._bucket_of = {id(p): bucket for bucket in self._buckets for p in bucket.parameters}
        self._sent = 0
        self._last_pass = False
        watched = parameters if overlap and len(groups) > 1 else []
        self._hooks = [p.register_post_accumulate_grad_hook(self._on_gradient) for p in watched]

    def before_last_pass(self) -> None:
        self._last_pass = True

    def _on_gradient(self, parameter: Tensor) -> None:
        if not self._last_pass:
            return
        bucket = self._bucket_of[id(parameter)]
        if bucket.work is not None:
            raise RunError(
                "A parameter got a second gradient after its first had been sent to the other ranks. "
                "With activation checkpointing, pass use_reentrant=False."
            )
        bucket.arrived.add(id(parameter))
        # In a fixed order, which is all that ranks with different graphs have in common.
        for bucket in self._buckets[self._sent :]:
            if len(bucket.arrived) < len(bucket.parameters):
                break
            bucket.send()
            self._sent += 1

    @torch.no_grad()
    def send_rest(self) -> list[int]:
        """Returns, for each parameter, whether this rank has a gradient for it."""
        for bucket in self._buckets[self._sent :]:
            bucket.send()
        self._sent, self._last_pass = 0, False
        return [int(p.grad is not None) for p in self.parameters]

    def receive(self, used: Sequence[int]) -> None:
        """A parameter that no rank `used` keeps no gradient, as it would on one rank."""
        wanted = {id(p) for p, is_used in zip(self.parameters, used, strict=True) if is_used}
        for bucket in self._buckets:
            bucket.work.wait()
            bucket.work = None
            bucket.arrived.clear()
            for p, view in zip(bucket.parameters, bucket.views, strict=True):
                p.grad = view.to(p.dtype) if id(p) in wanted else None

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for bucket in self._buckets:
            bucket.work = None
