"""Adds the parts to a settled run, in the order in which they need each other. All ranks call this."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainer.build.base_model import pair_with_base
from trainer.build.carry import rescale
from trainer.build.evaluator import build_evaluator
from trainer.build.learner import build_learner
from trainer.build.packing import choose_packing
from trainer.build.phases import build_phases
from trainer.build.ramps import build_ramps
from trainer.build.restore import Initial, load_raw_weights
from trainer.build.rollout import try_rollout
from trainer.build.speed import choose_compiling
from trainer.build.trial import try_learner
from trainer.build.widths import Pair
from trainer.config.instantiate import instantiate
from trainer.engine.averaging import Ema, OptimizerAverages
from trainer.engine.hooks import Hooks
from trainer.engine.requires_grad import RequiresGrad
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.seeding import derive, seed_all
from trainer.start.resume import Resume


def build(state: TrainState, given: Mapping[str, Any], resume: Resume | None, initial: Initial | None) -> None:
    """`given` has the objects that were passed to `trainer.fit`, and `initial` the weights of `train.init_from`."""
    pairs = build_first_weights(state, given, initial)
    if state.config.train.rollout.samples:  # what a rollout makes depends on the weights
        load_raw_weights(state, resume, initial)
        state.trial = try_learner(state)
    else:
        state.trial = try_learner(state)
        load_raw_weights(state, resume, initial)
    state.ranks.broadcast_tensors(state.learner.buffers())  # DDP and FSDP have done so for the parameters
    choose_packing(state)
    build_training(state, given, pairs, resume)


def build_first_weights(state: TrainState, given: Mapping[str, Any], initial: Initial | None) -> dict[Tensor, Pair]:
    """Builds the model and the task. Returns how their parameters have grown from those of `lr_scaling.base`."""
    build_learner(state, given, initial)
    if state.config.lr_scaling.base:
        try_rollout(state, is_distributed=True)
    pairs = pair_with_base(state.config, state.learner, state.data)
    rescale(pairs, state.pretrained, state.strategy)
    return pairs


def build_training(
    state: TrainState, given: Mapping[str, Any], pairs: Mapping[Tensor, Pair], resume: Resume | None
) -> None:
    """All that trains and scores a model that is there."""
    config, learner, strategy = state.config, state.learner, state.strategy
    state.phases = build_phases(state, pairs, resume)
    learner.gradient_probes = [phase.parameters[end] for phase in state.phases for end in (0, -1)]
    state.optimizer_averages = OptimizerAverages((phase.optimizer for phase in state.phases), strategy)
    _keep_frozen_parts(state)
    trained, decay = [p for p in learner.parameters() if p.requires_grad], config.train.ema_decay
    state.ema = None if decay is None else Ema(trained, learner.saved_buffers, decay, strategy)
    state.ema_model = strategy.ema_model(learner.model, state.ema) if state.ema and config.hooks else None
    state.evaluator = build_evaluator(state)
    state.hooks = _build_hooks(state, given.get("hooks", {}))
    state.ramps = build_ramps(config, state.plan.max_steps, learner, state.phases, state.ema)
    choose_compiling(state)


def _keep_frozen_parts(state: TrainState) -> None:
    learner, step = state.learner, state.progress.step
    if frozen := learner.keep_frozen_parts({p for phase in state.phases for p in phase.moving_parameters()}):
        state.notes.append(f"{len(frozen)} frozen norm layer(s) keep their statistics, the first being {frozen[0]}")
    learner.keep_frozen_parts({p for phase in state.phases for p in phase.moving_parameters(step)})


def _build_hooks(state: TrainState, given: Mapping[str, Any]) -> Hooks:
    hooks, seed, names = {}, state.config.seed, state.learner.parameter_names()
    for name, node in state.config.hooks.items():
        seed_all(derive("hook", seed, name))
        if "_target_" not in node and name not in given:
            raise UsageError(f"This run was given the hook {name}. Give it again, or drop it by hooks.{name}=null.")
        hooks[name] = given[name] if name in given else instantiate(node, f"hooks.{name}")
    flags = RequiresGrad(names, [p for p in names if p.requires_grad], [p for p in names if not p.requires_grad])
    return Hooks(hooks, seed, state.strategy, flags)
