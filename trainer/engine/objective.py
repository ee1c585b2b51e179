"""An objective turns the micro-batches of an update into gradients."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from trainer.engine.context import Context, Contexts
from trainer.engine.learner import Learner
from trainer.engine.metrics import is_pair
from trainer.engine.requires_grad import RequiresGrad
from trainer.loading.order import MicroBatch, Passes
from trainer.parallel.running_statistics import RunningStatistics
from trainer.parallel.strategy import Strategy
from trainer.tracking import stopwatch

Sums = list[tuple[dict[str, Any], Any]]  # one (sums, count) for each micro-batch with targets
OnSums = Callable[[Sums], object] | None


class Objective:
    """What the two objectives share. All ranks make the same number of passes, as a model may call collectives.

    A rank without samples for a pass makes it at weight zero on a filler: its last micro-batch, or else `example`.
    """

    def __init__(self, learner: Learner, strategy: Strategy, example: MicroBatch, flags: RequiresGrad) -> None:
        self._learner, self._strategy, self._example, self._flags = learner, strategy, example, flags
        self.watch: Callable[[Tensor], bool] | None = None  # is shown each loss, for as long as it returns True
        self.without_targets: Sums = []  # the last update's metrics that have a count although their loss has none
        self._statistics = RunningStatistics(learner, strategy.ranks)
        self._norm_lockstep = learner.norm_sync.new_lockstep(strategy.ranks)

    def may_be_empty(self, passes: Passes) -> bool:
        """Whether the update may turn out to have nothing to count."""
        return not any(self._learner.has_targets(batch) for batch, _ in filter(None, passes))

    def accumulate(self, passes: Passes, contexts: Contexts, loss_weight: float, on_sums: OnSums) -> Sums:
        """Adds the gradient of `loss_weight` × this rank's summed loss to the parameters, and returns its sums.

        `on_sums` gets the sums just before the last backward pass, so that their all-reduce can overlap it.
        """
        self._flags.accept()
        self.without_targets = []
        self._statistics.begin(len(passes))
        if self._norm_lockstep is not None:
            self._norm_lockstep.begin("", always_agrees=False)
        try:
            with self._learner.compiler.training_passes():
                return self._accumulate(passes, contexts, loss_weight, on_sums)
        finally:
            self._learner.norm_sync.end_passes()

    @property
    def is_compiled(self) -> bool:
        return self._learner.compiler.is_on

    def note(self) -> str | None:
        cause = self._learner.compiler.fell_back
        return cause and f"Some blocks now run uncompiled, since {cause}. TORCH_LOGS=recompiles shows more."

    def finish(self) -> None:
        """All ranks call this once their passes have succeeded."""
        self._statistics.combine()

    def _accumulate(self, passes: Passes, contexts: Contexts, loss_weight: float, on_sums: OnSums) -> Sums:
        raise NotImplementedError

    @contextlib.contextmanager
    def _counting(self, own: MicroBatch | None) -> Iterator[None]:
        """Around a pass. One without samples of its own leaves the buffers as they were."""
        restore_buffers = None if own else self._learner.saved_buffers.snapshot()
        self._learner.norm_sync.start_pass(self._norm_lockstep, has_samples=own is not None)
        yield
        if restore_buffers is not None:
            restore_buffers()
        self._statistics.record(len(own.sample_ids) if own else 0)

    def _forward(self, batch: MicroBatch, index: int, contexts: Contexts, stage: str, is_last: bool) -> Any:
        """This rank's pass number `index`."""
        ranks = self._strategy.ranks
        context = contexts.for_micro_batch(index * ranks.world_size + ranks.rank, batch.sample_ids)
        return self._call(batch.data, context, stage, is_last)

    def _call(self, batch: Any, context: Context, stage: str, is_last: bool) -> Any:
        stopwatch.begin("forward")
        result = self._learner.score(batch, context, stage, functools.partial(self._strategy.forward, is_last=is_last))
        self._flags.check()
        if self.watch is not None and stage != "encode" and not self.watch(result[0]):
            self.watch = None
        stopwatch.begin("backward")
        return result

    def _filler(self, passes: Passes) -> MicroBatch:
        return copy.deepcopy(next(filter(None, reversed(passes)), self._example))


class SumOverSamples(Objective):
    """A loss that is a sum over samples: one forward and one backward pass for each micro-batch."""

    def _accumulate(self, passes: Passes, contexts: Contexts, loss_weight: float, on_sums: OnSums) -> Sums:
        sums: Sums = []
        for index, own in enumerate(passes):
            is_last = index == len(passes) - 1
            report = on_sums if is_last else None
            has_targets = own is not None and self._learner.has_targets(own.data)
            with self._counting(own):
                loss, count, metrics = self._forward(own or self._filler(passes), index, contexts, "", is_last)
                if has_targets is None:
                    has_targets = bool(count > 0)  # if the count is a tensor, this waits for the device
                if has_targets:
                    sums.append(({**metrics, "loss": loss.detach()}, count))
                elif own is not None:
                    self.without_targets.append(({name: m for name, m in metrics.items() if is_pair(m) and m[1]}, 0))
                if is_done := self._strategy.can_backward(loss):
                    if not has_targets and self._learner.norm_sync.takes_part():
                        self._backward(loss * 0, 1.0, sums, report)  # its samples are in the other ranks' statistics
                    else:
                        self._backward(loss, loss_weight if has_targets else 0.0, sums, report)
            if not is_done:  # a task may skip the model where nothing counts
                with self._counting(None):
                    loss, _, _ = self._forward(copy.deepcopy(self._example), index, contexts, "", is_last)
                    self._backward(loss, 0.0, sums, report)
        return sums

    def _backward(self, loss: Tensor, weight: float, sums: Sums, report: OnSums) -> None:
        self._learner.norm_sync.end_forward()
        if report is not None:
            report(sums)
        self._strategy.backward(loss, weight)
