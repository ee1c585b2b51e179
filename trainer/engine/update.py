"""One optimizer step: accumulate, exchange, normalise, clip, step.

Every device runs this same code. Nothing in it reads a value back from the device, but for fp16's overflow check and
the count of a task that cannot tell beforehand whether it has any.
"""

import copy
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from trainer.config.schema import Config
from trainer.data.order import MicroBatch
from trainer.engine import stopwatch
from trainer.engine.context import Context
from trainer.engine.learner import Learner, Scores
from trainer.errors import RunError
from trainer.hardware.loss_scale import LossScale
from trainer.hardware.parallel import Parallel

NewContext = Callable[[np.ndarray], Context]  # for the places of a micro-batch
Exchange = tuple[Callable[[], list[int]], Callable[[], Sequence[Any]]]  # wait for the decisions, and for the sums


@dataclass(slots=True)
class Update:
    """An update in the making, and what came of it."""

    weight: float  # of each pass's loss
    undo: Callable[[], None] | None = None  # puts the buffers back
    exchange: Exchange | None = None
    stop: int = 0  # the ranks' common answer to the request to stop
    skipped: str | None = None  # the reason
    scaled_norm: tuple[Any, Any] = (0.0, 1.0)  # the gradient's norm before clipping, times a scale; that scale
    scores: list[tuple[dict[str, Any], Any]] = field(default_factory=list)  # this rank's sums and their count

    def grad_norm(self) -> Any:
        return self.scaled_norm[0] / self.scaled_norm[1]


class Updater:
    """Makes the updates of one optimizer, so that they do not depend on how the batch is split."""

    def __init__(
        self,
        config: Config,
        learner: Learner,
        parallel: Parallel,
        optimizer: Optimizer,
        filler: MicroBatch,
        count: float,
    ) -> None:
        """`count` is about what the task counts in one effective batch.

        A rank that has to make a pass without samples of its own makes it on `filler`, at weight zero.
        """
        self._learner, self.parallel, self._optimizer, self._filler = learner, parallel, optimizer, filler
        self._layout, self._ranks = learner.layout, learner.layout.ranks
        self._clip, self._allows_unused = config.train.clip_grad_norm, config.hardware.find_unused_parameters
        self._is_compiled = config.hardware.compile
        self._names = {p: names[0] for p, names in learner.parameter_names().items() if p.requires_grad}
        # The true count is known only after the last pass. Dividing by a guess keeps 16-bit gradients in range.
        self._expected_count = count
        self.loss_scale = LossScale.of(config.hardware.loss_scale) if learner.device.precision == "fp16" else None
        # Zero times every loss and gradient norm: NaN once one of them has not been finite.
        self._health = torch.zeros((), device=learner.device.torch)

    def accumulate(
        self, micro_batches: Sequence[MicroBatch], new_context: NewContext, stop_request: Callable[[], int] | None
    ) -> Update:
        """Makes an update's passes. Without a `stop_request` nothing is exchanged yet, so they can be redone."""
        learner, parallel = self._learner, self.parallel
        for p in self._names:
            p.grad = None
        update = Update((self.loss_scale.value if self.loss_scale else 1.0) / self._expected_count)
        known = [learner.has_targets(batch) for batch, _ in micro_batches]
        update.undo = learner.saved_buffers.remember() if self.loss_scale or not any(known) else None
        passes = self._ranks.maximum([len(known)])[0] if parallel.is_in_lockstep else len(known)

        for index, ((batch, places), counts) in enumerate(zip(micro_batches, known, strict=True), 1):
            is_last = index == len(known) and stop_request is not None and not parallel.is_in_lockstep
            loss, count, metrics = self._forward(batch, new_context(places), is_last)
            if counts := bool(count > 0) if counts is None else counts:
                update.scores.append(({**metrics, "loss": loss.detach()}, count))
            if is_last and stop_request is not None:
                update.exchange = self._start_exchange(update, stop_request())
            if parallel.is_in_lockstep and not loss.requires_grad:  # a task may skip the model where nothing counts
                self._fill_in(new_context)
            else:
                parallel.backward(loss, update.weight if counts else 0.0)
        for _ in range(passes - len(known)):
            self._fill_in(new_context)
        return update

    def _forward(self, batch: Any, context: Context, is_last: bool) -> Scores:
        stopwatch.begin("forward")
        if self._is_compiled:
            context._prepare_to_compile()
        scores = self._learner.score(batch, context, self.parallel.forward, is_last=is_last)
        stopwatch.begin("backward")
        return scores

    def _fill_in(self, new_context: NewContext) -> None:
        (batch, places), undo = self._filler, self._learner.saved_buffers.remember()
        self.parallel.backward(self._forward(copy.deepcopy(batch), new_context(places), is_last=False)[0], 0.0)
        undo()

    def step(self, update: Update, stop_request: Callable[[], int]) -> None:
        """Completes an update whose passes are made."""
        stopwatch.begin("exchange")
        decisions, totals = update.exchange or self._start_exchange(update, stop_request())
        self.parallel.finish()
        loss_sum, count = totals()
        stopwatch.begin("optimizer")
        if not (update.scores or decisions()[1]):  # only a rank with nothing to count has to ask the others first
            update.skipped = "the batch had no targets to count"
        elif not self._normalise_and_clip(update, loss_sum, count * (update.weight / self._ranks.size)):
            update.skipped = "the gradients overflowed in fp16"
        else:
            self._optimizer.step()
        if update.skipped and update.undo is not None:
            update.undo()
        update.stop = decisions()[0]

    def _start_exchange(self, update: Update, stop: int) -> Exchange:
        """Both answers travel while the last backward pass runs."""
        losses, counts = [sums["loss"] for sums, _ in update.scores], [count for _, count in update.scores]
        totals = [functools.reduce(operator.add, values or [0.0]) for values in (losses, counts)]
        return self._ranks.start_maximum([stop, bool(update.scores)]), self.parallel.start_sums(totals)

    def _normalise_and_clip(self, update: Update, loss_sum: Any, scale: Any) -> bool:
        """Turns `scale` times the gradient of the mean loss into that gradient, clipped. False if fp16 overflowed."""
        grads = [grad for p in self._names if (grad := p.grad) is not None]
        if not grads or (not self._allows_unused and len(grads) < len(self._names)):
            unused = next(name for p, name in self._names.items() if p.grad is None)
            raise RunError(
                f"{unused} got no gradient. Make the loss depend on it, freeze it, "
                "or set hardware.find_unused_parameters=true."
            )
        norm, grads = self._layout.norm(grads), self._layout.local(grads)
        update.scaled_norm = norm, scale
        # scale × max(1, (the true norm + 1e-6) / clip). With or without a clip, it is not finite if the norm is not.
        divisor = torch.add(norm, scale, alpha=1e-6).float().div_(self._clip or math.inf).clamp_(min=scale)
        if self.loss_scale is not None:
            is_finite = bool((divisor + loss_sum).isfinite())
            self.loss_scale.adapt(overflowed=not is_finite)
            if not is_finite:
                return False
        self._health.addcmul_(divisor, loss_sum, value=0)
        torch._foreach_div_(grads, divisor)
        if self.loss_scale is None:
            for grad in grads:  # keeps NaN from the weights until `check_finite`; torch has no foreach call for it
                grad.nan_to_num_(0.0, 0.0, 0.0)
        return True

    def check_finite(self) -> None:
        """Fails the run if a loss or a gradient has not been finite. Waits for the device."""
        if not self._health.isfinite():
            raise RunError(
                "The run diverged: the loss or its gradient is not finite (NaN or infinity). "
                "Lower the learning rate, lengthen the warm-up, or check the data."
            )
