"""Makes a few samples with a task's `rollout`, on which the rest of the run is tried."""

import contextlib
import dataclasses
from typing import Any

import torch

from trainer.config.instantiate import parameters
from trainer.engine.context import ROLLOUT, Contexts
from trainer.engine.metrics import check_numbers
from trainer.engine.no_trace import in_eval_mode, leaving_no_trace, unsaved_modules
from trainer.engine.rollout import prepared, samples_of, samples_on_host, saveable
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.storage.snapshot import SAVED_TYPES, unsaveable

_FIRST_PROMPTS, _MOST_ROLLOUTS = 2, 8


def check_declared(state: TrainState, task: Any) -> None:
    rollout, is_set = getattr(task, "rollout", None), state.config.train.rollout.samples is not None
    if is_set and not callable(rollout):
        raise UsageError("train.rollout needs a task with a method rollout(model, batch, context). Add that.")
    if callable(rollout) and not is_set and [*parameters(rollout)][2:] == ["context"]:
        raise UsageError(
            "The task has a rollout. Set train.rollout.samples to the training samples that each rollout starts from."
        )


def try_rollout(state: TrainState, is_distributed: bool, is_last_try: bool = False) -> None:
    """Gives the data its `made` samples, unless it has some. All ranks make the same ones, and no trace is left."""
    learner, data, settings = state.learner, state.data, state.config.train.rollout
    if settings.samples is None or data.made is not None or any(p.is_meta for p in learner.parameters()):
        return
    most, samples, tried = _MOST_ROLLOUTS * settings.samples if is_last_try else _FIRST_PROMPTS, list[Any](), 0
    inference = state.strategy.inference if is_distributed else contextlib.nullcontext
    with leaving_no_trace(learner, unsaved_modules(learner)), in_eval_mode(learner):
        learner.device = dataclasses.replace(learner.device, torch=next(learner.parameters()).device)
        contexts = Contexts(0, state.plan.max_steps, True, ROLLOUT, state.config.seed, 0, learner.device)
        before = {name: tensor.clone() for name, tensor in learner.named_buffers()}
        while tried < most and not samples:  # a rollout may keep only some of what it makes
            size = min(max(tried, _FIRST_PROMPTS), settings.batch_size or settings.samples)
            batch, ids = data.trial_batch(range(tried, tried + size), most, 0)
            with inference():
                samples, metrics = learner.roll_out(batch, contexts.for_micro_batch(tried, ids))
            check_numbers(metrics)
            changed = [name for name, now in learner.named_buffers() if not torch.equal(now, before.get(name, now))]
            samples, state.rollout_metrics = state.ranks.broadcast((samples_on_host(samples), list(metrics)))
            if changed and state.strategy.world_size > 1:
                name = changed[0].replace("task_module", "task")
                raise UsageError(
                    f"The task's rollout changes {name}, which would then differ between the ranks. "
                    "Change it in the task's prepare, which sees the samples of all ranks."
                )
            tried += size
            samples = prepared(learner, samples).samples
    if samples:
        if lacking := unsaveable({"samples": list(map(saveable, samples))}):
            raise UsageError(f"A checkpoint cannot hold the rollout's {lacking[0]}. Make each sample of {SAVED_TYPES}.")
        data.made = samples_of(learner, samples)
        data.example = data.trial_batch(range(2), 2, 0)
    elif is_last_try:
        raise UsageError(f"The task's rollout made no samples from {tried} training samples. Make it return some.")
