"""An exponential moving average of the trained parameters, which starts at their first values."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn


class Ema:
    def __init__(self, modules: nn.Module, decay: float) -> None:
        self._modules, self._decay = modules, decay
        self._live: list[Tensor] = [p for p in modules.parameters() if p.requires_grad]
        # In 16 bits, a step of 1 − decay would round to nothing.
        self._averages = [p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True) for p in self._live]

    @torch.no_grad()
    def update(self) -> None:
        live = [p.to(average.dtype) for p, average in zip(self._live, self._averages, strict=True)]
        torch._foreach_lerp_(self._averages, live, 1 - self._decay)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        raw = [p.data for p in self._live]
        for p, average in zip(self._live, self._averages, strict=True):
            p.data = average.to(p.dtype)
        try:
            yield
        finally:
            for p, data in zip(self._live, raw, strict=True):
                p.data = data

    def state_of(self, module: nn.Module) -> dict[str, Tensor]:
        """The module's whole state_dict, with averages in place of the trained parameters."""
        averages = {id(p): average for p, average in zip(self._live, self._averages, strict=True)}
        state = module.state_dict(keep_vars=True)
        return {name: averages.get(id(value), value) for name, value in state.items()}

    @torch.no_grad()
    def load(self, module: nn.Module, state: Mapping[str, Tensor]) -> None:
        averages = {id(average) for average in self._averages}
        for name, value in self.state_of(module).items():
            if id(value) in averages:
                value.copy_(state[name])
