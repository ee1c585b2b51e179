"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from trainer.checkpoint.shards import placed
from trainer.engine.buffers import Buffers
from trainer.hardware.layout import Layout


class Ema:
    """Averages the trained parameters and the floating-point buffers, starting at their present values.

    Weights that are averaged need statistics that are averaged too. Counters and frozen weights are the model's own.
    """

    def __init__(self, parameters: Sequence[Tensor], buffers: Buffers, decay: float, layout: Layout) -> None:
        self._parameters, self._buffers, self._decay, self._layout = list(parameters), buffers, decay, layout
        self._average_of = {p: _wide(p) for p in parameters}
        self._averages = list(self._average_of.values())
        self._are_wide = all(p.dtype == average.dtype for p, average in zip(parameters, self._averages, strict=True))
        self._buffer_averages: dict[int, Tensor] = {}
        self._buffer_pairs()

    @torch.no_grad()
    def update(self) -> None:
        pairs, live = self._buffer_pairs(), [*self._layout.local(self._parameters)]
        if not self._are_wide:
            live = [p.to(average.dtype) for p, average in zip(live, self._averages, strict=True)]
        live += [buffer.to(average.dtype) for buffer, average in pairs]
        averages = [*self._layout.local(self._averages), *(average for _, average in pairs)]
        torch._foreach_lerp_(averages, live, 1 - self._decay)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The model and the task have the averaged weights meanwhile."""
        buffers, weights = self._buffers.read(), [part.data for part in self._layout.local(self._parameters)]
        averages = self._layout.local(self._averages)
        # In place, as FSDP keeps to its own memory. Only 16-bit weights need a copy: they could not hold the averages.
        held = (
            averages if self._are_wide else [a.to(w.dtype, copy=True) for w, a in zip(weights, averages, strict=True)]
        )
        self._buffers.write(self.averaged_buffers(buffers))
        _exchange(weights, held)
        try:
            yield
        finally:
            _exchange(weights, held)
            self._buffers.write(buffers)

    def average_of(self, p: Tensor) -> Tensor:
        return self._average_of.get(p, p)

    def averaged_buffers(self, buffers: Sequence[Tensor | None]) -> list[Tensor | None]:
        averaged = self._averaged()
        return [averaged.get(id(buffer), buffer) for buffer in buffers]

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
                averages[id(value)].copy_(placed(state[name], value))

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


def _exchange(ones: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    for one, other in zip(ones, others, strict=True):
        kept = one.clone()
        one.copy_(other)
        other.copy_(kept)


def _wide(tensor: Tensor) -> Tensor:
    """In 16 bits, a step of 1 − decay would round to nothing."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
