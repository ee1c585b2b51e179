"""Metrics: means of the sums that a task returns, and metrics over a whole set from the rows that it collects."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.config.instantiate import parameters, required
from trainer.errors import UsageError, suggest
from trainer.nested import map_tensors

Rows = Mapping[str, Any]  # what a task collects from one batch: tensors and lists
MeansState = dict[str, tuple[Any, float]]  # name -> (the sum, as a number or nested lists; its count)


class Means:
    """Adds up named sums. They stay on the device until they are asked for.

    Each name has its own count, so a metric that only some batches return is not diluted.
    """

    def __init__(self, state: MeansState | None = None) -> None:
        self._totals: dict[str, tuple[Any, Any]] = {
            name: (torch.tensor(total, dtype=torch.float64), count) for name, (total, count) in (state or {}).items()
        }

    def add(self, sums: Mapping[str, Any], count: Any, prefix: str = "") -> None:
        """`sums` holds numbers, arrays or tensors of any shape, each of which may be paired with its own count."""
        for name, metric in sums.items():
            (value, own_count), (total, counted) = as_pair(metric, count), self._totals.get(prefix + name, (None, None))
            self._totals[prefix + name] = _plus(total, value), _plus(counted, own_count)

    def state_dict(self) -> MeansState:
        """Waits for the device."""
        return {
            name: (total.squeeze().tolist() if isinstance(total, Tensor) else total, float(count))
            for name, (total, count) in self._totals.items()
        }


def is_pair(metric: Any) -> bool:
    return isinstance(metric, tuple) and len(metric) == 2


def as_pair(metric: Any, count: Any) -> tuple[Any, Any]:
    """A metric's sum and its count, which is that of the loss unless the metric is such a pair already."""
    return metric if is_pair(metric) else (metric, count)


def check_numbers(metrics: Mapping[str, Any]) -> None:
    for name, metric in metrics.items():
        value, count = as_pair(metric, 1)
        try:
            torch.as_tensor(value), float(count)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(
                f"The task's metric {name} is {metric!r:.40}. Return a sum or a pair (sum, count), or leave it out."
            ) from None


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


def flat_numbers(metrics: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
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
    if isinstance(total, Tensor) and isinstance(value, Tensor):
        total = total if total.device == value.device else _wide(total, value.device)  # as after a resume
        if total.shape == value.shape:
            return total.add_(value)
    return _wide(value) if total is None else total + _wide(value)


def _wide(value: Any, device: torch.device | None = None) -> Any:
    """A copy in the widest float of its device, so that a long sum loses nothing."""
    if isinstance(value, int | float | np.number):
        return float(value)
    value = value if isinstance(value, Tensor) else torch.as_tensor(value)
    device = device or value.device
    return value.to(device, torch.float32 if device.type == "mps" else torch.float64, copy=True)


def unknown_metric(metric: str, known: Sequence[str]) -> str:
    return f"eval.metric={metric} is not a metric of this run.{suggest(metric, known)} It has {', '.join(known[:40])}."


def finalizes_rows(task: Any) -> bool:
    """Whether the task has a `finalize(means, collected)`."""
    finalize = getattr(task, "finalize", lambda means: None)
    return len(required(finalize)) > 1 or "collected" in parameters(finalize)


class Collector:
    """Takes the rows of one set in the data set's order, each once. It keeps them only if `keeps_rows`."""

    def __init__(
        self, metrics: Mapping[str, Any], keeps_rows: bool, device: torch.device, padding: Mapping[str, float]
    ) -> None:
        """`padding` has, by name, the value that fills up rows of unequal length."""
        self._padding = padding
        self._metrics, self._keeps_rows, self._device = metrics, keeps_rows, device
        self._batches: list[Rows] = []
        for metric in metrics.values():
            metric.reset()

    def add(self, rows: Rows) -> None:
        rows = _detached(rows)
        for metric in self._metrics.values():
            _feed(metric, rows, self._device)
        if self._keeps_rows:
            self._batches.append(rows_on_host(rows))

    def compute(self) -> dict[str, Any]:
        results = {name: metric.compute() for name, metric in self._metrics.items()}
        for metric in self._metrics.values():
            metric.reset()  # some hold every row
        return results

    def whole(self) -> dict[str, Any]:
        """What was collected, as one tensor or one list for each name, on the host."""
        whole: dict[str, Any] = {}
        for name in dict.fromkeys(name for batch in self._batches for name in batch):
            if any(isinstance(batch.get(name), list) for batch in self._batches):
                whole[name] = [row for batch in self._batches for row in batch.get(name, ())]
                continue
            if name in self._padding and all(name in batch and batch[name].ndim > 1 for batch in self._batches):
                rows = [row for batch in self._batches for row in batch[name]]
                whole[name] = pad_sequence(rows, batch_first=True, padding_value=self._padding[name])
                continue
            if len({batch[name].shape[1:] if name in batch else None for batch in self._batches}) > 1:
                raise UsageError(f"The task must collect {name} in every batch, in rows of one shape. Pad them.")
            whole[name] = torch.cat([batch[name] for batch in self._batches])
        return whole


def _detached(rows: Rows) -> Rows:
    """Without a graph, and in floats that NumPy knows."""
    narrow = (torch.bfloat16, torch.float16)
    return dict(map_tensors(rows, lambda tensor: (tensor.float() if tensor.dtype in narrow else tensor).detach()))


def rows_on_host(rows: Rows) -> Rows:
    return dict(map_tensors(rows, lambda tensor: tensor.detach().to("cpu", copy=True)))


def _feed(metric: Any, rows: Rows, device: torch.device) -> None:
    """Gives the metric those of the rows that it takes."""
    takes = parameters(metric.update)
    if not rows.keys() >= {*required(metric.update)}:  # a set without labels
        return
    takes_all = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in takes.values())
    taken = {name: column for name, column in rows.items() if takes_all or name in takes}
    metric.update(**map_tensors(taken, lambda tensor: tensor.to(device)))
