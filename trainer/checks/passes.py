"""What the checks share that compare passes: ranks that fail together, and differences beyond rounding."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from trainer.engine.auto_batch import AnotherRankRanOut, is_out_of_memory
from trainer.engine.phase import Phase
from trainer.engine.state import TrainState
from trainer.loading.workers import explain_worker_death

_T = TypeVar("_T")
Values = dict[str, Tensor]  # the loss, this rank's part of each gradient, and the like


class Failed(Exception):
    """The passes have failed on some rank, and all ranks know it. Its text is the cause."""

    is_out_of_memory = False


def on_all_ranks(state: TrainState, passes: Callable[[], _T], is_training: bool = True) -> _T:
    """Returns what the passes return, if they succeed on all ranks."""
    cause, is_agreed = None, False
    try:
        result = passes()
    except Exception as error:
        if explain_worker_death(error) is not error:  # torch raises that wherever the process happens to be
            raise
        is_agreed, first_line = isinstance(error, AnotherRankRanOut), str(error).strip().partition("\n")[0]
        cause = is_agreed or is_out_of_memory(error), f"{type(error).__name__}: {first_line:.200}".rstrip(".: ")
    agree = state.strategy.any_rank_failed if is_training else lambda own: state.ranks.all_reduce_max([own])[0]
    if not (is_agreed or agree(cause is not None)):
        return result
    causes = sorted(filter(None, state.ranks.all_gather(cause)))
    failure = Failed(causes[0][1])
    failure.is_out_of_memory = causes[0][0]
    raise failure


def gradients(state: TrainState, phase: Phase) -> Values:
    named = {f"the gradient of {name}": p.grad for p, name in phase.updater.names.items() if p.grad is not None}
    return dict(zip(named, state.strategy.local_shards(list(named.values())), strict=True))


def largest_error(state: TrainState, found: Mapping[str, Tensor], right: Mapping[str, Tensor]) -> tuple[float, str]:
    """The relative error and its name, over all ranks. A tiny gradient is measured against the largest."""
    sizes = {name: float(tensor.norm()) for name, tensor in right.items()}
    sizes = {name: size for name, size in sizes.items() if math.isfinite(size)}  # fp16 may overflow at first
    floor = 1e-2 * max((size for name, size in sizes.items() if "gradient" in name), default=0) + 1e-6
    errors = [(0.0, "")]
    for name, size in sizes.items():
        error = float((right[name] - found.get(name, 0)).norm()) / (size + floor)
        errors.append((math.inf if math.isnan(error) else error, name))
    return max(state.ranks.all_gather(max(errors)))


@contextlib.contextmanager
def rounded_otherwise(state: TrainState, eps: float) -> Iterator[None]:
    """Meanwhile each weight is off by about that share. It shows how much a model magnifies any rounding."""
    shards = state.strategy.local_shards([p for p in state.learner.parameters() if p.is_floating_point()])
    weights = [shard.detach() for shard in shards]
    kept = [weight.to("cpu", copy=True) for weight in weights]
    for weight in weights:
        weight.mul_(torch.empty_like(weight).uniform_(1 - eps, 1 + eps))
    try:
        yield
    finally:
        for weight, value in zip(weights, kept, strict=True):
            weight.copy_(value)
