"""Builds a run's data, and hides whether it is map-style or a stream."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from trainer.config.instantiate import instantiate, locate, required
from trainer.config.plan import Plan
from trainer.config.schema import Config
from trainer.data import inspect, loader
from trainer.data.base import Splits
from trainer.data.order import Order
from trainer.data.seeding import seed_all
from trainer.data.stream import Stream, StreamBatches
from trainer.errors import UsageError, suggest
from trainer.hardware.device import Device
from trainer.hardware.ranks import Ranks

_PROBE_SAMPLES = 2


class Data:
    def __init__(self, config: Config, given: Mapping[str, Any], ranks: Ranks, device: Device) -> None:
        self._config, self._ranks = config, ranks
        self._workers = {"workers": config.hardware.workers, "pin": device.torch.type == "cuda"}
        seed_all(config.seed)
        with ranks.first_goes_first():
            collate = _collate(config.data.get("collate"))
            self.splits = Splits(given["train"], given.get("val")) if "train" in given else _splits(config.data)
        self.train = _open(self.splits.train, collate, ranks, "data.train")
        self.val = None if self.splits.val is None else _open(self.splits.val, collate, ranks, "data.val")

        self.samples: int | None = None
        if isinstance(self.train, Stream):
            self.train.check_workers(config.hardware.workers)
            self.probe_samples = len(self.train.first[:_PROBE_SAMPLES])
            self.probe = self.train.collate(self.train.first[:_PROBE_SAMPLES])
            self.fingerprint = "a stream"
        else:
            self.samples = len(self.train.dataset)
            self.probe_samples = min(self.samples, _PROBE_SAMPLES)
            self.probe = self.train.fixed(np.arange(self.probe_samples))
            # Rank 0's, as the ranks must agree on whether to refuse a resume.
            self.fingerprint = ranks.from_first(self.splits.fingerprint or inspect.fingerprint(self.train))
        if len(sizes := set(ranks.gather(self.samples))) > 1:
            raise UsageError(
                f"The ranks have data sets of different lengths ({', '.join(map(str, sizes))}). "
                "Give every rank the whole data set: the engine shares each batch out."
            )
        readers = [part for part in (self.train, self.val) if isinstance(part, loader.Reader)]
        splits, probe = self.splits, self.probe
        self.size = cache(lambda name: inspect.infer_size(name, splits.sizes, probe, splits.train, readers))

    def training_batches(self, plan: Plan, position: int) -> Any:
        """An iterator of (passes, samples), one for each update. It has `close()`."""
        config, batch, ranks = self._config, plan.batch, self._ranks
        if isinstance(self.train, Stream):
            return StreamBatches(self.train, batch, ranks, config.seed, config.hardware.workers, config.train.drop_last)
        assert self.samples and plan.steps_per_epoch
        order = Order(self.samples, batch.effective, plan.steps_per_epoch, config.seed)
        return loader.training_batches(
            self.train, order, position, batch.passes, ranks.rank, ranks.size, **self._workers
        )

    def validation_batches(self, batch_size: int) -> Iterator[Any]:
        assert self.val is not None
        limit, ranks = self._config.eval.max_samples, self._ranks
        if isinstance(self.val, Stream):
            return self.val.validation_batches(batch_size, limit)
        return loader.validation_batches(self.val, batch_size, limit, ranks.rank, ranks.size, **self._workers)


def _splits(option: Mapping[str, Any]) -> Splits:
    node = {key: value for key, value in option.items() if key != "collate"}
    if "_target_" in node:
        splits = instantiate(node, "data")
        if not isinstance(splits, Splits):
            raise UsageError("A data option names its data sets under train and val: train: {_target_: ...}.")
        return splits
    if "train" not in node:
        raise UsageError(f"The data option has no train key.{suggest('train', node)} Add train: {{_target_: ...}}.")
    for key in node.keys() - {"train", "val"}:
        # Plain values may be there to be interpolated, but a data set that nothing reads is a slip.
        if isinstance(node[key], Mapping) and "_target_" in node[key]:
            raise UsageError(f"Unknown key data.{key}: a data option has train, val and collate.")
    train = instantiate(node["train"], "data.train")
    val = None if node.get("val") is None else instantiate(node["val"], "data.val")
    classes = getattr(train, "classes", None)
    return Splits(train, val, class_names=[str(name) for name in classes] if isinstance(classes, list) else None)


def _collate(node: Any) -> loader.Collate | None:
    if node is None:
        return None
    node = {"_target_": node} if isinstance(node, str) else node
    target = locate(node, "data.collate")
    # A function of the samples is used as it is; a class or a factory is called first.
    takes_samples = not isinstance(target, type) and any(name not in node for name in required(target))
    collate: loader.Collate = instantiate({"_partial_": takes_samples, **node}, "data.collate")
    return collate


def _open(dataset: Any, collate: loader.Collate | None, ranks: Ranks, key: str) -> loader.Reader | Stream:
    if isinstance(dataset, IterableDataset):
        return Stream(dataset, collate, ranks, key)
    if isinstance(dataset, DataLoader) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UsageError(
            f"{key} is a {type(dataset).__name__}. Give a Dataset with __len__ and __getitem__, or an IterableDataset."
        )
    if len(dataset) == 0:
        raise UsageError(f"{key} has no samples. Check its source{'; null means no validation' * ('val' in key)}.")
    return loader.Reader(dataset, collate)
