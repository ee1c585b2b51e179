"""The coordinate check (Yang et al., arXiv 2203.03466): if settings carry, what each module does is flat in width."""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.build.model import instantiate_model
from trainer.build.phases import CONSTANT_SCHEDULER, build_phases
from trainer.build.run import build_first_weights
from trainer.build.trial import try_learner
from trainer.config.instantiate import without_pretrained
from trainer.config.layers import combine, flatten, nested
from trainer.config.schema import Config
from trainer.engine.averaging import OptimizerAverages
from trainer.engine.context import MAIN, Contexts
from trainer.engine.learner import Learner
from trainer.engine.phase import train_only
from trainer.engine.state import Progress, TrainState
from trainer.errors import RunError, UsageError
from trainer.loading.data import Data
from trainer.loading.order import MicroBatch
from trainer.parallel.launcher import RankInfo
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy
from trainer.plan.batch import BatchSplit

_UPDATES, _SAMPLES, _DEPTH = 3, 8, 4
_MAX_PARAMETERS = 30e6  # of the widest model that is tried
_WINDOW = 64  # tokens
_MAX_FLOPS = 5e10  # of one sample in that model
_SLOPE = 0.35  # of a size against the width, both in logarithms; a missing rule gives 0.5 or 1
_VANISHING_SLOPE = -0.6  # at small widths, a right update still has a part that falls as width^-0.5
_NAMES_SHOWN = 4
_LIGHT: dict[str, Any] = dict.fromkeys(["hardware.compile", "hardware.recompute", "hardware.cuda_graph"], False)
_LIGHT |= dict.fromkeys(["train.batch_size", "train.grad_accum", "train.init_from"]) | {"hardware.precision": "fp32"}


def coordinate_check(state: TrainState) -> str:
    """Its findings as text, or nothing for a run that carries no settings in width. One rank runs it by itself."""
    config, base = state.config, state.config.lr_scaling.base
    if base is None or not base.model:
        return ""
    try:
        widths = _widths(config, base.model)
        if not widths:
            return "Coordinate check: not made, since no whole number among the base's keys sets a width."
        if (data := _short_samples(state)) is None:
            return "Coordinate check: not made, since a sample takes too long. Plan a run on smaller ones to have it."
        # Far below the base's width its rates and initial weights are too large, so the narrowest takes its place.
        narrowest = widths[min(widths)]
        measured = {multiple: _measure(state, data, sizes, narrowest) for multiple, sizes in widths.items()}
    except (UsageError, RunError) as error:
        return f"Coordinate check: not made. At one of its widths: {error}"
    slopes = _slopes(measured)
    findings = {
        "activations grow with width in": [(name, size) for name, (size, _) in slopes.items() if size > _SLOPE],
        "updates grow with width in": [(name, s) for name, (size, s) in slopes.items() if s > _SLOPE >= size],
        "updates vanish with width in": [
            (name, change) for name, (_, change) in slopes.items() if change < _VANISHING_SLOPE
        ],
    }
    title = f"Coordinate check, {_UPDATES} updates at {', '.join(f'{m:g}' for m in widths)} times the base's width"
    lines = [f"  {what} {_listed(found)}" for what, found in findings.items() if found]
    if not lines:
        return f"{title}: passed. The activations and updates of all {len(slopes)} modules keep their size."
    return "\n".join([f"{title}: FAILED, so settings may not transfer.", *lines])


def _widths(config: Config, base: Mapping[str, Any]) -> dict[float, dict[str, Any]]:
    """The model's keys at a few multiples of the base's width, with at most a few blocks."""

    def shapes(sizes: Mapping[str, Any]) -> dict[str, int]:
        node = combine([config.model, base, *(nested(key, value) for key, value in sizes.items())])
        with torch.device("meta"):
            model = instantiate_model(config, without_pretrained(node, for_checkpoint=False))
        return {name: p.numel() for name, p in model.named_parameters()}

    def sets_depth(key: str, other: Any) -> bool:
        with contextlib.suppress(Exception):  # many a number, as that of heads, may not change by itself
            return shapes({key: other}).keys() != names
        return False

    own, names = dict(flatten(config.model)), shapes({}).keys()
    whole = {key: value for key, value in flatten(combine([config.model, base])) if _holds_integers(value)}
    deep = [key for key, value in whole.items() if type(value) is int and value > _DEPTH and sets_depth(key, _DEPTH)]
    grown = {key: value for key, value in whole.items() if value != own.get(key) and key not in deep}
    keys = {key: value for key, value in grown.items() if not sets_depth(key, _times(value, 2))}
    base = combine([base, *(nested(key, _DEPTH) for key in deep)])
    at_base = shapes({})
    if not keys or shapes({key: _times(value, 2) for key, value in keys.items()}) == at_base:
        return {}
    top = min(8, 2 ** math.floor(math.log2(_MAX_PARAMETERS / sum(at_base.values())) / 2))
    multiples = [top / divisor for divisor in (8, 4, 2, 1) if divisor < 8 or top == 8]
    return {m: combine([base, *(nested(key, _times(value, m)) for key, value in keys.items())]) for m in multiples}


def _holds_integers(value: Any) -> bool:
    return all(type(item) is int for item in (value if isinstance(value, list) else [value]))


def _times(value: Any, multiple: float) -> Any:
    return [_times(item, multiple) for item in value] if isinstance(value, list) else max(1, round(value * multiple))


def _short_samples(state: TrainState) -> Data | None:
    """The run's data, with long windows of tokens cut short. None if its samples are too costly all the same."""
    config, data = state.config, state.data
    if "block_size" in config.data and data.splits.sizes.get("block_size", 0) > _WINDOW:
        short = config.with_values({"data.block_size": _WINDOW, "hardware.workers": 0})
        return Data(short, {}, Ranks(RankInfo()), state.strategy.device)
    parameters = sum(p.numel() for p in state.learner.parameters())
    return data if state.trial.flops_per_sample * min(1, _MAX_PARAMETERS / parameters) <= _MAX_FLOPS else None


def _measure(
    state: TrainState, data: Data, sizes: Mapping[str, Any], base: Mapping[str, Any]
) -> dict[str, tuple[float, float]]:
    """Each module's mean absolute output after a few updates at the peak learning rate, and its change."""
    rules = [rule.model_dump() | {"start_step": 0, "optional": True} for rule in state.config.param_groups.rules]
    values: dict[str, Any] = {
        "model": combine([state.config.model, sizes]),
        "scheduler": CONSTANT_SCHEDULER,
        "param_groups.rules": rules,
        "lr_scaling.base.model": base,
    }
    values |= {f"phases.{name}.scheduler": None for name in state.config.phases}
    config = state.config.with_values(_LIGHT | values)
    device = replace(state.strategy.device, precision="fp32")
    strategy = Strategy(Ranks(RankInfo()), device, config.hardware)
    plan = replace(state.plan, batch=BatchSplit(state.plan.batch.effective, 1, 1))
    small = TrainState(config, plan, data, strategy, Progress())
    growth = build_first_weights(small, {}, None)
    small.trial = try_learner(small)
    phases = build_phases(small, growth, None)
    OptimizerAverages([phase.optimizer for phase in phases], strategy)  # puts those that have one in train mode
    trained = [p for phase in phases for p in phase.parameters]
    learner, contexts = small.learner, Contexts(0, plan.max_steps, True, MAIN, config.seed, 0, device)
    before = _outputs(learner, _batch(data, 0), contexts)
    for step, phase in itertools.product(range(_UPDATES), phases):
        learner.train()
        train_only(phase.parameters, trained)
        now = replace(contexts, step=step, phase=phase.name, position=step)
        phase.updater.step(phase.updater.accumulate([_batch(data, step)], now, None), lambda: 0)
    after = _outputs(learner, _batch(data, 0), contexts)
    pairs = {
        name: (after[name], old) for name, old in before.items() if name in after and after[name].shape == old.shape
    }
    return {name: (new.abs().mean().item(), (new - old).abs().mean().item()) for name, (new, old) in pairs.items()}


def _batch(data: Data, number: int) -> MicroBatch:
    return data.trial_batch(range(number * _SAMPLES, (number + 1) * _SAMPLES), _SAMPLES * _UPDATES, 0)


@torch.no_grad()
def _outputs(learner: Learner, batch: MicroBatch, contexts: Contexts) -> dict[str, Tensor]:
    """Of the modules that have weights of their own, in train mode for BatchNorm's sake, under the same dropout."""
    outputs: dict[str, Tensor] = {}
    with contextlib.ExitStack() as hooks:
        for name, module in _with_weights(learner):

            def keep(_: nn.Module, __: Any, output: Any, name: str = name) -> None:
                if isinstance(output := output[0] if isinstance(output, tuple) else output, Tensor):
                    outputs[name] = output.flatten()[:: max(1, output.numel() // 2**16) | 1].float().clone()

            hooks.enter_context(module.register_forward_hook(keep))
        learner.train()
        learner.score(batch.data, contexts.for_micro_batch(0, batch.sample_ids))
    return outputs


def _with_weights(learner: Learner) -> Iterator[tuple[str, nn.Module]]:
    for name, module in learner.model.named_modules():
        if not name or any(True for _ in module.parameters(recurse=False)):
            yield name or "the model's output", module


def _slopes(measured: Mapping[float, Mapping[str, tuple[float, float]]]) -> dict[str, tuple[float, float]]:
    """NaN where a value is 0, as for a frozen module. One that is not finite has grown."""
    slopes, x = {}, np.log(list(measured))
    for name in next(iter(measured.values())):
        if all(name in one for one in measured.values()):
            y = np.nan_to_num([one[name] for one in measured.values()], nan=1e30, posinf=1e30)  # (widths, 2)
            size, change = (np.polyfit(x, np.log(column), 1)[0] if column.all() else math.nan for column in y.T)
            slopes[name] = float(size), float(change)
    return slopes


def _listed(found: list[tuple[str, float]]) -> str:
    worst = collections.Counter({name: abs(slope) for name, slope in found}).most_common(_NAMES_SHOWN)
    shown = [f"{name} (as width^{slope:.1f})" for name, slope in found if name in dict(worst) or name == found[0][0]]
    return ", ".join(shown) + (f" and {len(found) - len(shown)} more" if len(found) > len(shown) else "")
