"""An objective turns the micro-batches of an update into gradients."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from trainer.engine.context import Context
from trainer.engine.learner import Learner, Scores
from trainer.engine.requires_grad import RequiresGrad
from trainer.loading.order import MicroBatch
from trainer.parallel.strategy import Strategy
from trainer.tracking import stopwatch

NewContext = Callable[[np.ndarray], Context]  # for the sample ids of a micro-batch
Sums = list[tuple[dict[str, Any], Any]]  # one (sums, count) for each micro-batch with targets


class Objective(Protocol):
    def may_be_empty(self, micro_batches: Sequence[MicroBatch]) -> bool:
        """Whether the update may turn out to have nothing to count."""

    def accumulate(
        self,
        micro_batches: Sequence[MicroBatch],
        new_context: NewContext,
        loss_weight: float,
        on_sums: Callable[[Sums], object] | None,
    ) -> Sums:
        """Adds the gradient of `loss_weight` × this rank's summed loss to the parameters, and returns its sums.

        With `on_sums`, the all-reduces may overlap the last backward pass: it gets the sums just before that pass.
        Without, they must wait, as the update may be started again.
        """


class SumOverSamples:
    """A loss that is a sum over samples: one forward and one backward pass for each micro-batch."""

    def __init__(self, learner: Learner, strategy: Strategy, filler: MicroBatch, flags: RequiresGrad) -> None:
        """A rank that has to make a pass without samples of its own makes it on `filler`, at weight zero."""
        self._learner, self._strategy, self._filler, self._flags = learner, strategy, filler, flags

    def may_be_empty(self, micro_batches: Sequence[MicroBatch]) -> bool:
        return not any(self._learner.has_targets(batch) for batch, _ in micro_batches)

    def accumulate(
        self,
        micro_batches: Sequence[MicroBatch],
        new_context: NewContext,
        loss_weight: float,
        on_sums: Callable[[Sums], object] | None,
    ) -> Sums:
        sums: Sums = []
        passes = self._strategy.num_passes(len(micro_batches))
        for number, (batch, sample_ids) in enumerate(micro_batches, 1):
            is_last = number == passes and on_sums is not None
            has_targets = self._learner.has_targets(batch)
            loss, count, metrics = self._forward(batch, new_context(sample_ids), is_last)
            if has_targets is None:
                has_targets = bool(count > 0)  # if the count is a tensor, this waits for the device
            if has_targets:
                sums.append(({**metrics, "loss": loss.detach()}, count))
            if is_last and on_sums is not None:
                on_sums(sums)
            if self._strategy.can_backward(loss):
                self._strategy.backward(loss, loss_weight if has_targets else 0.0)
            else:  # a task may skip the model where nothing counts
                self._filler_pass(new_context)
        for _ in range(passes - len(micro_batches)):
            self._filler_pass(new_context)
        return sums

    def _forward(self, batch: Any, context: Context, is_last: bool) -> Scores:
        stopwatch.begin("forward")
        if self._strategy.hardware.compile:
            context.prepare_to_compile()
        scores = self._learner.score(batch, context, self._strategy.forward, is_last=is_last)
        self._flags.check()
        stopwatch.begin("backward")
        return scores

    def _filler_pass(self, new_context: NewContext) -> None:
        batch, sample_ids = self._filler
        restore_buffers = self._learner.saved_buffers.snapshot()
        loss, _, _ = self._forward(copy.deepcopy(batch), new_context(sample_ids), is_last=False)
        self._strategy.backward(loss, 0.0)
        restore_buffers()
