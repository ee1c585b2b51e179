"""From a config to the objects of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer

from trainer.config.plan import Plan, plan_batch, plan_run
from trainer.config.schema import Config
from trainer.engine.data import Data
from trainer.engine.ema import Ema
from trainer.engine.learner import Learner
from trainer.engine.optimizer import build_optimizer
from trainer.engine.schedule import Schedule
from trainer.engine.update import Updater
from trainer.errors import UsageError, suggest
from trainer.hardware.device import Device
from trainer.hardware.ranks import Ranks


@dataclass
class Progress:
    """Where a run is. All of it is saved."""

    step: int = 0  # updates done
    position: int = 0  # batches used, by skipped updates too
    skipped: int = 0
    skipped_in_a_row: int = 0
    evaluated_step: int = 0
    train_seconds: float = 0.0
    last: dict[str, float] = field(default_factory=dict)
    best: dict[str, float] | None = None
    # Sums since the last line of metrics: over all ranks, and the task's own metrics of this rank.
    loss_sum: Any = 0.0
    count: Any = 0.0
    metrics: dict[str, Any] = field(default_factory=dict)


@dataclass
class Run:
    config: Config
    plan: Plan
    ranks: Ranks
    device: Device
    data: Data
    learner: Learner
    optimizer: Optimizer
    schedule: Schedule
    updater: Updater
    notes: list[str]
    progress: Progress = field(default_factory=Progress)
    ema: Ema | None = None
    batches: Any = None

    @property
    def parameter_count(self) -> int:
        return sum(p.numel() for p in self.learner.modules.parameters())

    def start(self) -> None:
        """Called once the weights and the position are those to start from."""
        modules = self.learner.modules
        self.ranks.copy_from_first([*modules.parameters(), *modules.buffers()])
        if self.config.train.ema_decay is not None:
            self.ema = Ema(modules, self.config.train.ema_decay)
        self.batches = self.data.training_batches(self.plan, self.progress.position)

    def close(self) -> None:
        self.updater.close()
        if self.batches is not None:
            self.batches.close()


def build(config: Config, given: Mapping[str, Any], data: Data, ranks: Ranks, device: Device, notes: list[str]) -> Run:
    plan = plan_run(config, plan_batch(config, ranks.size), data.samples)
    if plan.batch.depends_on_ranks:  # saved, so that a resume on other ranks keeps it
        config.train.effective_batch_size = plan.batch.effective
    _check_batch(config, plan, data)
    learner = Learner(config, given.get("model"), data, ranks, device)
    optimizer = build_optimizer(config, learner, plan.peak_lr, ranks)
    schedule = Schedule(config, plan, optimizer)
    _check_objective(config, data, learner, schedule, notes)
    updater = Updater(config, learner, optimizer, ranks, plan.batch.effective)
    return Run(config, plan, ranks, device, data, learner, optimizer, schedule, updater, notes)


def _check_batch(config: Config, plan: Plan, data: Data) -> None:
    batch = plan.batch
    sharded = getattr(data.train, "sharded", False)
    if sharded and batch.effective < batch.ranks:
        raise UsageError(f"train.effective_batch_size={batch.effective} leaves a rank's stream unread. Raise it.")
    if config.hardware.sync_batchnorm and batch.ranks > 1:
        last = 0 if config.train.drop_last else 1 if data.samples is None else data.samples % batch.effective
        if sharded or (last or batch.effective) < batch.ranks * batch.passes:
            raise UsageError(
                "hardware.sync_batchnorm needs samples on every rank in every pass, and this run may have a pass "
                "without. Set train.drop_last=true or raise the batch; a stream must not be sharded by rank."
            )


def _check_objective(config: Config, data: Data, learner: Learner, schedule: Schedule, notes: list[str]) -> None:
    known = ["train/loss"]
    if data.val is None:
        if config.eval.only or schedule.follows_metric:
            needs = "eval.only" if config.eval.only else f"scheduler={config.choices['scheduler']}"
            raise UsageError(f"{needs} needs validation data, and this data has none. Add a validation set.")
        if config.eval.metric == "val/loss":
            config.eval.metric = "train/loss"
            notes.append("there is no validation data, so eval.metric is train/loss")
    else:
        prefixes = ("val",) if config.train.ema_decay is None else ("val", "val_ema")
        known += [f"{prefix}/{name}" for prefix in prefixes for name in learner.metric_names]
    if config.eval.metric not in known:
        raise UsageError(
            f"eval.metric={config.eval.metric} is not a metric of this run.{suggest(config.eval.metric, known)} "
            f"It has {', '.join(known)}."
        )
