"""What gets a gradient is trained, and what is trained can move."""

import copy

import torch
from torch import Tensor, nn

from trainer.build.optimizer import first_matches
from trainer.engine.attributes import Attributes
from trainer.engine.context import MAIN, Context
from trainer.engine.no_trace import leaving_no_trace, unsaved_modules
from trainer.engine.phase import config_key
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.parallel.graph import parameters_reached_by
from trainer.start.decide import Start


def check_gradients_are_dense(state: TrainState) -> None:
    for name, module in state.learner.named_parts():
        if getattr(module, "sparse", False) is True:
            raise UsageError(f"{name} has sparse gradients, which cannot be clipped or summed. Use sparse=False.")


class _Leaves:
    """Refuses a parameter that gets a gradient in two passes, and is none of the model's or the task's."""

    def __init__(self, state: TrainState) -> None:
        self._state, self._passes = state, 0
        self.strays: set[Tensor] = set()

    def see(self, loss: Tensor) -> bool:
        """Returns whether it wants to see another pass."""
        learner, self._passes = self._state.learner, self._passes + 1
        leaves = parameters_reached_by(loss) - {*learner.parameters(), *self._state.strategy.working_parameters()}
        strays = {leaf for leaf in leaves if isinstance(leaf, nn.Parameter) or leaf.numel() == 1}  # not an input
        for leaf in strays & self.strays:
            names = Attributes({"model": learner.model, "task": learner.task}).tensors
            raise UsageError(
                f"{names.get(leaf, f'A tensor of shape {tuple(leaf.shape)}')} gets a gradient, but is no parameter of "
                "the model or the task, so it would be neither trained nor saved. Make it an nn.Parameter among their "
                "attributes, with nn.ModuleDict or nn.ModuleList for a dict or a list. If it is meant to stay as it "
                "is, call requires_grad_(False) on it."
            )
        self.strays = strays
        return bool(strays) and self._passes < 2


def check_leaves(state: TrainState) -> None:
    """Before the run, in the loss of an evaluation. The first updates then show those of training."""
    learner, (batch, ids) = state.learner, state.data.example
    if state.config.eval.only:
        return
    if state.strategy.shards == 1 and state.trial.has_graph:
        leaves = _Leaves(state)
        with leaving_no_trace(learner, unsaved_modules(learner)):
            facts = (0, state.plan.max_steps, False, MAIN, state.config.seed, ids, learner.device)
            while leaves.see(learner.eval().score(copy.deepcopy(batch), Context(*facts))[0]):
                pass
    watch_leaves(state)


def watch_leaves(state: TrainState) -> None:
    for phase in state.phases:
        objective = phase.updater.objective
        objective.watch = objective.watch or _Leaves(state).see


def check_replicas_agree(state: TrainState) -> None:
    """DDP exchanges gradients alone, so weights that code changes on one rank would drift apart unseen."""
    if state.ranks.world_size == 1 or state.strategy.shards > 1:
        return
    names = {p: name for phase in state.phases for p, name in phase.updater.names.items()}
    norms = torch.stack(state.ranks.all_gather(torch.stack([p.detach().norm().double() for p in names]).cpu()))
    for name, differs in zip(names.values(), norms.std(0) > 1e-5 * norms.mean(0), strict=True):  # (parameters,)
        if differs:
            raise UsageError(
                f"{name} differs between the ranks, so something other than the optimizer has changed it on some. "
                "Make that change in an after_update hook, in the same way on every rank."
            )


def without_gradients(state: TrainState) -> str | None:
    """After an update. It is no mistake by itself, as an expert or a head may be used only now and then."""
    names = state.phases[0].updater.names
    unused = [p for p in state.phases[0].parameters_at(0) if p.grad is None]
    share = sum(p.numel() for p in unused) / sum(p.numel() for p in names)
    if share < 0.05:
        return None
    return f"Note: {share:.0%} of the trained weights got no gradient in the first update, such as {names[unused[0]]}."


def check_learning_rates(state: TrainState, start: Start) -> None:
    """Refuses a default learning rate for pretrained weights, which a few updates at it can destroy."""
    config, names, pretrained = state.config, state.learner.parameter_names(), state.pretrained | state.from_a_zoo
    own_rate = {p for p, rule in first_matches(config.param_groups.rules, names).items() if rule.lr is not None}
    for phase in state.phases:
        key = config_key(phase.name, "optimizer")
        optimizer = config.optimizer if phase.name == MAIN else config.phases[phase.name].optimizer
        is_default = start.is_open(f"{key}.{'lr' if optimizer.lr else 'blr'}")
        if is_default and any(p in pretrained and p not in own_rate for p in phase.moving_parameters()):
            origin = "come from train.init_from" if config.train.init_from else "are pretrained"
            origin = origin if pretrained == state.pretrained else "come from a model zoo, so they may be pretrained"
            raise UsageError(
                f"The weights {origin}, and {phase.plan.peak_lr:.3g} is a learning rate for training from scratch, "
                f"which can destroy them. Set {key}.lr. With AdamW, usual values are 2e-5 for all weights of a "
                "language model, 2e-4 for LoRA, and 1e-4 to 1e-3 for an image model."
            )
