"""Evaluation: every sample of a set once, on any number of ranks."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.engine.averaging import Ema
from trainer.engine.context import MAIN, ROLLOUT, Context, Contexts
from trainer.engine.learner import Learner, Scores
from trainer.engine.metrics import (
    Collector,
    Means,
    Rows,
    as_pair,
    finalizes_rows,
    flat_numbers,
    means_of,
    merged,
    rows_on_host,
)
from trainer.engine.no_trace import in_eval_mode
from trainer.engine.whole_batch import checked_rows, joined
from trainer.loading.data import HeldOut
from trainer.loading.order import MicroBatch
from trainer.parallel.failures import ErrorOnAllRanks, Failures
from trainer.parallel.ranks import as_the_only_rank
from trainer.parallel.strategy import Strategy


@dataclass
class Evaluation:
    metrics: dict[str, float] = field(default_factory=dict)
    predictions: dict[str, dict[str, Any]] = field(default_factory=dict)  # by set; on rank 0, if they are wanted


@dataclass(eq=False)
class Evaluator:
    """Runs the task over held-out sets, with the raw weights and with the EMA's.

    The ranks take a set's batches in turn, so the batches are those of one process. Sums are added up at the end.
    Collected rows go to rank 0 batch by batch, so that any metric sees them all, in order. All ranks make the same
    number of passes, as a model may call collectives.
    """

    learner: Learner
    strategy: Strategy
    seed: int
    max_steps: int
    batch_size: int
    metrics: Mapping[str, Any]  # those of `eval.metrics`
    keeps_predictions: bool
    group_size: int | None  # the samples that are scored together, if the loss couples them
    example: MicroBatch  # for a rank that has no batch of its own to make a pass with
    rolls_out: bool = False  # whether it calls the task's `rollout`, which has no loss

    def __post_init__(self) -> None:
        self._ranks, self._guard = self.strategy.ranks, self.strategy.forbid_partial_reads()
        self._finalize: Any = getattr(self.learner.task, "finalize", lambda means: None)
        self._finalizes_rows = finalizes_rows(self.learner.task)
        self._is_collecting = bool(self.metrics) or self.keeps_predictions or self._finalizes_rows

    def keep_together(self, samples: int) -> None:
        """For a loss that couples the samples of a pass: each pass gets the same ones on any ranks."""
        if not (self.learner.is_whole_batch or self.rolls_out):
            self.batch_size = self.group_size = samples

    def __call__(
        self, sets: Sequence[HeldOut], ema: Ema | None, step: int, stop_request: Callable[[], int]
    ) -> Evaluation | None:
        """Returns None if the run was asked to stop meanwhile."""
        evaluation = Evaluation()
        guard, self._guard = self._guard, contextlib.nullcontext()  # only the first evaluation pays for it
        for averaged in (None, ema) if ema else (None,):
            with averaged.swapped_in() if averaged else contextlib.nullcontext(), in_eval_mode(self.learner), guard:
                for held_out in sets:
                    if (result := self._evaluate(held_out, step, stop_request)) is None:
                        return None
                    _check_finite(result[0].get("loss", 0), held_out, bool(averaged))
                    evaluation.metrics |= flat_numbers(result[0], held_out.prefix(ema=bool(averaged)))
                    if self.keeps_predictions:
                        evaluation.predictions[held_out.name + ("_ema" if averaged else "")] = result[1]
        return evaluation

    @torch.no_grad()
    def try_on(self, held_out: HeldOut) -> tuple[Mapping[str, Any], Rows]:
        """Scores its first samples on each rank, so that a mistake shows. Returns the metrics and what is collected."""
        contexts = self._contexts(0)
        with contextlib.closing(held_out.groups(2, 2)) as groups:  # type: ignore[type-var]
            firsts = self._ranks.all_gather(next(groups, [])[:1])
        with self.strategy.inference():
            scores, used = self._call_task(firsts[0], [] if firsts[0] else [copy.deepcopy(self.example)], contexts)
        return scores[2], _collected(used)

    def _contexts(self, step: int) -> Contexts:
        phase = ROLLOUT if self.rolls_out else MAIN
        return Contexts(step, self.max_steps, False, phase, self.seed, 0, self.learner.device, self._is_collecting)

    @torch.no_grad()
    def _evaluate(
        self, held_out: HeldOut, step: int, stop_request: Callable[[], int]
    ) -> tuple[dict[str, float], dict[str, Any]] | None:
        ranks, device, sums, failures = self._ranks, self.learner.device.torch, Means(), Failures(self._ranks)
        keeps_rows, padding = (
            self.keeps_predictions or self._finalizes_rows,
            getattr(self.learner.task, "collected_padding", {}),
        )
        collector = Collector(self.metrics, keeps_rows, device, padding)
        what = f"A metric over the whole {held_out.name} set"
        groups = held_out.groups(self.group_size or self.batch_size, self.batch_size)
        for rows in self._score(groups, self._contexts(step), sums, stop_request):
            if not failures:
                with failures.catching(what):
                    collector.add(rows)
        stops, states = zip(*ranks.all_gather((stop_request(), sums.state_dict())), strict=True)
        if any(stops):
            return None

        totals, whole, results = merged(states), {}, {}
        if not (self.rolls_out or totals["loss"][1]):
            return self._without_targets(held_out, collector, failures)
        means = means_of(totals)
        if not self._finalizes_rows:
            means |= self._finalize(dict(means)) or {}
        if self._is_collecting:
            if ranks.rank == 0 and not failures:
                with failures.catching(what), as_the_only_rank():
                    whole = collector.whole()
                    derived = self._finalize(dict(means), dict(whole)) if self._finalizes_rows else None
                    results = flat_numbers({**(derived or {}), **collector.compute()})
            failures.raise_on_all_ranks()
            results = ranks.broadcast(results)
        return flat_numbers(means) | results, whole

    def _without_targets(
        self, held_out: HeldOut, collector: Collector, failures: Failures
    ) -> tuple[dict[str, float], dict[str, Any]]:
        """A set without labels has predictions, and for its only metric their number."""
        if not self.keeps_predictions:
            raise ErrorOnAllRanks(
                f"{held_out.key} has no targets to count. To write the model's predictions for it, set "
                "eval.predictions=true, which a saved run takes with resume=RUN eval.only=true."
            )
        whole = {}
        with failures.catching(f"Collecting the predictions for {held_out.key}"):
            whole = collector.whole()
        failures.raise_on_all_ranks()
        return {"predictions": self._ranks.broadcast(len(next(iter(whole.values()), ())))}, whole

    def _score(
        self, groups: Iterator[list[MicroBatch]], contexts: Contexts, sums: Means, stop_request: Callable[[], int]
    ) -> Iterator[Rows]:
        """Adds this rank's groups to `sums`. On rank 0 it yields what the task has collected on all ranks, in order."""
        ranks, filler = self._ranks, self.example
        while True:
            group = next(groups, [])
            passes, is_stopped = ranks.all_reduce_max([len(group), stop_request()])
            if is_stopped or not passes:
                return
            filler = group[-1] if group else filler
            fillers = [copy.deepcopy(filler) for _ in range(passes - len(group))]
            with self.strategy.inference(is_repeated=True):
                scores, used = self._call_task(group, fillers, contexts)
            rows = _collected(used) if group else None
            if group:
                _record(scores, sums)
            if self._is_collecting:
                if rows is not None and ranks.world_size > 1:
                    rows = rows_on_host(rows)
                yield from (part for part in ranks.gather(rows) if part is not None)

    def _call_task(
        self, group: list[MicroBatch], fillers: list[MicroBatch], contexts: Contexts
    ) -> tuple[Scores, list[Context]]:
        """Returns the group's scores, or without one a filler's, and the contexts that have served for them."""
        learner, results, used = self.learner, [], list[Context]()
        if self.rolls_out:
            used = [contexts.for_micro_batch(int(sample_ids[0]), sample_ids) for _, sample_ids in group]
            metrics = learner.roll_out(group[0].data, used[0])[1] if group else {}
            return (None, sum(len(sample_ids) for _, sample_ids in group), metrics), used  # type: ignore[return-value]
        for batch, sample_ids in (*group, *fillers):
            used.append(contexts.for_micro_batch(int(sample_ids[0]), sample_ids))
            result = learner.score(batch, used[-1], learner.micro_batch_stage)
            if not learner.is_whole_batch:
                return result, used
            results.append({name: rows.clone() for name, rows in checked_rows(result[1], len(sample_ids)).items()})
        counted = group or fillers[:1]
        whole = contexts.for_whole_batch(np.concatenate([sample_ids for _, sample_ids in counted]))
        return learner.score(joined(results[: len(counted)]), whole, "loss"), [*used[: len(counted)], whole]


def _record(scores: Scores, sums: Means) -> None:
    loss, count, metrics = scores
    values = metrics if loss is None else {"loss": loss} | {name: v for name, v in metrics.items() if name != "loss"}
    pairs = {name: as_pair(value, count) for name, value in values.items()}
    # A task may return 0 / 0 for a batch with nothing to count.
    sums.add({name: (_if_counted(*pair), pair[1]) for name, pair in pairs.items()}, count)


def _collected(contexts: list[Context]) -> Rows:
    columns: dict[str, list[Any]] = {}
    for name, rows in (item for context in contexts for item in context.collected.items()):
        columns.setdefault(name, []).append(rows)
    return {name: _joined(parts) for name, parts in columns.items()}


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1:  # it may be all of a batch's logits, which are not to be copied
        return parts[0]
    return torch.cat(parts) if isinstance(parts[0], Tensor) else [row for part in parts for row in part]


def _check_finite(loss: float, held_out: HeldOut, ema: bool) -> None:
    if not math.isfinite(loss):
        raise ErrorOnAllRanks(
            f"{held_out.prefix(ema)}loss is not finite ({loss}). Either {held_out.key} has a sample with NaN or "
            "infinity, or the model has diverged. The run is saved."
        )


def _if_counted(value: Any, count: Any) -> Any:
    value = value if isinstance(value, Tensor) else torch.as_tensor(value, dtype=torch.float64)
    if isinstance(count, Tensor) and count.device == value.device:
        return torch.where(count > 0, value, 0)
    return value if count > 0 else torch.zeros_like(value)
