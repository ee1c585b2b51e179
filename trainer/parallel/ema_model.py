"""`run.ema_model`: a second model, with the averaged weights."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn


class Averages(Protocol):
    """What the EMA has for a model's parameters and buffers."""

    def average_of(self, p: Tensor) -> Tensor: ...

    def averaged_buffers(self, buffers: Sequence[Tensor | None]) -> list[Tensor | None]: ...


class EmaModel:
    """Makes that model on request, in eval mode. It shares the memory of the averages and of the frozen weights."""

    def __init__(self, model: nn.Module, ema: Averages) -> None:
        self._model, self._ema = model, ema

    def acquire(self) -> nn.Module:
        """Returns the model with the present averages."""
        buffers = list(self._model.buffers())
        averaged = dict(zip(buffers, self._ema.averaged_buffers(buffers), strict=True))
        return copy_with(self._model, lambda p: self._ema.average_of(p).to(p.dtype), averaged.__getitem__)

    def release(self) -> bool:
        """Called after each hook that had the model. Returns whether the next hook must acquire it anew."""
        return False


def copy_with(
    module: nn.Module, parameter: Callable[[Tensor], Tensor], buffer: Callable[[Tensor], Tensor | None]
) -> nn.Module:
    """A copy in eval mode, with what the two functions give for each parameter and each buffer."""
    memo: dict[int, Any] = {id(b): buffer(b) for b in module.buffers()}
    memo |= {id(p): nn.Parameter(parameter(p), False) for p in module.parameters()}
    return copy.deepcopy(module, detached_attributes(module) | memo).eval()


def detached_attributes(module: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, which cannot copy a tensor with a graph, as weight_norm keeps one."""
    values = (value for part in module.modules() for value in vars(part).values())
    return {id(value): value.detach() for value in values if isinstance(value, Tensor) and not value.is_leaf}
