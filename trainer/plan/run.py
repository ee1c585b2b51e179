"""Applies the rules to a config."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trainer.config.schema import BaseTrain, Config, Optimizer, PhaseSettings, Rollout, ScalingRule, Train
from trainer.errors import UsageError
from trainer.plan.batch import BatchSplit, split_batch
from trainer.plan.origin import Origin
from trainer.plan.scaling import scale_lr


class BaseLength(NamedTuple):
    """Of the run in `lr_scaling.base`."""

    batch_size: int
    updates: float  # over this run's
    samples: float  # likewise


@dataclass(frozen=True)
class Plan:
    """The numbers that follow from the config and the size of the data."""

    batch: BatchSplit
    steps_per_epoch: int | None  # None for a stream
    max_steps: int
    peak_lr: float
    lr_derivation: str
    base: BaseLength | None = None
    lr_factor: float = 1.0  # on each of the base's learning rates, for the batch and the length
    decay_factor: float = 1.0  # keeps rate × decay × updates at the base's value
    origin: Origin = field(default_factory=Origin)

    def ends_an_epoch(self, step: int) -> bool:
        assert self.steps_per_epoch is not None
        done = step - self.origin.step + round(self.origin.epochs * self.steps_per_epoch)
        return done % self.steps_per_epoch == 0


def plan_batch(config: Config, ranks: int) -> BatchSplit:
    """`train.batch_size=auto` starts from one micro-batch a rank."""
    train = config.train
    micro = None if train.batch_size == "auto" else train.batch_size
    return split_batch(train.effective_batch_size, micro, train.grad_accum, ranks)


def plan_rollouts(plan: Plan, rollout: Rollout) -> Plan:
    """How the training set is read for them. A call is never cut finer for more ranks, as that changes its noise."""
    assert rollout.samples is not None
    size, ranks = rollout.batch_size or rollout.samples, plan.batch.ranks
    calls = BatchSplit(rollout.samples, ranks, math.ceil(math.ceil(rollout.samples / size) / ranks), size=size)
    return replace(plan, batch=calls, origin=Origin())


def synchronises_batchnorm(config: Config) -> bool:
    setting = config.hardware.sync_batchnorm
    return config.train.batch_size is None if setting == "auto" else setting


def plan_run(
    config: Config,
    batch: BatchSplit,
    train_samples: int | None,
    tokens_per_sample: float | None,
    origin: Origin,
    rule: ScalingRule | None = None,
) -> Plan:
    def lengths(train: Train | BaseTrain, size: int, since: Origin) -> tuple[int | None, int]:
        per_epoch = None if train_samples is None else steps_per_epoch(config.train, train_samples, size)
        return per_epoch, run_length(train, per_epoch, tokens_per_sample and tokens_per_sample * size, since)

    for key, every in (("eval.every", config.eval.every), ("checkpoint.every", config.checkpoint.every)):
        if every == "epoch" and train_samples is None:
            raise UsageError(f"A stream has no length, so {key}=epoch cannot work. Give it a number of updates.")
    (per_epoch, max_steps), base = lengths(config.train, batch.effective, origin), None
    if (of_base := config.lr_scaling.base) is not None:
        size = of_base.train.effective_batch_size or batch.effective
        updates = lengths(of_base.train if of_base.train.names_a_length else config.train, size, Origin())[1]
        samples = origin.samples + (max_steps - origin.step) * batch.effective
        base = BaseLength(size, updates / max_steps, updates * size / samples)
    return replace(_with_rates(config, config.optimizer, rule, batch, per_epoch, max_steps, base), origin=origin)


def plan_phase(config: Config, plan: Plan, phase: PhaseSettings, rule: ScalingRule | None) -> Plan:
    """An extra optimizer's plan, counted in its own updates."""
    updates = max(1, math.ceil((plan.max_steps - phase.start_step) / phase.every))
    per_epoch = plan.steps_per_epoch and math.ceil(plan.steps_per_epoch / phase.every)
    return _with_rates(config, phase.optimizer, rule, plan.batch, per_epoch, updates, plan.base)


def given_lr(config: Config, optimizer: Optimizer, batch_size: int) -> tuple[float, str]:
    """Returns the peak learning rate of a run of this effective batch, or of its base, and how it was derived."""
    scaling, default = config.lr_scaling, optimizer.default_lr
    batch_size = (scaling.base and scaling.base.train.effective_batch_size) or batch_size
    if optimizer.lr:
        return (
            optimizer.lr,
            f"optimizer.lr {optimizer.lr:g} of the base" if scaling.base else "optimizer.lr, used as given",
        )
    if optimizer.blr is not None:
        lr, formula = scale_lr(optimizer.blr, scaling.rule, batch_size, scaling.reference_batch_size)
        return lr, f"blr {optimizer.blr:g}{formula} (lr_scaling.rule={scaling.rule})"
    assert default is not None
    lr, formula = scale_lr(default.lr, default.rule, batch_size, default.batch_size)
    return lr, f"the default {default.lr:g}{formula}"


def _with_rates(
    config: Config,
    optimizer: Optimizer,
    rule: ScalingRule | None,
    batch: BatchSplit,
    per_epoch: int | None,
    steps: int,
    base: BaseLength | None,
) -> Plan:
    lr, derivation = given_lr(config, optimizer, batch.effective)
    if base is None or config.lr_scaling.base is None:
        return Plan(batch, per_epoch, steps, lr, derivation)
    if rule is None:
        raise UsageError(
            f"lr_scaling.base has no rules for {optimizer.node.get('_target_')}. State them in its scaling_rule, "
            "or tune it at the run's own size."
        )
    factor, formula = scale_lr(1.0, rule.batch, batch.effective, base.batch_size)
    derivation += f"{formula} for the batch" * (factor != 1)
    samples, exponent = 1 / base.samples, config.lr_scaling.length_exponent
    if config.lr_scaling.base.train.names_a_length and samples != 1:
        factor *= samples**-exponent
        derivation += f" × {samples:.4g}^−{exponent:g} for the length"
    return Plan(batch, per_epoch, steps, lr * factor, derivation, base, factor, base.updates / factor)


def steps_per_epoch(train: Train, samples: int, batch_size: int) -> int:
    if train.rollout.samples is None:
        return epoch_length(samples, batch_size, train.drop_last)
    return train.rollout.updates * epoch_length(samples, train.rollout.samples, train.drop_last, "rollout.samples")


def epoch_length(samples: int, batch_size: int, drop_last: bool, key: str = "effective_batch_size") -> int:
    updates = samples // batch_size if drop_last else math.ceil(samples / batch_size)
    if updates == 0:
        raise UsageError(
            f"The training data has {samples} samples, fewer than one batch of {batch_size}. "
            f"Lower train.{key}, set train.drop_last=false, or use more data."
        )
    return updates


def run_length(
    train: Train | BaseTrain, steps_per_epoch: int | None, tokens_per_update: float | None, origin: Origin
) -> int:
    """`steps_per_epoch` is None for a stream."""
    if train.max_steps is not None:
        return train.max_steps
    if train.max_tokens is not None:
        if not tokens_per_update:
            raise UsageError(
                "train.max_tokens needs to know the tokens of a sample, which this data does not say. "
                "Give the training set an attribute block_size, or set train.max_steps."
            )
        return origin.step + math.ceil((train.max_tokens - origin.tokens) / tokens_per_update)
    if steps_per_epoch is None or train.max_epochs is None:
        raise UsageError("A stream has no length, so train.max_epochs cannot work. Set train.max_steps.")
    return max(1, origin.step + math.floor((train.max_epochs - origin.epochs) * steps_per_epoch + 1e-9))
