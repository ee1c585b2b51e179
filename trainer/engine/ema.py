"""An exponential moving average of the weights."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.engine.buffers import Buffers


class Ema:
    """Averages the trained parameters and the floating-point buffers, starting at their present values.

    Weights that are averaged need statistics that are averaged too. Counters and frozen weights are the model's own.
    """

    def __init__(self, parameters: Sequence[Tensor], buffers: Buffers, decay: float) -> None:
        self._parameters, self._buffers, self._decay = parameters, buffers, decay
        self._averages = [_wide(p) for p in parameters]
        self._are_wide = all(p.dtype == average.dtype for p, average in zip(parameters, self._averages, strict=True))
        self._buffer_averages: dict[int, Tensor] = {}
        self._buffer_pairs()

    @torch.no_grad()
    def update(self) -> None:
        pairs, live = self._buffer_pairs(), list(self._parameters)
        if not self._are_wide:
            live = [p.to(average.dtype) for p, average in zip(live, self._averages, strict=True)]
        live += [buffer.to(average.dtype) for buffer, average in pairs]
        torch._foreach_lerp_([*self._averages, *(average for _, average in pairs)], live, 1 - self._decay)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The model and the task have the averaged weights meanwhile."""
        averaged, raw, buffers = self._averaged(), [p.data for p in self._parameters], self._buffers.read()
        for p in self._parameters:
            p.data = averaged[id(p)].to(p.dtype)
        self._buffers.write([averaged.get(id(buffer), buffer) for buffer in buffers])
        try:
            yield
        finally:
            self._buffers.write(buffers)
            for p, data in zip(self._parameters, raw, strict=True):
                p.data = data

    def twin_of(self, module: nn.Module) -> nn.Module:
        """A second module with the averaged weights, in eval mode. It shares their memory, and the frozen weights'."""
        averaged = self._averaged()
        memo: dict[int, Any] = {id(b): averaged.get(id(b), b) for b in module.buffers()}
        memo |= {id(p): nn.Parameter(averaged.get(id(p), p).to(p.dtype), False) for p in module.parameters()}
        for part in module.modules():  # a tensor with a graph, as weight_norm keeps one, cannot be copied
            memo |= {id(value): value.detach() for value in vars(part).values() if isinstance(value, Tensor)}
        return copy.deepcopy(module, memo).eval()

    def state_of(self, module: nn.Module) -> dict[str, Tensor]:
        """The module's whole state_dict, with the averages in it."""
        averaged, state = self._averaged(), module.state_dict(keep_vars=True)
        state.update({name: averaged[id(value)] for name, value in state.items() if id(value) in averaged})
        return state

    @torch.no_grad()
    def load(self, module: nn.Module, state: Mapping[str, Tensor]) -> None:
        pairs = [*zip(self._parameters, self._averages, strict=True), *self._buffer_pairs()]
        averages = {id(live): average for live, average in pairs}
        for name, value in module.state_dict(keep_vars=True).items():
            if id(value) in averages:
                averages[id(value)].copy_(state[name])

    def _buffer_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each buffer with its average, which starts anew when the buffer takes another shape."""
        pairs = {}
        for index, buffer in enumerate(self._buffers.read()):
            if buffer is not None and buffer.is_floating_point() and id(buffer) not in pairs:
                if index not in self._buffer_averages or self._buffer_averages[index].shape != buffer.shape:
                    self._buffer_averages[index] = _wide(buffer)
                pairs[id(buffer)] = buffer, self._buffer_averages[index]
        return list(pairs.values())

    def _averaged(self) -> dict[int, Tensor]:
        """The averages, by the id of what they average."""
        averaged = {id(p): average for p, average in zip(self._parameters, self._averages, strict=True)}
        for buffer, average in self._buffer_pairs():
            # Infinities, as in an attention mask, have no average.
            averaged[id(buffer)] = torch.where(average.isfinite(), average, buffer).to(buffer.dtype)
        return averaged


def _wide(tensor: Tensor) -> Tensor:
    """In 16 bits, a step of 1 − decay would round to nothing."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
