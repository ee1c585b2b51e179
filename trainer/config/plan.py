"""The batch, the length and the peak rate of a run, as plain numbers."""

import math
from dataclasses import dataclass, replace

from trainer.config.schema import Config, Optimizer, Phase
from trainer.errors import UsageError


@dataclass(frozen=True)
class Batch:
    """How the effective batch is split: over ranks, and on each rank into `passes` micro-batches."""

    effective: int
    ranks: int
    passes: int
    depends_on_ranks: bool = False

    @property
    def micro(self) -> int:
        """The most samples that one rank takes in one pass."""
        return math.ceil(self.effective / (self.ranks * self.passes))

    def in_passes_of(self, size: int) -> "Batch":
        """The same batch in the fewest micro-batches of at most `size` samples."""
        return replace(self, passes=math.ceil(self.effective / (self.ranks * size)))

    def passes_for(self, samples: int) -> int:
        """The micro-batches a rank makes of a batch of `samples`. An epoch's short last batch takes the fewest."""
        return self.passes if samples >= self.effective else math.ceil(samples / (self.ranks * self.micro))


@dataclass(frozen=True)
class Plan:
    """The numbers that follow from the config and the size of the data."""

    batch: Batch
    steps_per_epoch: int | None  # None for a stream
    max_steps: int
    peak_lr: float
    lr_derivation: str


def plan_batch(config: Config, ranks: int) -> Batch:
    """`train.batch_size=auto` starts from one pass."""
    effective, passes = config.train.effective_batch_size, config.train.grad_accum
    size = None if config.train.batch_size == "auto" else config.train.batch_size
    if effective is None:
        assert size is not None
        return Batch(size * ranks * (passes or 1), ranks, passes or 1, depends_on_ranks=True)
    if size and passes and size * ranks * passes != effective:
        raise UsageError(
            f"train.batch_size={size} × {ranks} rank(s) × train.grad_accum={passes} is {size * ranks * passes}, "
            f"but train.effective_batch_size={effective}. Leave out train.grad_accum: it is derived."
        )
    share = math.ceil(effective / ranks)
    if passes and passes > share:
        raise UsageError(f"train.grad_accum={passes} is more than the {share} samples that a rank has. Lower it.")
    return Batch(effective, ranks, passes or math.ceil(share / (size or share)))


def plan_run(config: Config, batch: Batch, train_samples: int | None) -> Plan:
    train, size = config.train, batch.effective
    steps_per_epoch = None
    if train_samples is not None:
        steps_per_epoch = train_samples // size if train.drop_last else math.ceil(train_samples / size)
        if steps_per_epoch == 0:
            raise UsageError(
                f"The training data has {train_samples} samples, fewer than one batch of {size}. "
                "Lower train.effective_batch_size, set train.drop_last=false, or use more data."
            )
    max_steps = train.max_steps
    if max_steps is None:
        if steps_per_epoch is None or train.max_epochs is None:
            raise UsageError("A stream has no length, so train.max_epochs cannot work. Set train.max_steps.")
        max_steps = max(1, math.floor(train.max_epochs * steps_per_epoch + 1e-9))
    return Plan(batch, steps_per_epoch, max_steps, *peak_lr(config, config.optimizer, size))


def plan_phase(config: Config, plan: Plan, phase: Phase) -> Plan:
    """A further optimizer's plan, counted in its own updates."""
    updates = max(1, math.ceil((plan.max_steps - phase.start_step) / phase.every))
    per_epoch = plan.steps_per_epoch and math.ceil(plan.steps_per_epoch / phase.every)
    return Plan(plan.batch, per_epoch, updates, *peak_lr(config, phase.optimizer, plan.batch.effective))


def peak_lr(config: Config, optimizer: Optimizer, batch_size: int) -> tuple[float, str]:
    """Returns the optimizer's peak learning rate at this effective batch, and how it was derived."""
    if optimizer.lr:
        return optimizer.lr, "optimizer.lr, used as given"
    blr, rule, reference = optimizer.blr, config.lr_scaling.rule, config.lr_scaling.reference_batch_size
    assert blr is not None
    factor, formula = {
        "linear": (batch_size / reference, f" × {batch_size}/{reference}"),
        "sqrt": (math.sqrt(batch_size / reference), f" × √({batch_size}/{reference})"),
        "none": (1.0, ""),
    }[rule]
    return blr * factor, f"blr {blr:g}{formula} (lr_scaling.rule={rule})"


def shard_size(config: Config, ranks: int) -> int:
    """The number of ranks over which one copy of the model is spread."""
    size = ranks if config.hardware.shard_size == "all" else config.hardware.shard_size or 1
    if ranks % size:
        raise UsageError(
            f"hardware.shard_size={size} does not divide the {ranks} rank(s). Change it, or hardware.processes."
        )
    return size
