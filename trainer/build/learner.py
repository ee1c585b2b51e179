"""Builds the model and the task, and hands them to the strategy."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainer.build.base_model import pair_with_base
from trainer.build.carry import rescale
from trainer.build.costs import costs_on_meta
from trainer.build.model import build_model, is_on_meta
from trainer.build.no_trace import leaving_no_trace
from trainer.build.preflight import Preflight, is_lazy, run_preflight
from trainer.build.pretrained import frozen_task_parts, pretrained_parameters
from trainer.build.task import build_task, takes_model
from trainer.build.widths import Pair
from trainer.config.schema import Config
from trainer.engine.context import MAIN, Context
from trainer.engine.frozen_parts import FrozenParts
from trainer.engine.learner import Learner
from trainer.errors import UsageError
from trainer.loading.data import Data
from trainer.loading.seeding import seed_all
from trainer.parallel.prepare import prepare
from trainer.parallel.strategy import Strategy
from trainer.plan.run import synchronises_batchnorm


class BuiltLearner(NamedTuple):
    learner: Learner
    preflight: Preflight
    frozen_parts: FrozenParts
    pairs: dict[Tensor, Pair]  # with the parameters of a narrower or wider base


def build_learner(
    config: Config,
    given: Mapping[str, Any],
    data: Data,
    strategy: Strategy,
    load_first_weights: Callable[[nn.Module], None] | None,
    notes: list[str],
) -> BuiltLearner:
    """`load_first_weights` loads `train.init_from` into the model, before a task copies that as its teacher."""
    ranks = strategy.ranks
    task_node = {} if "task" in given else data.with_sizes(config.task, "task")
    copies_model = takes_model(task_node)
    copies_first_weights = copies_model and config.train.init_from is not None
    with ranks.rank_zero_first():
        seed_all(config.seed)
        model = given["model"] if "model" in given else build_model(config, data, strategy, copies_model)
        if not isinstance(model, nn.Module):
            raise UsageError(f"The model is a {type(model).__name__}; it must be a torch.nn.Module.")
        if copies_first_weights and load_first_weights and not is_on_meta(model):
            load_first_weights(model)
        task = given["task"] if "task" in given else build_task(task_node, model)
    sync_batchnorm = synchronises_batchnorm(config) and strategy.world_size > 1
    learner = Learner(model, task, strategy.device, sync_batchnorm, getattr(data.splits.train, "block_size", None))
    for name, module in learner.named_parts():
        if getattr(module, "sparse", False) is True:
            raise UsageError(f"{name} has sparse gradients, which cannot be clipped or summed. Use sparse=False.")
    if config.train.batch_size == "auto":
        strategy.check_can_retry()

    def transform() -> None:
        needs_ema_model = bool(config.hooks) and config.train.ema_decay is not None
        parts, bare = dict(learner.named_parts()), learner.unregistered_parameters()
        learner.compiler = prepare(
            learner, model, parts, strategy, bare, needs_ema_model, _passes(config, learner, data)
        )
        learner.rebind_task_buffers()

    if config.dry_run and "model" not in given and is_on_meta(learner):
        transform()
        notes.append("the model is too large for a dry run to allocate, so it has not been tried on a batch")
        flops, activations = costs_on_meta(learner, data)
        untried = Preflight(flops_per_sample=flops, activations_per_sample=activations)
        pairs = pair_with_base(config, learner, data)
        return BuiltLearner(learner, untried, FrozenParts(learner.task_module, {}, strategy), pairs)
    preflight = None
    if any(map(is_lazy, learner.modules())):  # its parameters have no shape to distribute before a first pass
        learner.to(strategy.device.torch).rebind_task_buffers()
        preflight = run_preflight(config, learner, data, contextlib.nullcontext())
    # A resume does not read train.init_from, so it could not build such a copy again.
    fingerprints = ranks.broadcast({} if ranks.rank or copies_first_weights else frozen_task_parts(config, learner))
    transform()
    if pairs := pair_with_base(config, learner, data):
        rescale(pairs, pretrained_parameters(config, learner, task_is_loaded=copies_first_weights), strategy)
    frozen_parts = FrozenParts(learner.task_module, fingerprints, strategy)
    return BuiltLearner(
        learner, preflight or run_preflight(config, learner, data, strategy.inference()), frozen_parts, pairs
    )


def _passes(config: Config, learner: Learner, data: Data) -> Iterator[Callable[[], Any]]:
    """A training pass of each phase, and one of an evaluation, where the model is now. None of them leaves a trace."""
    (batch, ids), where = data.example, next(learner.parameters()).device
    device = dataclasses.replace(learner.device, torch=where)
    for training, phase in [*((True, phase) for phase in (MAIN, *config.phases)), (False, MAIN)]:
        with leaving_no_trace(learner, set(learner.modules())):
            learner.train_as_given() if training else learner.eval()
            context = Context(0, config.train.max_steps or 1, training, phase, config.seed, ids, device)
            yield functools.partial(learner, device.put(copy.deepcopy(batch)), context)
