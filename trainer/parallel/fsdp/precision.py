"""Which weights may be gathered in 16 bits: those that autocast would cast anyway, so that nothing else is rounded."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.optim.dtypes import DTYPES
from trainer.parallel.device import Device
from trainer.torch_internals import fake_tensors, is_view

_MOST_KEPT_WHOLE = 1 / 8  # of a block's weights


def used_in_fp32(root: nn.Module, passes: Iterable[Callable[[], Any]], device: Device) -> set[Tensor]:
    """The parameters that these passes use as they are. They run on tensors without values, so size costs nothing.

    A pass ends where it needs a value. What it has not reached by then is judged as its like in another block was,
    and failing that a vector is taken to be used in fp32.
    """
    uses = _Uses(root, device)
    for run in passes:
        on_host = torch.autocast("cpu", DTYPES[device.precision])  # where the model still is
        with contextlib.suppress(Exception), torch.no_grad(), fake_tensors(), device.autocast(), on_host, uses:
            run()
    kinds: dict[Tensor, Any] = {
        p: (type(part), name, p.shape) for part in root.modules() for name, p in part.named_parameters("", False)
    }
    wide, narrow = ({kinds[p] for p in found} for found in (uses.wide, uses.narrow))

    def is_wide(p: Tensor) -> bool:
        if p in uses.wide or p in uses.narrow:
            return p in uses.wide
        return kinds[p] in wide or (kinds[p] not in narrow and p.ndim < 2)

    return {p for p in kinds if p.is_floating_point() and p.dtype != DTYPES[device.precision] and is_wide(p)}


def can_narrow(parameters: Sequence[Tensor], wide: set[Tensor]) -> bool:
    """Whether so few of a block's weights need fp32 that every rank can keep those whole."""
    return sum(p.numel() for p in parameters if p in wide) <= _MOST_KEPT_WHOLE * sum(p.numel() for p in parameters)


class _Uses(TorchFunctionMode):
    def __init__(self, root: nn.Module, device: Device) -> None:
        super().__init__()
        self._device = device
        self._parameters: dict[Tensor, Tensor] = {p: p for p in root.parameters()}  # also by their views
        self.wide: set[Tensor] = set()
        self.narrow: set[Tensor] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, inputs = function(*args, **kwargs or {}), list(_tensors([*args, *(kwargs or {}).values()]))
        used = [self._parameters[tensor] for tensor in inputs if tensor in self._parameters]
        for output in _tensors([result]) if used else ():
            if len(inputs) == 1 and (output is inputs[0] or is_view(output)):
                self._parameters[output] = used[0]
            elif output.dtype == DTYPES[self._device.precision] and torch.is_autocast_enabled(self._device.torch.type):
                is_norm = "norm" in getattr(function, "__name__", "")  # which reads its gain in fp32 for any input
                (self.wide if is_norm else self.narrow).update(used)
            else:
                self.wide.update(used)
        return result


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
