"""Means of what a task returns, from sums that stay on the device until they are asked for."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

MeansState = dict[str, tuple[Any, float]]  # name -> (the sum, as a number or nested lists; its count)


class Means:
    """Adds up named sums. Each name has its own count, so a metric that only some batches return is not diluted."""

    def __init__(self, state: MeansState | None = None, device: torch.device | None = None) -> None:
        self._totals: dict[str, tuple[Any, Any]] = {
            name: (_wide(torch.tensor(total, dtype=torch.float64), device), count)
            for name, (total, count) in (state or {}).items()
        }

    def add(self, sums: Mapping[str, Any], count: Any, prefix: str = "") -> None:
        """`sums` holds numbers, arrays or tensors of any shape."""
        for name, value in sums.items():
            total, counted = self._totals.get(prefix + name, (None, None))
            self._totals[prefix + name] = _plus(total, value), _plus(counted, count)

    def state_dict(self) -> MeansState:
        """Waits for the device."""
        return {
            name: (total.squeeze().tolist() if isinstance(total, Tensor) else total, float(count))
            for name, (total, count) in self._totals.items()
        }


def merged(states: Iterable[MeansState]) -> MeansState:
    """The sums of several ranks, added up."""
    result: MeansState = {}
    for state in states:
        for name, (total, count) in state.items():
            old_total, old_count = result.get(name, (0.0, 0.0))
            result[name] = (np.add(old_total, total).tolist(), old_count + count)
    return result


def means_of(state: MeansState) -> dict[str, Any]:
    """A float for each sum that is a number, and a tensor for each other. With nothing counted, NaN."""
    return {
        name: (torch.tensor(total, dtype=torch.float64) if isinstance(total, list) else total) / (count or math.nan)
        for name, (total, count) in state.items()
    }


def by_parts(metrics: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """One number a name: a vector, list or dict under NAME gives NAME/0, NAME/1 or NAME/KEY."""
    return dict(_parts(metrics, prefix))


def _parts(metrics: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        value = value.squeeze().tolist() if isinstance(value, Tensor | np.ndarray) else value
        if isinstance(value, Mapping | list | tuple):
            yield from _parts(value if isinstance(value, Mapping) else dict(enumerate(value)), f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", float(value)


def _plus(total: Any, value: Any) -> Any:
    is_alike = isinstance(total, Tensor) and isinstance(value, Tensor)
    if is_alike and (total.shape, total.device) == (value.shape, value.device):
        return total.add_(value)
    return _wide(value) if total is None else total + _wide(value)


def _wide(value: Any, device: torch.device | None = None) -> Any:
    """A copy in the widest float of its device, so that a long sum loses nothing."""
    if isinstance(value, int | float | np.number):
        return float(value)
    value = value if isinstance(value, Tensor) else torch.as_tensor(value)
    device = device or value.device
    return value.to(device, torch.float32 if device.type == "mps" else torch.float64, copy=True)
