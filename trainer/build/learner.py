"""Builds the model and the task, and hands them to the strategy."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from trainer.build.model import build_model, build_task, takes_model
from trainer.build.pretrained import frozen_task_parts, pretrained_parameters
from trainer.build.restore import Initial
from trainer.build.trial import is_lazy, try_learner
from trainer.config.schema import Config
from trainer.engine.context import MAIN, Context
from trainer.engine.frozen_parts import FrozenParts
from trainer.engine.learner import Learner
from trainer.engine.no_trace import leaving_no_trace
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.data import Data
from trainer.loading.seeding import seed_all
from trainer.parallel.prepare import prepare
from trainer.plan.run import synchronises_batchnorm


def build_learner(state: TrainState, given: Mapping[str, Any], initial: Initial | None) -> None:
    """Sets the run's `learner`, its `frozen_parts`, and which parameters are `pretrained`."""
    config, data, strategy = state.config, state.data, state.strategy
    task_node = {} if "task" in given else data.with_sizes(config.task, "task")
    copies_model = takes_model(task_node)
    copies_initial = copies_model and config.train.init_from is not None
    with state.ranks.rank_zero_first():
        seed_all(config.seed)
        model = given["model"] if "model" in given else build_model(state, copies_model)
        if not isinstance(model, nn.Module):
            raise UsageError(f"The model is a {type(model).__name__}; it must be a torch.nn.Module.")
        if copies_model and initial:  # before the task copies it as its teacher
            initial.load_into(model)
        task = given["task"] if "task" in given else build_task(task_node, model)
    sync_batchnorm = synchronises_batchnorm(config) and strategy.world_size > 1
    block_size = getattr(data.splits.train, "block_size", None)
    learner = state.learner = Learner(model, task, strategy.device, sync_batchnorm, block_size)
    if any(map(is_lazy, learner.modules())):  # its parameters have no shape to distribute before a first pass
        learner.to(strategy.device.torch).rebind_task_buffers()
        try_learner(state, contextlib.nullcontext())
    # A resume does not read train.init_from, so it could not build such a copy again.
    fingerprints = state.ranks.broadcast(
        {} if state.ranks.rank or copies_initial else frozen_task_parts(config, learner)
    )

    needs_ema_model = bool(config.hooks) and config.train.ema_decay is not None
    parts, bare = dict(learner.named_parts()), learner.unregistered_parameters()
    learner.compiler = prepare(learner, model, parts, strategy, bare, needs_ema_model, _passes(config, learner, data))
    learner.rebind_task_buffers()
    state.frozen_parts = FrozenParts(learner.task_module, fingerprints, strategy)
    state.pretrained = pretrained_parameters(config, learner, task_is_loaded=copies_initial)


def _passes(config: Config, learner: Learner, data: Data) -> Iterator[Callable[[], Any]]:
    """A training pass of each phase, and one of an evaluation, where the model is now. None of them leaves a trace."""
    (batch, ids), where = data.example, next(learner.parameters()).device
    device = dataclasses.replace(learner.device, torch=where)
    for training, phase in [*((True, phase) for phase in (MAIN, *config.phases)), (False, MAIN)]:
        with leaving_no_trace(learner, set(learner.modules())):
            learner.train_as_given() if training else learner.eval()
            context = Context(0, config.train.max_steps or 1, training, phase, config.seed, ids, device)
            yield functools.partial(learner, device.put(copy.deepcopy(batch)), context)
