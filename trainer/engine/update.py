"""One optimizer step: accumulate, all-reduce, normalise, clip, step.

Nothing here reads a value back from the device, except fp16's overflow check and the search for spikes.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.engine.capturable import is_declared
from trainer.engine.context import Contexts
from trainer.engine.objective import Objective, Sums
from trainer.engine.rates import DeviceRates
from trainer.engine.spikes import Spikes
from trainer.errors import RunError
from trainer.loading.order import Passes
from trainer.parallel.buffers import Buffers
from trainer.parallel.loss_scale import LossScale
from trainer.parallel.strategy import Strategy
from trainer.tracking import stopwatch

_GUARDED_UPDATES = 3
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


@dataclass(slots=True)
class _AllReduces:
    """Two all-reduces that have been started. Each method waits for its own."""

    flags: Callable[[], list[int]]
    totals: Callable[[], Sequence[Any]]  # the loss's sum and its count

    def stop_code(self) -> int:
        return self.flags()[0]

    def any_rank_has_targets(self) -> bool:
        return bool(self.flags()[1])


@dataclass(slots=True)
class Update:
    """The state and the result of one update."""

    loss_weight: float  # the factor on each micro-batch's summed loss
    restore_buffers: Callable[[], None] | None = None
    sums: Sums = field(default_factory=list)  # this rank's
    all_reduces: _AllReduces | None = None
    stop: int = 0  # the code on which the ranks agree to stop, or 0
    skipped: str | None = None  # the reason
    is_spike: bool = False
    is_stepped: bool = False  # whether the optimizer's step was made along with the passes
    note: str | None = None  # for the user
    scaled_norm: Any = 0.0  # the gradient's norm before clipping, times `scale`
    scale: Any = 1.0

    def grad_norm(self) -> Any:
        return self.scaled_norm / self.scale


@dataclass(eq=False)
class Updater:
    """Makes the updates of one optimizer, so that they do not depend on how the batch is split."""

    phase: str
    objective: Objective
    strategy: Strategy
    optimizer: Optimizer
    names: Mapping[Tensor, str]  # of the parameters that it trains
    buffers: Buffers
    clip_grad_norm: float | None
    loss_scale: LossScale | None
    spikes: Spikes | None
    # The true count is known only after the last pass. Dividing by an estimate keeps 16-bit gradients in range.
    expected_count: float

    def __post_init__(self) -> None:
        # 0 until a loss or a gradient norm is not finite, and NaN from then on.
        self._nan_flag = torch.zeros((), device=self.strategy.device.torch)
        self._steps = 0  # in this process
        is_capturable = self._nan_flag.is_cuda and is_declared(self.optimizer, "step")
        self.rates = DeviceRates(self.optimizer, self._nan_flag.device) if is_capturable else None

    def accumulate(self, passes: Passes, contexts: Contexts, stop_request: Callable[[], int] | None) -> Update:
        """Makes an update's passes. Without a `stop_request` nothing is all-reduced yet, so they can be redone."""
        self.strategy.begin(self.phase, may_be_redone=stop_request is None)
        for p in self.names:
            p.grad = None
        update = Update((self.loss_scale.value if self.loss_scale else 1.0) / self.expected_count)
        if self.loss_scale or self.spikes or self.objective.may_be_empty(passes):  # it may be skipped
            update.restore_buffers = self.buffers.snapshot()
        on_sums = None
        if stop_request is not None and self.strategy.allows_overlap:
            on_sums = functools.partial(self._start_all_reduces, update, stop_request)
        with self._guarded():
            update.sums = self.objective.accumulate(passes, contexts, update.loss_weight, on_sums)
        update.note = self.objective.note()
        return update

    def step(self, update: Update, stop_request: Callable[[], int]) -> None:
        """Completes an update whose passes are made."""
        stopwatch.begin("exchange")
        reduced = update.all_reduces or self._start_all_reduces(update, stop_request, update.sums)
        self.strategy.finish()
        self.objective.finish()
        loss_sum, count = reduced.totals()
        stopwatch.begin("optimizer")
        scale = count * (update.loss_weight / self.strategy.ranks.world_size)
        if not (update.sums or reduced.any_rank_has_targets()):  # only a rank with nothing to count has to wait
            update.skipped = "the batch had no targets to count"
        else:
            self._normalise_and_clip(update, loss_sum, count, scale)
        if not update.skipped:
            with self.rates.swapped_in() if self.rates else contextlib.nullcontext(), self._guarded():
                self.optimizer.step()
            self._steps += 1
        if update.skipped and update.restore_buffers is not None:
            update.restore_buffers()
        update.stop = reduced.stop_code()

    def _guarded(self) -> contextlib.AbstractContextManager[Any]:
        """Only the first updates pay for the guard. Compiled blocks have had it in their check."""
        is_guarded = self._steps < _GUARDED_UPDATES and not self.objective.is_compiled
        return self.strategy.forbid_partial_reads() if is_guarded else contextlib.nullcontext()

    def _start_all_reduces(self, update: Update, stop_request: Callable[[], int], sums: Sums) -> _AllReduces:
        """Starts the all-reduces of the stop flag and the loss totals, to overlap the last backward pass."""
        losses, counts = [values["loss"] for values, _ in sums], [count for _, count in sums]
        totals = [functools.reduce(operator.add, values or [0.0]) for values in (losses, counts)]
        flags = self.strategy.ranks.start_all_reduce_max([stop_request(), bool(sums)])
        update.all_reduces = _AllReduces(flags, self.strategy.start_all_reduce(totals))
        return update.all_reduces

    def _normalise_and_clip(self, update: Update, loss_sum: Any, count: Any, scale: Any) -> None:
        """Turns `scale` times the gradient of the mean loss into that gradient, clipped. Or skips the update."""
        grads = [grad for p in self.names if (grad := p.grad) is not None]
        unused = (name for p, name in self.names.items() if p.grad is None and p.requires_grad)
        if not (grads and self.strategy.hardware.find_unused_parameters) and (name := next(unused, None)):
            raise RunError(
                f"{name} got no gradient. Make the loss depend on it, freeze it, "
                "or set hardware.find_unused_parameters=true."
            )
        norm, grads = self.strategy.norm(grads), self.strategy.local_shards(grads)
        update.scaled_norm, update.scale = norm, scale
        # scale × max(1, (the true norm + 1e-6) / clip). With or without a clip, it is not finite if the norm is not.
        divisor = torch.add(norm, scale, alpha=1e-6).float().div_(self.clip_grad_norm or math.inf).clamp_(min=scale)
        if self.loss_scale is not None:
            is_finite = bool((divisor + loss_sum).isfinite())
            self.loss_scale.adapt(overflowed=not is_finite)
            update.skipped = None if is_finite else "the gradients overflowed in fp16"
        if self.spikes is not None and not update.skipped:
            update.skipped = self.spikes.judge(*torch.stack([loss_sum / count, (norm / scale).to(loss_sum)]).tolist())
            update.is_spike = bool(update.skipped)
        if update.skipped:
            return
        self._nan_flag.addcmul_(divisor, loss_sum, value=0)
        torch._foreach_div_(grads, divisor)
        if self.loss_scale is None:
            _zero_unless(grads, divisor < math.inf)  # keeps NaN from the weights until `check_finite`

    def check_finite(self) -> None:
        """Fails the run if a loss or a gradient has not been finite. Waits for the device."""
        if not self._nan_flag.isfinite():
            raise RunError(
                "The run diverged: the loss or its gradient is not finite (NaN or infinity). "
                "Lower the learning rate, lengthen the warm-up, or check the data."
            )


def _zero_unless(tensors: Sequence[Tensor], condition: Tensor) -> None:
    """In one call for all. Their bits are multiplied as integers, since NaN times zero is NaN."""
    by_size: dict[int, list[Tensor]] = {}
    for tensor in (torch.view_as_real(t) if t.is_complex() else t for t in tensors):
        by_size.setdefault(tensor.itemsize, []).append(tensor.view(_INTEGERS[tensor.itemsize]))
    for size, bits in by_size.items():
        torch._foreach_mul_(bits, condition.to(_INTEGERS[size]))
