"""The passes of an update over sharded parameters."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.errors import UsageError
from trainer.hardware.parallel import Parallel, leaves
from trainer.optim.shards import is_sharded


class Sharded(Parallel):
    """All ranks make every pass together, and its gradients are summed into the shards at once.

    It trains the parameters that require gradients when it is made. `layout` is a `ShardedLayout`.
    """

    OUTSIDE_FORWARD = (
        "A sharded block's weights are whole only inside that block's own forward, and they are used elsewhere. "
        "Call the block itself, or leave it out of hardware.shard_modules."
    )
    is_in_lockstep = True

    def __init__(self, module: nn.Module, layout: Any) -> None:
        super().__init__(module, layout.ranks)
        self._layout, self._lockstep = layout, layout.lockstep
        self._trained = [p for p in module.parameters() if p.requires_grad]
        self._replicated = [p for p in self._trained if not is_sharded(p)]
        self._end_of_forward = self._lockstep.step("end a forward pass")
        self._end_of_passes = self._lockstep.step("end its passes")
        self._reached: set[Tensor] = set()  # by any pass of this update, on any rank
        self._counted: set[Tensor] = set()  # by one that had targets
        self._is_first = True

    def forward(self, *inputs: Any, is_last: bool) -> Any:
        self._layout.keeps_changes = self._is_first  # a layer may set itself up from its first batch
        try:
            return self._layout.call(self._module, *inputs)
        finally:
            self._layout.keeps_changes = False

    def backward(self, loss: Tensor, weight: float) -> None:
        self._agree_on_gradients(leaves(loss), counts=bool(weight))
        if not loss.requires_grad:
            self._layout.root.reshard()
            return
        kept = {} if weight else {p: p.grad for p in self._replicated}
        for p in kept:
            p.grad = None
        self._lockstep.is_muted = not weight
        (loss * weight).backward()
        for p, grad in kept.items():
            p.grad = grad

    def _agree_on_gradients(self, reached: set[Tensor], counts: bool) -> None:
        """FSDP sends only the gradients that a rank has. So a parameter that only others have used gets zeros."""
        if any(map(is_sharded, reached)):
            raise UsageError(self.OUTSIDE_FORWARD)
        self._end_of_forward()
        whole = [self._layout.gathered.get(p, p) for p in self._trained]
        uses = self._lockstep.maximum([(1 + counts) * (p in reached) for p in whole])
        for p, gathered, use in zip(self._trained, whole, uses, strict=True):
            if use and gathered is not p and gathered not in reached:
                gathered.grad = torch.zeros(p.shape, dtype=p.dtype, device=p.device)
            if use:
                (self._counted if use == 2 else self._reached).add(p)

    def finish(self) -> None:
        for p in self._reached - self._counted:
            p.grad = None
        self._reached, self._counted, self._is_first = set(), set(), False
        if self._replicated:
            has_gradient = self._lockstep.maximum([p.grad is not None for p in self._replicated])
            for p, is_used in zip(self._replicated, has_gradient, strict=True):
                if is_used:
                    p.grad = torch.zeros_like(p) if p.grad is None else p.grad / self._ranks.size
                    dist.all_reduce(p.grad)

    def has_failed_anywhere(self, failed_here: bool) -> bool:
        if not self._lockstep.has_failed:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._end_of_passes(failed_here)
        has_failed, self._lockstep.has_failed = bool(self._lockstep.has_failed), False
        if has_failed:
            self._layout.root.reset_iter_state()
            for gathered in self._layout.gathered.values():
                gathered.grad = None
            self._reached, self._counted = set(), set()
        return has_failed
