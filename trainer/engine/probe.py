"""One small forward pass before a run starts. It finds a misfit early, starts lazy modules, and leaves no trace."""

import contextlib
import copy
import functools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from trainer.config.instantiate import is_ours
from trainer.config.schema import Config
from trainer.data.seeding import derive, generator_states, seed_all
from trainer.engine.collect import needs_rows
from trainer.engine.context import Context
from trainer.engine.data import Data
from trainer.engine.learner import Learner, has_statistics
from trainer.errors import UsageError

_DEPTH = 3  # of the containers and helper objects in a module that are put back


@dataclass(frozen=True)
class Probe:
    """What the pass has shown. The defaults stand for a model that has not been tried."""

    count_per_sample: float = 1.0
    metrics: dict[str, Any] = field(default_factory=dict)
    collected: dict[str, Tensor] | None = None
    draws_globally: bool = False  # noise from a global generator, although dropout is off
    without_gradients: set[nn.Module] = field(default_factory=set)  # the norm layers that only ran under no_grad
    flops_per_sample: float = 0.0  # of a training pass; 0 if nobody asks, or they cannot be counted


def probe(config: Config, learner: Learner, data: Data) -> Probe:
    batch, places = data.example
    device, is_shipped = learner.device, is_ours(config.model) and is_ours(config.task)
    new_context = functools.partial(Context, 0, config.train.max_steps or 1, False, "main", config.seed, places, device)
    context, modes = new_context(), set()
    context._is_collecting = needs_rows(config, learner.task)
    learner.eval()
    with learner.layout.reading(), contextlib.ExitStack() as hooks:
        if not is_shipped:
            hooks.enter_context(_without_trace(learner))
        for layer in filter(has_statistics, learner.modules()):
            hooks.enter_context(layer.register_forward_pre_hook(lambda m, _: modes.add((m, torch.is_grad_enabled()))))
        seed_all(derive("probe", config.seed), device.torch)
        try:
            if is_ours(config.task):
                classes = data.splits.sizes.get("num_classes") or data.splits.sizes.get("vocab_size")
                learner.task.check(learner.model, device.put(copy.deepcopy(batch)), classes)
            was_lazy, before = any(map(is_lazy, learner.modules())), generator_states(device.torch)
            _, count, metrics = learner.score(copy.deepcopy(batch), context)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            if not is_shipped or isinstance(error, torch.OutOfMemoryError):
                raise
            raise misfit(config, str(error).splitlines()[0]) from None
        draws = not was_lazy and generator_states(device.torch) != before
        flops = _flops(lambda: learner.score(copy.deepcopy(batch), new_context())) if device.peak_flops() else 0.0
    per_sample = float(count) / len(places) if 0 < float(count) < math.inf else 1.0
    without_gradients = {layer for layer, _ in modes if (layer, True) not in modes}
    return Probe(per_sample, metrics, context._collected, draws, without_gradients, flops / len(places))


def misfit(config: Config, cause: str) -> UsageError:
    return UsageError(
        f"model={config.choices['model']} does not fit data={config.choices['data']}: {cause.rstrip('.')}. "
        "Choose a model for this kind of data, such as gpt for text, convnet for images or mlp for either."
    )


def _flops(forward: Callable[[], Any]) -> float:
    """A training pass is taken as three forward passes, as is usual for MFU."""
    from torch.utils.flop_counter import FlopCounterMode

    try:
        with FlopCounterMode(display=False) as counter:
            forward()
    except Exception:  # the pass itself has just worked, so it is the counter that cannot follow
        return 0.0
    return 3 * counter.get_total_flops()


def is_lazy(module: Any) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()  # type: ignore[misc]


@contextlib.contextmanager
def _without_trace(learner: Learner) -> Iterator[None]:
    """Puts every module and the task back as they were, so that a layer sets itself up from the first real batch."""
    modules = [module for module in learner.modules() if module is not learner]
    seen = {id(module) for module in modules}
    owners = [module for module in modules if not is_lazy(module)]
    owners += [] if isinstance(learner.task, nn.Module) else [learner.task]
    steps = [step for owner in owners for step in _ways_back(getattr(owner, "__dict__", None), _DEPTH + 1, seen)]
    try:
        yield
    finally:
        with torch.no_grad():
            for step in steps:
                step()


def _ways_back(value: Any, depth: int, seen: set[int]) -> Iterator[Callable[[], Any]]:
    """Functions that put `value`, and what is in it, back into its present state."""
    if id(value) in seen or isinstance(value, str | int | float | type | None):
        return
    seen.add(id(value))
    if type(value).__module__.startswith("torch.distributed"):  # FSDP's own state, or a shard, which no pass writes to
        return
    if isinstance(value, Tensor):
        if value.is_leaf and value.layout == torch.strided and not nn.parameter.is_lazy(value):
            data, kept = value.data, value.detach().to("cpu", copy=True)  # on the host, which has the room
            yield lambda: setattr(value, "data", data if torch.equal(data.cpu(), kept) else data.copy_(kept))
    elif isinstance(value, torch.Generator):
        yield functools.partial(value.set_state, value.get_state())
    elif isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
        owner: Any = getattr(value, "bit_generator", value)
        yield functools.partial(owner.__setstate__, copy.deepcopy(owner.__getstate__()))
    elif depth and isinstance(value, dict | list | set):
        yield value.clear
        yield functools.partial(value.extend if isinstance(value, list) else value.update, copy.copy(value))
        for item in list(value.values() if isinstance(value, dict) else value):
            yield from _ways_back(item, depth - 1, seen)
    elif depth and not callable(value) and type(getattr(value, "__dict__", None)) is dict:
        yield from _ways_back(vars(value), depth - 1, seen)
