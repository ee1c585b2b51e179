"""What gets a gradient is trained, and what is trained can move."""

from trainer.build.optimizer import first_matches
from trainer.engine.context import MAIN
from trainer.engine.phase import config_key
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.start.decide import Start


def check_gradients_are_dense(state: TrainState) -> None:
    for name, module in state.learner.named_parts():
        if getattr(module, "sparse", False) is True:
            raise UsageError(f"{name} has sparse gradients, which cannot be clipped or summed. Use sparse=False.")


def check_learning_rates(state: TrainState, start: Start) -> None:
    """Refuses a default learning rate for pretrained weights, which a few updates at it can destroy."""
    config, names, pretrained = state.config, state.learner.parameter_names(), state.pretrained
    own_rate = {p for p, rule in first_matches(config.param_groups.rules, names).items() if rule.lr is not None}
    for phase in state.phases:
        key = config_key(phase.name, "optimizer")
        optimizer = config.optimizer if phase.name == MAIN else config.phases[phase.name].optimizer
        is_default = start.is_open(f"{key}.{'lr' if optimizer.lr else 'blr'}")
        if is_default and any(p in pretrained and p not in own_rate for p in phase.moving_parameters()):
            origin = "come from train.init_from" if config.train.init_from else "are pretrained"
            raise UsageError(
                f"The weights {origin}, and {phase.plan.peak_lr:.3g} is a learning rate for training from scratch, "
                f"which can destroy them. Set {key}.lr. With AdamW, usual values are 2e-5 for all weights of a "
                "language model, 2e-4 for LoRA, and 1e-4 to 1e-3 for an image model."
            )
