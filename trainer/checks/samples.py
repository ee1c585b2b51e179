"""Calls a task on a few real samples, in any order and number, with all else kept equal."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.checks.noise import SameNoise, steady_layers
from trainer.checks.passes import Failed, Values, gradients, on_all_ranks
from trainer.engine.context import Context
from trainer.engine.metrics import is_pair
from trainer.engine.no_trace import leaving_no_trace, remembered, unsaved_modules
from trainer.engine.phase import Phase, train_only
from trainer.engine.state import TrainState
from trainer.loading.order import MicroBatch
from trainer.loading.seeding import derive, seed_all
from trainer.nested import layout_of, map_tensors
from trainer.parallel.device import using_tf32

_ELEMENTS = 4096  # that are kept of each gradient, so that no copy of it has to fit


class Sums(NamedTuple):
    """What the task has returned for one batch. All but the gradients are rank 0's."""

    loss: float
    terms: float  # its count
    metrics: dict[str, Tensor]
    gradients: Values
    pairs: tuple[str, ...] = ()  # the names of the metrics that have a count of their own

    def values(self) -> Values:
        return {"the loss": torch.tensor(self.loss), **self.gradients}


@contextlib.contextmanager
def calling(state: TrainState, phase: Phase, training: bool) -> Iterator["Samples"]:
    """Afterwards the run is as it was. All ranks call this, and all make the same passes."""
    learner, trained = state.learner, [p for each in state.phases for p in each.parameters]
    with leaving_no_trace(learner, unsaved_modules(learner)), using_tf32(False), contextlib.ExitStack() as undo:
        undo.callback(train_only, trained, trained)
        undo.callback(learner.zero_grad)
        train_only(phase.parameters_at(max(state.progress.step, phase.start_step)), trained)
        learner.train(training).packs_rows = False
        if not (training and state.strategy.needs_autocast):
            learner.device = dataclasses.replace(learner.device, precision="fp32")
        undo.enter_context(steady_layers(learner, state.trial.changing))
        if training:
            state.strategy.begin(phase.name, may_be_redone=True)
        yield Samples(state, phase, training)
        state.strategy.discard()  # not after an error, which may be this rank's alone


class Samples:
    """`choose` takes some samples, and `of` scores any batch of those."""

    def __init__(self, state: TrainState, phase: Phase, training: bool) -> None:
        self._state, self._phase, self.training = state, phase, training
        self._size = 2 if training and state.plan.batch.micro == 1 else 4
        self._is_warm = not training or state.progress.step > 0

    @property
    def tolerance(self) -> float:
        learner = self._state.learner
        is_exact = learner.device.precision == "fp32" and all(p.element_size() > 2 for p in learner.parameters())
        return 1e-3 if is_exact else 5e-2

    def choose(self, number: int, size: int | None = None) -> tuple[list[int], Sums]:
        """Returns the rows of the set of that `number`, and their sums. Without a `size`, they have gradients too."""
        while True:
            self._rows = [8 * number + row for row in range(size or self._size)]
            self._whole, self._noise = self._batch(self._rows), SameNoise()
            try:
                if not self._is_warm:  # a layer such as ActNorm sets itself up from its first batch
                    on_all_ranks(self._state, functools.partial(self._pass, self._rows, 0, True))
                    self._is_warm = True
                self._restore = remembered(self._state.learner, set(self._state.learner.modules()))
                return self._rows, self.of(self._rows, with_gradients=size is None)
            except Failed as failure:
                if failure.is_out_of_memory and self._size > 2:
                    self._size = 2
                elif self._state.learner.device != self._state.strategy.device:  # some models need autocast
                    self._state.learner.device = self._state.strategy.device
                else:
                    raise

    def of(self, rows: Sequence[int], seed: int = 0, with_gradients: bool = False) -> Sums:
        with_gradients = with_gradients and self.training
        try:
            sums = on_all_ranks(self._state, functools.partial(self._pass, rows, seed, with_gradients), with_gradients)
        finally:
            self._restore()
        return self._state.ranks.broadcast(sums._replace(gradients={}))._replace(gradients=sums.gradients)

    def _pass(self, rows: Sequence[int], seed: int, with_gradients: bool) -> Sums:
        state, learner, (batch, ids) = self._state, self._state.learner, self._cut(rows)
        facts = (state.progress.step, state.plan.max_steps, self.training, self._phase.name, state.config.seed)
        forward = functools.partial(state.strategy.forward, is_last=False) if with_gradients else None
        stage = learner.micro_batch_stage if with_gradients else ""
        learner.zero_grad()
        seed_all(derive("sums", seed), learner.device.torch)
        inference = contextlib.nullcontext() if with_gradients else state.strategy.inference()
        with inference, torch.set_grad_enabled(with_gradients), self._noise.for_samples(rows):
            loss, *rest = learner.score(batch, Context(*facts, ids, learner.device), stage, forward)
        if stage:  # the loss of a whole batch may couple samples, but not their rows
            loss, rest = loss + sum(part.float().sin().sum() for part in rest[0].values()), [len(rows), {}]
        if with_gradients:
            state.strategy.backward(loss, float(rest[0] > 0))
        if not rest[0]:  # the loss may be 0 / 0
            return Sums(0.0, 0.0, {}, {})
        metrics = {name: torch.as_tensor(value).cpu() for name, value in rest[1].items() if not is_pair(value)}
        own = gradients(state, self._phase) if with_gradients else {}
        kept = {name: part.flatten()[:: part.numel() // _ELEMENTS | 1].clone() for name, part in own.items()}
        return Sums(float(loss.detach()), float(rest[0]), metrics, kept, tuple(rest[1].keys() - metrics))

    def _batch(self, rows: Sequence[int]) -> MicroBatch:
        seed_all(derive("sums"))  # for a stream's collate function
        return self._state.data.trial_batch(rows, 8, 0)

    def _cut(self, rows: Sequence[int]) -> MicroBatch:
        """The batch of these rows, with the padding and the mixing that they have among all the chosen ones."""
        part, places = self._batch(rows), np.searchsorted(self._rows, rows).tolist()
        own, of_whole = layout_of(part.data)[0], layout_of(self._whole.data)[0]
        pairs = zip(own, of_whole, strict=True) if len(own) == len(of_whole) else ()
        taken = {a: b[places] for a, b in pairs if (a.shape[:1], b.shape[:1]) == ((len(rows),), (len(self._rows),))}
        return part._replace(data=map_tensors(part.data, lambda tensor: taken.get(tensor, tensor)))
