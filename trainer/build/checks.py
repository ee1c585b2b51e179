"""What is wrong, or worth a note, only in the light of several parts of a built run."""

from collections.abc import Iterator

import torch

from trainer.config.schema import Config
from trainer.engine.learner import Learner
from trainer.engine.phase import config_key
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.data import Data
from trainer.plan.run import Plan
from trainer.storage.snapshot import SAVED_TYPES, unsaveable


def check_batch(plan: Plan, data: Data) -> None:
    batch, is_split_by_rank = plan.batch, getattr(data.train, "is_split_by_rank", False)
    if is_split_by_rank and batch.effective < batch.ranks:
        raise UsageError(f"train.effective_batch_size={batch.effective} leaves a rank's stream unread. Raise it.")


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


def cautions(config: Config, plan: Plan, data: Data, learner: Learner) -> Iterator[str]:
    if any(p.requires_grad and p.dtype == torch.bfloat16 for p in learner.parameters()):
        yield "weights are trained in bfloat16, which rounds small updates away; hardware.precision=bf16 alone does not"
    if plan.batch.depends_on_ranks:
        yield "the run now depends on the number of ranks; set train.effective_batch_size so that it does not"
    if data.splits.val_is_test:
        yield "validation uses the data set's test split"
    for index, rule in enumerate(config.param_groups.rules):
        if rule.start_step >= plan.max_steps:
            yield f"param_groups.rules[{index}] stays frozen: the run ends before its start_step, {rule.start_step}"
    for name, phase in config.phases.items():
        if phase.start_step >= plan.max_steps:
            yield f"phases.{name} never runs: its start_step is {phase.start_step}, and the run ends before"


def check_task_state(learner: Learner) -> None:
    if learner.task is not learner.task_module and hasattr(learner.task, "load_state_dict"):
        raise UsageError(
            "The task has load_state_dict(), but is no torch.nn.Module, so a resume would not restore its state. "
            "Make it one, with its state in buffers or in get_extra_state()."
        )
