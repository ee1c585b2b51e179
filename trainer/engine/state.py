"""The built objects of a run, how far it has come, and all of that as a checkpoint's dict."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.config.schema import Config
from trainer.config.secrets import redact
from trainer.engine.averaging import Ema, OptimizerAverages
from trainer.engine.evaluate import Evaluator
from trainer.engine.frozen_parts import FrozenParts
from trainer.engine.hooks import Hooks
from trainer.engine.learner import Learner
from trainer.engine.metrics import Means
from trainer.engine.phase import Phase
from trainer.engine.ramps import Ramp
from trainer.loading.data import Data
from trainer.loading.mixture_order import drawn_before
from trainer.loading.order import Passes
from trainer.loading.stream import StreamBatches
from trainer.parallel.ema_model import EmaModel
from trainer.parallel.strategy import Strategy
from trainer.plan.batch import BatchSplit
from trainer.plan.run import Plan
from trainer.storage import checkpoint
from trainer.storage.snapshot import snapshot
from trainer.storage.weights import load_weights, state_of


@dataclass
class Progress:
    """Where a run is. It is the same on every rank, and all of it is saved."""

    step: int = 0  # updates done
    position: int = 0  # batches used, by skipped updates too
    evaluated_step: int = 0
    train_seconds: float = 0.0
    last: dict[str, float] = field(default_factory=dict)  # the latest value of each metric
    best: dict[str, float] | None = None  # the best evaluation, with its step
    evaluations_since_best: int = 0
    ended_by: str | None = None  # the key that finished the run before its last update
    at_start: dict[str, float] | None = None  # the evaluation before the first update
    finished_at: list[int] = field(default_factory=list)  # the steps at which it has finished, and then been extended
    stretches: list[dict[str, Any]] = field(default_factory=list)  # each version of the code, with its `from_step`
    origin: dict[str, Any] = field(default_factory=dict)  # the plan's
    compile_chosen_on: str | None = None  # the kind of device for which `hardware.compile=auto` was settled

    def record_evaluation(self, metrics: Mapping[str, float], metric: str, mode: str) -> bool:
        """Takes in an evaluation of this step. Returns whether it is the best so far."""
        self.last |= metrics
        self.evaluated_step = self.step
        value, sign = self.last.get(metric, math.nan), 1 if mode == "min" else -1
        is_best = sign * value < sign * (self.best or {}).get(metric, sign * math.inf)
        if is_best:
            self.best = {"step": self.step, **metrics, metric: value}
        # After a crash, the best checkpoint may lie ahead of the updates that are done again.
        is_stale = self.best is None or self.best["step"] < self.step
        self.evaluations_since_best = self.evaluations_since_best + 1 if is_stale else 0
        return is_best


@dataclass(frozen=True)
class TrialPass:
    """What a pass over a small batch has shown. The defaults stand for a model that has not been tried."""

    count_per_sample: float = 1.0
    metrics: dict[str, Any] = field(default_factory=dict)
    collected: dict[str, Any] | None = None
    draws_globally: bool = False  # noise from a global generator, although dropout is off
    changing: list[str] = field(default_factory=list)  # the buffers and frozen parameters that a training pass changes
    has_graph: bool = True  # whether the loss depends on any weights in evaluation too
    flops_per_sample: float = 0.0  # of a training pass; 0 if they cannot be counted


class TrainState:
    """Everything that the loop works with. `build/settle.py` makes it, and `build/run.py` adds the parts."""

    learner: Learner
    frozen_parts: FrozenParts
    trial: TrialPass
    pretrained: set[Tensor]  # the parameters that start from trained weights
    from_a_zoo: set[Tensor]  # those that may do so
    phases: list[Phase]  # `main` first
    optimizer_averages: OptimizerAverages
    ema: Ema | None
    ema_model: EmaModel | None  # for hooks
    evaluator: Evaluator
    hooks: Hooks
    ramps: list[Ramp]
    source: Any  # an iterator of this rank's `Passes` of the training set
    rollouts: Any = None  # if the task has a rollout, the `Rollouts` that turn those into the ones to train on

    def __init__(self, config: Config, plan: Plan, data: Data, strategy: Strategy, progress: Progress) -> None:
        self.config, self.plan, self.data, self.progress = config, plan, data, progress
        self.strategy, self.ranks = strategy, strategy.ranks
        self.has_other_data = False  # than the checkpoint that it branches from
        self.trained_on: list[Any] = []  # sketches of its data and its parents', as they are saved
        self.notes: list[str] = []  # for the printed plan
        self.log_sums = Means()  # this rank's sums since the last line of metrics
        self.passes: Passes = []  # this rank's, of the update that is being made
        self.rollout_metrics: list[str] = []  # the names that a trial has shown
        self.known_objectives: set[str] = set()  # what `eval.metric` may be even while it has no value

    @property
    def evaluates_at_start(self) -> bool:
        setting, is_pretrained = (
            self.config.eval.at_start,
            any(p.requires_grad for p in self.pretrained | self.from_a_zoo),
        )
        return bool(self.data.validations) and (is_pretrained if setting == "auto" else setting)

    def resplit(self, batch: BatchSplit) -> None:
        """Cuts this update's samples, and those of all later ones, into other micro-batches."""
        self.plan = dataclasses.replace(self.plan, batch=batch)
        if self.rollouts is not None:
            self.passes = self.rollouts.passes(self.progress.position - 1)
            return
        self.source = self.data.repeat_last(self.source, self.plan, self.progress.position - 1)
        self.passes = next(self.source)
        if self.evaluator.group_size is None or self.learner.is_whole_batch:
            self.evaluator.batch_size = self.config.eval.batch_size or batch.micro

    def headline(self) -> dict[str, Any]:
        return {
            "lr": self.plan.peak_lr,
            "effective_batch_size": self.plan.batch.effective,
            "world_size": self.plan.batch.ranks,
            "parameters": sum(p.numel() for p in self.learner.parameters()),
        }

    def compute(self, steps: int | None = None) -> dict[str, float]:
        """The samples, tokens and floating-point operations of the whole run or of its first `steps`, if known."""
        origin, steps = self.plan.origin, steps or self.plan.max_steps
        samples = origin.samples + (since := (steps - origin.step) * self.plan.batch.effective)
        tokens = round(origin.tokens + since * (self.data.tokens_per_sample or 0))
        flops = samples * self.trial.flops_per_sample
        return {name: count for name, count in {"samples": samples, "tokens": tokens, "flops": flops}.items() if count}

    def summary(self) -> dict[str, Any]:
        progress = self.progress
        optional: dict[str, Any] = {"class_names": self.data.splits.class_names, "ended_by": progress.ended_by}
        optional["micro_batch_size"] = self.config.train.batch_size == "auto" and self.plan.batch.micro
        optional |= {"at_start": progress.at_start, "eval_group_size": self.evaluator.group_size}
        optional["compiled_by_auto"] = self.config.hardware.compile and progress.compile_chosen_on is not None
        optional |= {"stretches": progress.stretches, "code_changed": len(progress.stretches) > 1}
        return {
            "step": progress.step,
            "max_steps": self.plan.max_steps,
            **self.headline(),
            **self.compute(progress.step if progress.ended_by else None),
            "precision": self.learner.device.precision,
            "train_seconds": progress.train_seconds,
            **{phase.label("skipped_updates"): phase.counts.skipped for phase in self.phases},
            **progress.last,
            "best": progress.best,
            "data_fingerprint": self.data.fingerprint,
            **self.data.splits.summary,
            **{key: value for first in progress.stretches[:1] for key, value in first.items() if key != "from_step"},
            **{key: value for key, value in optional.items() if value},
        }

    def weights(self) -> dict[str, Any]:
        model, task, ema = self.learner.model, self.learner.task_module, self.ema
        weights = {
            "model": state_of(model),
            "task": state_of(task),
            "ema": ema and ema.state_of(model),
            "task_ema": ema and ema.state_of(task),
            "frozen_parts": (unchanged := self.frozen_parts.unchanged()),
        }
        self._leave_out(unchanged, weights)
        return weights

    def _leave_out(self, frozen_parts: Mapping[str, str], weights: Mapping[str, Any]) -> None:
        for key in self.frozen_parts.keys_of(frozen_parts):
            for state in filter(None, [weights.get("task"), weights.get("task_ema")]):
                state.pop(key, None)

    def weights_checksum(self) -> torch.Tensor:
        """Of this rank's parameters and buffers. It is in bits, so that NaN equals itself."""
        tensors = self.strategy.local_shards([*self.learner.parameters(), *self.learner.saved_buffers.tensors()])
        sums = [part for t in tensors for part in (t.detach().float().sum(), t.detach().float().norm())]
        return torch.stack([value.to(sums[0].device) for value in sums]).view(torch.int32)

    def load_ema(self, state: Mapping[str, Any]) -> None:
        if self.ema is not None and state.get("ema") is not None:
            self.ema.load(self.learner.model, state["ema"])
            self.ema.load(self.learner.task_module, state["task_ema"])

    def load_weights(self, state: Mapping[str, Any], source: str) -> None:
        load_weights(self.learner.model, state["model"], source)
        absent = self.frozen_parts.keys_of(state["frozen_parts"])
        load_weights(self.learner.task_module, state["task"], source, absent=absent)
        self.load_ema(state)

    @contextlib.contextmanager
    def with_weights_of(self, path: Path) -> Iterator[int]:
        """The model, the task and the EMA have that checkpoint's weights meanwhile. Yields its step."""
        present, _ = snapshot(self.weights())
        try:
            saved = checkpoint.load_run_state(path) if self.ranks.rank == 0 else {}
            saved = self.ranks.broadcast({key: saved.get(key) for key in ("step", *present)})
            self.load_weights(saved, str(path))
            yield saved["step"]
        finally:
            self.load_weights(present, "the last weights")

    def state_dict(self) -> dict[str, Any]:
        """All ranks call this. Rank 0's result is the whole state, and shares the run's tensors."""
        (main, *others), origin, batch = self.phases, self.plan.origin, self.plan.batch.effective
        weights, modules = self.weights(), {"model": self.learner.model, "task": self.learner.task_module}
        averaged = self.optimizer_averages.checkpoint_entries(modules)
        for entries in (averaged, averaged.get("training_weights", {})):
            self._leave_out(weights["frozen_parts"], entries)
        return {
            "step": self.progress.step,
            **weights,
            **averaged,
            **main.state_dict(),
            "phases": {phase.name: phase.state_dict() for phase in others},
            "config": redact(self.config.model_dump()),
            "progress": dataclasses.asdict(self.progress),
            "window": self.ranks.gather(self.log_sums.state_dict()),
            "hooks": self.hooks.state_dict(),
            "stream": self.source.state_dict() if isinstance(self.source, StreamBatches) else None,
            "rollout": self.rollouts and self.rollouts.state_dict(),
            "drawn": drawn_before(self.data.splits.shares, origin, origin.first_sample(self.progress.position, batch)),
            "data_fingerprint": self.data.fingerprint,
            "fingerprints": self.data.sample_hashes,
            "trained_on": self.trained_on,
            "eval_group_size": self.evaluator.group_size,
            "class_names": self.data.splits.class_names,
            "inference": self.data.splits.inference,
            "world_size": self.ranks.world_size,
            "micro_batch_size": self.plan.batch.micro,
        }
