"""What is wrong, or worth a note, only in the light of several parts of a built run."""

from collections.abc import Iterator
from typing import Any

from trainer.build.preflight import Preflight
from trainer.config.schema import Config
from trainer.engine.context import GLOBAL_NOISE
from trainer.engine.phase import config_key
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.data import Data
from trainer.plan.run import Plan
from trainer.storage.snapshot import SAVED_TYPES, unsaveable


def check_batch(config: Config, plan: Plan, data: Data) -> None:
    batch, is_split_by_rank = plan.batch, getattr(data.train, "is_split_by_rank", False)
    if is_split_by_rank and batch.effective < batch.ranks:
        raise UsageError(f"train.effective_batch_size={batch.effective} leaves a rank's stream unread. Raise it.")
    if config.hardware.sync_batchnorm and batch.ranks > 1:
        last = 0 if config.train.drop_last else 1 if data.samples is None else data.samples % batch.effective
        if is_split_by_rank or any(size < batch.ranks * batch.grad_accum_for(size) for size in (last, batch.effective)):
            raise UsageError(
                "hardware.sync_batchnorm needs samples on every rank in every accumulation step, and this run may have "
                "one without. Set train.drop_last=true or raise the batch; a stream must not be sharded by rank."
            )


def check_coupling(config: Config, plan: Plan, task: Any) -> None:
    """For a loss that couples samples: each micro-batch would have a loss of its own."""
    batch, is_auto = plan.batch, config.train.batch_size == "auto"
    if (batch.micro < batch.effective or is_auto) and not (config.eval.only or getattr(task, "per_micro_batch", False)):
        split = "train.batch_size=auto" if is_auto else f"micro-batches of {batch.micro}"
        raise UsageError(
            "The task's loss couples the samples of a batch, as a contrastive loss does, or a mean over tokens times "
            f"the batch size. So with {split} it is another loss than on the whole batch of {batch.effective}. Use one "
            "rank and no train.batch_size; or, if the loss is meant to hold within each micro-batch, give the task "
            "the attribute per_micro_batch = True."
        )


def check_can_be_saved(state: TrainState) -> None:
    """Before the first update, so that no run ends with a checkpoint that lacks a part."""
    parts = {
        "model": state.learner.model.state_dict(),
        "task": state.learner.task_module.state_dict(),
        "hooks": state.hooks.own_states(),
        **{config_key(phase.name, "optimizer"): phase.optimizer.state_dict() for phase in state.phases},
    }
    for value in unsaveable(parts):
        raise UsageError(
            f"A checkpoint cannot hold {value}. Have state_dict() or get_extra_state() return {SAVED_TYPES}."
        )


def cautions(config: Config, plan: Plan, data: Data, preflight: Preflight) -> Iterator[str]:
    if plan.batch.depends_on_ranks:
        yield "the run now depends on the number of ranks; set train.effective_batch_size so that it does not"
    if data.splits.val_is_test:
        yield "validation uses the data set's test split"
    if preflight.draws_globally:
        yield GLOBAL_NOISE
    for name, phase in config.phases.items():
        if phase.start_step >= plan.max_steps:
            yield f"phases.{name} never runs: its start_step is {phase.start_step}, and the run ends before"
