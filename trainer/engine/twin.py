"""`run.ema_model`: a second model, with the averaged weights."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from trainer.engine.ema import Ema


class Twin:
    """Makes that model on request, in eval mode. It shares the memory of the averages and of the frozen weights."""

    def __init__(self, model: nn.Module, ema: Ema) -> None:
        self._model, self._ema = model, ema

    def lend(self) -> nn.Module:
        """Returns the model with the present averages."""
        buffers = list(self._model.buffers())
        averaged = dict(zip(buffers, self._ema.averaged_buffers(buffers), strict=True))
        return copy_with(self._model, lambda p: self._ema.average_of(p).to(p.dtype), averaged.__getitem__)

    def take_back(self) -> bool:
        """Called after each hook while the model is lent. Returns whether the next hook must borrow it anew."""
        return False


def copy_with(
    module: nn.Module, parameter: Callable[[Tensor], Tensor], buffer: Callable[[Tensor], Tensor | None]
) -> nn.Module:
    """A copy in eval mode, with what the two functions give for each parameter and each buffer."""
    memo: dict[int, Any] = {id(b): buffer(b) for b in module.buffers()}
    memo |= {id(p): nn.Parameter(parameter(p), False) for p in module.parameters()}
    for part in module.modules():  # a tensor with a graph, as weight_norm keeps one, cannot be copied
        memo |= {id(value): value.detach() for value in vars(part).values() if isinstance(value, Tensor)}
    return copy.deepcopy(module, memo).eval()
