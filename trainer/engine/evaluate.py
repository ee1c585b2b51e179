"""Evaluation: every sample of a set once, on any number of ranks."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer.config.plan import Plan
from trainer.config.schema import Config
from trainer.data.order import MicroBatch
from trainer.data.seeding import derive, seed_all
from trainer.engine.collect import Collector, Rows, build_metrics, finalizes_rows, needs_rows
from trainer.engine.context import Context
from trainer.engine.data import HeldOut
from trainer.engine.ema import Ema
from trainer.engine.failure import Failures
from trainer.engine.learner import Learner
from trainer.engine.means import Means, by_parts, means_of, merged
from trainer.engine.probe import Probe
from trainer.errors import UsageError
from trainer.hardware.ranks import Ranks


@dataclass
class Evaluation:
    metrics: dict[str, float] = field(default_factory=dict)
    predictions: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # by set; on rank 0, if they are wanted


class Evaluator:
    """Runs the task over held-out sets, with the raw weights and with the EMA's.

    The ranks take a set's batches in turn, so the batches are those of one process. Sums are added up at the end.
    Collected rows go to rank 0 batch by batch, so that any metric sees them all, in order.
    """

    def __init__(self, config: Config, plan: Plan, learner: Learner, ranks: Ranks, probe: Probe) -> None:
        self._learner, self._ranks, self._seed, self._max_steps = learner, ranks, config.seed, plan.max_steps
        typed = None if config.train.batch_size == "auto" else config.train.batch_size
        self.batch_size = config.eval.batch_size or typed or plan.batch.micro
        is_tried = probe.collected is not None
        self._metrics = build_metrics(
            config.eval.metrics if is_tried else {}, probe.collected or {}, learner.device.torch
        )
        self._finalize: Any = getattr(learner.task, "finalize", lambda means: None)
        self.finalizes_rows = finalizes_rows(learner.task)
        self._is_collecting = needs_rows(config, learner.task)
        self._predicts = config.eval.predictions
        if self._predicts and probe.collected == {}:
            raise UsageError("eval.predictions has nothing to write. Call context.collect(...) in the task.")
        shapes = {name: torch.as_tensor(value).squeeze().shape for name, value in {"loss": 0, **probe.metrics}.items()}
        means = {name: torch.full(shape, 0.5) if shape else 0.5 for name, shape in shapes.items()}
        derived = {} if self.finalizes_rows or not is_tried else self._finalize(dict(means)) or {}
        self.names = [*by_parts({**means, **derived}), *self._metrics]  # as far as they can be known beforehand

    def __call__(
        self, sets: Sequence[HeldOut], ema: Ema | None, step: int, stop_request: Callable[[], int]
    ) -> Evaluation | None:
        """Returns None if the run was asked to stop meanwhile."""
        evaluation = Evaluation()
        self._learner.eval()
        try:
            for averaged in (None, ema) if ema else (None,):
                with averaged.swapped_in() if averaged else contextlib.nullcontext():
                    for held_out in sets:
                        if (result := self._evaluate(held_out, step, stop_request)) is None:
                            return None
                        evaluation.metrics |= by_parts(result[0], held_out.prefix(ema=bool(averaged)))
                        if self._predicts:
                            evaluation.predictions[held_out.name + ("_ema" if averaged else "")] = result[1]
        finally:
            self._learner.train()
        return evaluation

    @torch.no_grad()
    def _evaluate(
        self, held_out: HeldOut, step: int, stop_request: Callable[[], int]
    ) -> tuple[dict[str, float], dict[str, Tensor]] | None:
        ranks, device, sums, failures = self._ranks, self._learner.device.torch, Means(), Failures(self._ranks)
        collector = Collector(self._metrics, self._predicts or self.finalizes_rows, device)
        what = f"A metric over the whole {held_out.name} set"
        seed_all(derive("evaluation", ranks.rank), device)  # the same at every evaluation, for a task that draws
        scored = self._score(held_out.batches(self.batch_size), step, sums, stop_request)
        if self._is_collecting:
            for rows in self._in_order(scored):
                if not failures:
                    with failures.catching(what):
                        collector.add(rows)
        else:
            with self._learner.layout.reading():
                collections.deque(scored, maxlen=0)
        stops, states = zip(*ranks.gather((stop_request(), sums.state_dict())), strict=True)
        if any(stops):
            return None

        means, whole, results = means_of(merged(states)), {}, {}
        if not self.finalizes_rows:
            means |= self._finalize(dict(means)) or {}
        if self._is_collecting:
            if ranks.rank == 0 and not failures:
                with failures.catching(what):
                    whole = collector.whole()
                    derived = self._finalize(dict(means), dict(whole)) if self.finalizes_rows else None
                    results = by_parts({**(derived or {}), **collector.compute()})
            failures.raise_on_all_ranks()
            results = ranks.from_first(results)
        return by_parts(means) | results, whole

    def _score(
        self, batches: Iterator[MicroBatch], step: int, sums: Means, stop_request: Callable[[], int]
    ) -> Iterator[Rows]:
        """Adds each of this rank's batches to `sums`, and yields what the task collected from it."""
        for batch, places in batches:
            if stop_request():
                return
            context = Context(step, self._max_steps, False, "main", self._seed, places, self._learner.device)
            context._is_collecting = self._is_collecting
            loss, count, metrics = self._learner.score(batch, context)
            # A task may return 0 / 0 for a batch with nothing to count.
            values = {"loss": loss} | {name: value for name, value in metrics.items() if name != "loss"}
            sums.add({name: _if_counted(value, count) for name, value in values.items()}, count)
            yield context._collected

    def _in_order(self, scored: Iterator[Rows]) -> Iterator[Rows]:
        """On rank 0 the rows of all ranks, and on the others nothing."""
        while True:
            with self._learner.layout.reading():
                rows = next(scored, None)
            if not self._ranks.maximum([rows is not None])[0]:
                return
            if rows is not None and self._ranks.size > 1:
                rows = {name: tensor.to("cpu", copy=True) for name, tensor in rows.items()}
            yield from (part for part in self._ranks.gather_on_first(rows) if part is not None)


def _if_counted(value: Any, count: Any) -> Any:
    value = value if isinstance(value, Tensor) else torch.as_tensor(value, dtype=torch.float64)
    if isinstance(count, Tensor) and count.device == value.device:
        return torch.where(count > 0, value, 0)
    return value if count > 0 else torch.zeros_like(value)
