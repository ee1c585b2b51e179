"""Averaged weights: an EMA, and those of optimizers such as Schedule-Free."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.parallel.buffers import Buffers
from trainer.parallel.strategy import Strategy
from trainer.storage.shards import materialize


class Ema:
    """Averages the trained parameters and the floating-point buffers, starting at their present values.

    Weights that are averaged need statistics that are averaged too. Counters and frozen weights are the model's own.
    """

    def __init__(self, parameters: Sequence[Tensor], buffers: Buffers, decay: float, strategy: Strategy) -> None:
        self._parameters, self._buffers, self.decay, self._strategy = list(parameters), buffers, decay, strategy
        self._average_of = {p: _fp32_copy(p) for p in parameters}
        self._averages = list(self._average_of.values())
        self._are_fp32 = all(p.dtype == average.dtype for p, average in zip(parameters, self._averages, strict=True))
        self._buffer_averages: dict[int, Tensor] = {}
        self._buffer_pairs()

    @torch.no_grad()
    def update(self) -> None:
        pairs, live = self._buffer_pairs(), [*self._strategy.local_shards(self._parameters)]
        if not self._are_fp32:
            live = [p.to(average.dtype) for p, average in zip(live, self._averages, strict=True)]
        live += [buffer.to(average.dtype) for buffer, average in pairs]
        averages = [*self._strategy.local_shards(self._averages), *(average for _, average in pairs)]
        torch._foreach_lerp_(averages, live, 1 - self.decay)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The model and the task have the averaged weights meanwhile."""
        buffers, weights = self._buffers.read(), [part.data for part in self._strategy.local_shards(self._parameters)]
        averages = self._strategy.local_shards(self._averages)
        # In place, as FSDP keeps to its own memory. Only 16-bit weights need a copy: they could not hold the averages.
        held = (
            averages if self._are_fp32 else [a.to(w.dtype, copy=True) for w, a in zip(weights, averages, strict=True)]
        )
        self._buffers.write(self.averaged_buffers(buffers))
        _swap(weights, held)
        try:
            yield
        finally:
            _swap(weights, held)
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
                averages[id(value)].copy_(materialize(state[name], value))

    def _buffer_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each buffer with its average, which starts anew when the buffer takes another shape."""
        pairs = {}
        for index, buffer in enumerate(self._buffers.read()):
            if buffer is not None and buffer.is_floating_point() and id(buffer) not in pairs:
                if index not in self._buffer_averages or self._buffer_averages[index].shape != buffer.shape:
                    self._buffer_averages[index] = _fp32_copy(buffer)
                pairs[id(buffer)] = buffer, self._buffer_averages[index]
        return list(pairs.values())

    def _averaged(self) -> dict[int, Tensor]:
        """The averages, by the id of what they average."""
        averaged = {id(p): average for p, average in zip(self._parameters, self._averages, strict=True)}
        for buffer, average in self._buffer_pairs():
            # Infinities, as in an attention mask, have no average. Nor has a unit vector, as spectral norm keeps.
            is_direction = (buffer.float().norm() - 1).abs() < 1e-4
            averaged[id(buffer)] = torch.where(average.isfinite() & ~is_direction, average, buffer).to(buffer.dtype)
        return averaged


class OptimizerAverages:
    """For optimizers with `train()` and `eval()`, which train on other weights than those to be used.

    With none of those, it does nothing. The way back from `eval()` is not exact in floating point, so the training
    weights come back from a copy.
    """

    def __init__(self, optimizers: Iterable[Optimizer], strategy: Strategy) -> None:
        self._optimizers: list[Any] = [o for o in optimizers if hasattr(o, "train") and hasattr(o, "eval")]
        self._parameters = [p for o in self._optimizers for group in o.param_groups for p in group["params"]]
        self._strategy = strategy
        for optimizer in self._optimizers:
            optimizer.train()

    @contextlib.contextmanager
    def swapped_in(self, keep_edits: bool = False) -> Iterator[None]:
        """The model and the task have the averaged weights meanwhile.

        With `keep_edits`, a hook's edits survive the switch back.
        """
        training = self._copies()
        for optimizer in self._optimizers:
            optimizer.eval()
        averaged = self._copies() if keep_edits else []
        try:
            yield
        finally:
            with torch.no_grad():
                weights = self._strategy.local_shards(self._parameters)
                edited = [weight != before for weight, before in zip(weights, averaged, strict=False)]
                for optimizer in self._optimizers:
                    optimizer.train()
                for index, (weight, exact) in enumerate(zip(weights, training, strict=True)):
                    weight.copy_(torch.where(edited[index], weight, exact) if keep_edits else exact)

    def finish(self) -> None:
        """Leaves the averaged weights in the model, for whoever uses it after the run."""
        for optimizer in self._optimizers:
            optimizer.eval()

    def checkpoint_entries(self, modules: dict[str, nn.Module]) -> dict[str, Any]:
        """Each module's state with the averaged weights, and under `training_weights` those to resume from."""
        if not self._optimizers:
            return {}
        with self.swapped_in():
            averaged = {id(p): p.detach().clone() for p in self._parameters}
        entries: dict[str, Any] = {"training_weights": {part: module.state_dict() for part, module in modules.items()}}
        for part, module in modules.items():
            state = entries[part] = module.state_dict(keep_vars=True)
            state.update({name: averaged[id(value)] for name, value in state.items() if id(value) in averaged})
        return entries

    @torch.no_grad()
    def _copies(self) -> list[Tensor]:
        return [weight.clone() for weight in self._strategy.local_shards(self._parameters)]


def _swap(ones: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    for one, other in zip(ones, others, strict=True):
        kept = one.clone()
        one.copy_(other)
        other.copy_(kept)


def _fp32_copy(tensor: Tensor) -> Tensor:
    """In 16 bits, a step of 1 − decay would round to nothing."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
