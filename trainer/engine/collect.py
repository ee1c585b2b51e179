"""Metrics over a whole set, from the rows that a task collects."""

import copy
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from trainer.config.instantiate import instantiate, parameters, required
from trainer.config.schema import Config
from trainer.errors import UsageError

Rows = Mapping[str, Tensor]


def finalizes_rows(task: Any) -> bool:
    """Whether the task has a `finalize(means, collected)`."""
    finalize = getattr(task, "finalize", lambda means: None)
    return len(required(finalize)) > 1 or "collected" in parameters(finalize)


def needs_rows(config: Config, task: Any) -> bool:
    return bool(config.eval.metrics) or config.eval.predictions or finalizes_rows(task)


def build_metrics(nodes: Mapping[str, Any], example: Rows, device: torch.device) -> dict[str, Any]:
    """The torchmetrics metrics of `eval.metrics`, each tried on the rows of the first look at the model."""
    metrics = {}
    for name, node in nodes.items():
        key = f"eval.metrics.{name}"
        metric = instantiate(node, key)
        if not all(hasattr(metric, method) for method in ("update", "compute", "reset")):
            raise UsageError(f"{key} is a {type(metric).__name__}. It needs a torchmetrics metric.")
        # Rank 0 alone is given the rows, so there is nothing for a metric to synchronise.
        for part in metric.to(device).modules() if isinstance(metric, torch.nn.Module) else ():
            vars(part).update(sync_on_compute=False, _to_sync=False)  # torchmetrics copies the one to the other
        if not example or (missing := [argument for argument in required(metric.update) if argument not in example]):
            raise UsageError(
                f"{key} needs {', '.join(missing) if example else 'rows'}, and the task collects "
                f"{', '.join(example) or 'nothing'}. Call context.collect(...) in the task, with those names."
            )
        try:
            _update(copy.deepcopy(metric), _plain(example), device)
        except (ValueError, RuntimeError, IndexError) as error:
            shapes = ", ".join(f"{column} {tuple(rows.shape)} {rows.dtype}" for column, rows in example.items())
            raise UsageError(f"{key} does not fit what the task collects ({shapes}): {error}") from None
        metrics[name] = metric
    return metrics


class Collector:
    """Takes the rows of one set in the data set's order, each sample once. It keeps them only if `keeps_rows`."""

    def __init__(self, metrics: Mapping[str, Any], keeps_rows: bool, device: torch.device) -> None:
        self._metrics, self._keeps_rows, self._device = metrics, keeps_rows, device
        self._batches: list[Rows] = []
        for metric in metrics.values():
            metric.reset()

    def add(self, rows: Rows) -> None:
        rows = _plain(rows)
        for metric in self._metrics.values():
            _update(metric, rows, self._device)
        if self._keeps_rows:
            self._batches.append({name: tensor.to("cpu", copy=True) for name, tensor in rows.items()})

    def compute(self) -> dict[str, Any]:
        results = {name: metric.compute() for name, metric in self._metrics.items()}
        for metric in self._metrics.values():
            metric.reset()  # some hold every row
        return results

    def whole(self) -> dict[str, Tensor]:
        """What was collected, as one tensor for each name, on the host."""
        whole = {}
        for name in dict.fromkeys(name for batch in self._batches for name in batch):
            if len({batch[name].shape[1:] if name in batch else None for batch in self._batches}) > 1:
                raise UsageError(f"The task must collect {name} in every batch, in rows of one shape. Pad them.")
            whole[name] = torch.cat([batch[name] for batch in self._batches])
        return whole


def _plain(rows: Rows) -> Rows:
    """Without a graph, and in floats that NumPy knows."""
    narrow = (torch.bfloat16, torch.float16)
    return {name: (tensor.float() if tensor.dtype in narrow else tensor).detach() for name, tensor in rows.items()}


def _update(metric: Any, rows: Rows, device: torch.device) -> None:
    """Gives the metric those of the rows that it takes."""
    takes = parameters(metric.update)
    takes_all = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in takes.values())
    metric.update(**{name: tensor.to(device) for name, tensor in rows.items() if takes_all or name in takes})
