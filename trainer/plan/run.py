"""Applies the rules to a config."""

import math
from dataclasses import dataclass

from trainer.config.schema import Config, Optimizer, PhaseSettings
from trainer.plan.batch import BatchSplit, split_batch
from trainer.plan.length import epoch_length, run_length
from trainer.plan.scaling import scale_lr


@dataclass(frozen=True)
class Plan:
    """The numbers that follow from the config and the size of the data."""

    batch: BatchSplit
    steps_per_epoch: int | None  # None for a stream
    max_steps: int
    peak_lr: float
    lr_derivation: str


def plan_batch(config: Config, ranks: int) -> BatchSplit:
    """`train.batch_size=auto` starts from one micro-batch a rank."""
    train = config.train
    micro = None if train.batch_size == "auto" else train.batch_size
    return split_batch(train.effective_batch_size, micro, train.grad_accum, ranks)


def synchronises_batchnorm(config: Config) -> bool:
    setting = config.hardware.sync_batchnorm
    return config.train.batch_size is None if setting == "auto" else setting


def plan_run(config: Config, batch: BatchSplit, train_samples: int | None) -> Plan:
    train = config.train
    per_epoch = None if train_samples is None else epoch_length(train_samples, batch.effective, train.drop_last)
    max_steps = run_length(train.max_steps, train.max_epochs, per_epoch)
    return Plan(batch, per_epoch, max_steps, *peak_lr(config, config.optimizer, batch.effective))


def plan_phase(config: Config, plan: Plan, phase: PhaseSettings) -> Plan:
    """A further optimizer's plan, counted in its own updates."""
    updates = max(1, math.ceil((plan.max_steps - phase.start_step) / phase.every))
    per_epoch = plan.steps_per_epoch and math.ceil(plan.steps_per_epoch / phase.every)
    return Plan(plan.batch, per_epoch, updates, *peak_lr(config, phase.optimizer, plan.batch.effective))


def peak_lr(config: Config, optimizer: Optimizer, batch_size: int) -> tuple[float, str]:
    """Returns the optimizer's peak learning rate at this effective batch, and how it was derived."""
    if optimizer.lr:
        return optimizer.lr, "optimizer.lr, used as given"
    assert optimizer.blr is not None
    return scale_lr(optimizer.blr, config.lr_scaling.rule, batch_size, config.lr_scaling.reference_batch_size)
