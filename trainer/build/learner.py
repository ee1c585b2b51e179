"""Builds the model and the task, and hands them to the strategy."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from trainer.build.model import build_model, build_task, takes_model
from trainer.build.pretrained import frozen_task_parts, pretrained_parameters, zoo_parameters
from trainer.build.restore import Initial
from trainer.build.rollout import check_declared, try_rollout
from trainer.build.trial import is_lazy, try_learner
from trainer.engine.context import MAIN, Context
from trainer.engine.frozen_parts import FrozenParts
from trainer.engine.learner import Learner, as_module
from trainer.engine.no_trace import leaving_no_trace
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.seeding import seed_all
from trainer.parallel.prepare import prepare
from trainer.plan.run import synchronises_batchnorm
from trainer.storage.weights import widen
from trainer.torch_internals import unwrap_compiled_parts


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
        unwrap_compiled_parts(model)
        if copies_model and initial:  # before the task copies it as its teacher
            initial.load_into(model)
        task = given["task"] if "task" in given else build_task(task_node, model)
        unwrap_compiled_parts(as_module(task))
    check_declared(state, task)
    copies = _copies_of(model, as_module(task)) if initial and not copies_model else []
    if initial and copies:  # a teacher that was copied before the weights of train.init_from were there
        initial.load_into(model)
        for teacher, original in copies:
            teacher.load_state_dict(original.state_dict())
        state.notes.append("the task's copy of the model has the weights of train.init_from too")
    sync_batchnorm = synchronises_batchnorm(config) and strategy.world_size > 1
    block_size = getattr(data.splits.train, "block_size", None)
    learner = state.learner = Learner(model, task, strategy.device, sync_batchnorm, block_size)
    if any(map(is_lazy, learner.modules())):  # its parameters have no shape to distribute before a first pass
        learner.to(strategy.device.torch).rebind_task_buffers()
        try_learner(state, contextlib.nullcontext())
    if config.train.weights_dtype == "fp32" and not config.eval.only:
        _widen_trained_weights(state)
    # A resume does not read train.init_from, so it could not build such a copy again.
    fingerprints = state.ranks.broadcast(
        {} if state.ranks.rank or copies_initial or copies else frozen_task_parts(config, learner)
    )

    needs_ema_model = bool(config.hooks) and config.train.ema_decay is not None
    parts, bare = dict(learner.named_parts()), learner.unregistered_parameters()
    learner.compiler = prepare(learner, model, parts, strategy, bare, needs_ema_model, _passes(state))
    learner.rebind_task_buffers()
    state.frozen_parts = FrozenParts(learner.task_module, fingerprints, strategy)
    state.pretrained = pretrained_parameters(config, learner, task_is_loaded=copies_initial)
    state.from_a_zoo = zoo_parameters(config, learner)


def _widen_trained_weights(state: TrainState) -> None:
    """In 16 bits most updates round to nothing. A model whose own code needs 16 bits keeps them."""
    learner = state.learner
    narrow = [m for m in learner.modules() if any(p.requires_grad and p.itemsize == 2 for p in m.parameters(False))]
    if not narrow or state.config.model.get("dtype") not in (None, "auto"):
        return
    has_autocast = learner.device.precision != "fp32"  # without it, all layers need one dtype
    undo = widen(narrow if has_autocast else learner.modules())
    if not (has_autocast or any(p.is_meta for p in learner.parameters())):
        try:
            learner.to(learner.device.torch).rebind_task_buffers()
            try_learner(state, contextlib.nullcontext())
        except (RuntimeError, UsageError):
            return undo()
    state.notes.append("the weights came in 16 bits, and are trained in fp32")


def _copies_of(model: nn.Module, task: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """Each module of the task that has the very weights of the model or of a part of it, with that original."""

    def is_copy(one: nn.Module, other: nn.Module) -> bool:
        if type(one) is not type(other) or one is other or any(map(is_lazy, (*one.modules(), *other.modules()))):
            return False
        a, b = one.state_dict(), other.state_dict()
        tensors = [name for name in a if isinstance(a[name], torch.Tensor)]
        is_drawn = any(a[name].ndim > 1 and a[name].unique().numel() > 2 for name in tensors[:4])  # not a new norm
        return a.keys() == b.keys() and is_drawn and all(torch.equal(a[name].cpu(), b[name].cpu()) for name in tensors)

    def search(part: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
        if (original := next((each for each in model.modules() if is_copy(part, each)), None)) is not None:
            yield part, original
        elif part not in own:
            yield from (pair for child in part.children() for pair in search(child))

    own = set(model.modules())
    return [pair for child in task.children() for pair in search(child)]


def _passes(state: TrainState) -> Iterator[Callable[[], Any]]:
    """A training pass of each phase, and one of an evaluation, where the model is now. None of them leaves a trace."""
    try_rollout(state, is_distributed=False, is_last_try=True)
    config, learner = state.config, state.learner
    (batch, ids), where = state.data.example, next(learner.parameters()).device
    device = dataclasses.replace(learner.device, torch=where)
    for training, phase in [*((True, phase) for phase in (MAIN, *config.phases)), (False, MAIN)]:
        with leaving_no_trace(learner, set(learner.modules())):
            learner.train_as_given() if training else learner.eval()
            context = Context(0, config.train.max_steps or 1, training, phase, config.seed, ids, device)
            yield functools.partial(learner, device.put(copy.deepcopy(batch)), context)
