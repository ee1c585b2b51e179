"""Builds a run's data, and hides whether it is map-style or a stream."""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from trainer.config.instantiate import filled, instantiate, locate, required
from trainer.config.schema import Config
from trainer.errors import UsageError, suggest
from trainer.loading import inspect, loader
from trainer.loading.datasets import BatchedDataset, RaggedDataset, Splits
from trainer.loading.fingerprint import has_changed, sample_hashes
from trainer.loading.further_sets import build_option, check_classes, further_set, paths_of
from trainer.loading.mixture_order import MixtureOrder
from trainer.loading.order import Among, AnyOrder, MicroBatch, Order, Passes, permute
from trainer.loading.rollout_samples import RolloutSamples
from trainer.loading.seeding import derive, mix, seed_all
from trainer.loading.stream import Stream, StreamBatches
from trainer.loading.weighted_order import WeightedOrder, sample_weights
from trainer.loading.workers import spare_workers
from trainer.optim.checks import Checks
from trainer.parallel.device import Device
from trainer.parallel.ranks import Ranks
from trainer.plan.run import Plan

DATA_SIZES = ("vocab_size", "block_size", "num_classes", "in_channels", "image_size", "in_features", "out_features")
_EXAMPLE_SAMPLES = 2
_SWITCH = ("auto", True, False)
_TRAINING_SET = "the training set"


@dataclass(frozen=True)
class HeldOut:
    """A set to evaluate on: `val`, `test` or one of `data.val_sets`."""

    name: str
    groups: Callable[[int, int], Iterator[list[MicroBatch]]]  # this rank's, by their size and their micro-batches'
    samples: int | None  # None for a stream

    @property
    def key(self) -> str:
        return f"data.{self.name}" if self.name in ("val", "test") else f"data.val_sets.{self.name}"

    def prefix(self, ema: bool = False) -> str:
        """What the names of its metrics start with."""
        kind, name = (self.name, "") if self.name in ("val", "test") else ("val", f"{self.name}/")
        return f"{kind}_ema/{name}" if ema else f"{kind}/{name}"


class Data:
    """A run's data sets, a small `example` batch, and the sizes that they imply for a model."""

    def __init__(self, config: Config, given: Mapping[str, Any], ranks: Ranks, device: Device) -> None:
        self._config, self._ranks = config, ranks
        self._is_on_cuda = device.torch.type == "cuda"
        self._stream_workers = 0 if config.hardware.workers == "auto" else config.hardware.workers
        option = dict(config.data)
        mix_images, weighting = option.pop("mix_images", None), option.pop("sample_weights", None)
        self.pack = Checks("data.{key}={value!r}", UsageError).choice("pack", option.pop("pack", "auto"), _SWITCH)
        seed_all(config.seed)
        with ranks.rank_zero_first():
            collate, further = _collate(option.pop("collate", None), given), _take_further_sets(option)
            held_out = paths_of(list(further.values()))
            self.splits = Splits(given["train"], given.get("val")) if "train" in given else _splits(option, held_out)
            sets = {"train": self.splits.train, "val": self.splits.val, "test": self.splits.test}
            sets |= {f"val_sets.{name}": set_ for name, set_ in self.splits.val_sets.items()}
            self.splits.class_names = self.splits.class_names or inspect.class_names(self.splits.train)
            if "test" in given:
                if "test" in further or option.get("test_path"):
                    raise UsageError("trainer.fit was given test_data, and the config names a test set. Drop one.")
                sets["test"] = given["test"]
            sets |= {key: further_set(node, f"data.{key}", self.splits) for key, node in further.items()}
        check_classes(self.splits.val, "data.val", self.splits)
        check_classes(given.get("test"), "data.test", self.splits)
        self.held_out_sets = {f"data.{key}": set_ for key, set_ in sets.items() if key != "train" and set_ is not None}
        readers = {key: _open(set_, collate, ranks, f"data.{key}") for key, set_ in sets.items() if set_ is not None}
        # A test set is scored once, at the end, so it may change. An option's own fingerprint covers what it gives.
        unchecked = readers.keys() & further.keys() if self.splits.fingerprint else readers.keys()
        self._hashed = {f"data.{key}": readers[key] for key in readers if key in unchecked and key != "test"}
        self._hashed |= {key: _open(set_, list, ranks, key) for key, set_ in self.splits.unfingerprinted.items()}
        self.train, self.val = readers.pop("train"), readers.get("val")
        # A subset makes frequent evaluations cheap. The one test is of all samples.
        limit = config.eval.max_samples if config.train.debug == "fast" else None
        self.tests = [self._held_out("test", readers.pop("test"), limit)] if "test" in readers else []
        self.validations = [
            self._held_out(key.removeprefix("val_sets."), reader, config.eval.max_samples)
            for key, reader in readers.items()
        ]

        self.workers = self._stream_workers  # that read the training set
        self.samples: int | None = None
        self.made: RolloutSamples | None = None  # with rollouts, what the task is tried on in place of the training set
        if isinstance(self.train, Stream):
            self.train.check_workers(self._stream_workers)
            first = self.train.first[:_EXAMPLE_SAMPLES]
            with self.train.use as self.use:
                self.example = MicroBatch(self.train.collate(first), np.arange(len(first)))
            self.fingerprint = self.splits.fingerprint or "a stream"
        else:
            self.samples = len(self.train.dataset)
            sample_ids = np.arange(min(self.samples, _EXAMPLE_SAMPLES))
            with inspect.ParameterUse() as self.use:
                self.example = MicroBatch(self.train.fixed(sample_ids), sample_ids)
            # Rank 0's, as the ranks must agree on whether to refuse a resume.
            self.fingerprint = ranks.broadcast(self.splits.fingerprint or inspect.fingerprint(self.train))
        self.sample_hashes: dict[str, list[str]] = ranks.broadcast(
            {key: sample_hashes(source) for key, source in self._hashed.items()} if ranks.rank == 0 else None
        )
        if isinstance(self.train, loader.Reader):  # never a reason to refuse a resume, unlike those above
            own = self.sample_hashes.get("data.train") or (sample_hashes(self.train) if ranks.rank == 0 else None)
            self.sample_hashes[_TRAINING_SET] = ranks.broadcast(own)
        self._weights = None if weighting is None else self._sample_weights(weighting)
        self.has_own_generators = ranks.broadcast(any(source.own_generators for source in self._hashed.values()))
        if len(sizes := set(ranks.all_gather(self.samples))) > 1:
            raise UsageError(
                f"The ranks have data sets of different lengths ({', '.join(map(str, sizes))}). "
                "Give every rank the whole data set: the engine shares each batch out."
            )
        if config.train.max_samples:
            if self.samples is None or self.splits.shares:
                raise UsageError("train.max_samples draws from one data set with a length, not a stream or a mixture.")
            self.samples = min(self.samples, config.train.max_samples)
        labelled = [part for part in (self.train, self.val) if isinstance(part, loader.Reader)]
        splits, example = self.splits, self.example.data
        self.size = cache(lambda name: inspect.infer_size(name, splits.sizes, example, splits.train, labelled))
        self.fixed_tokens = None if config.train.rollout.samples else splits.sizes.get("block_size")  # of each sample
        self.tokens_per_sample = self._tokens_per_sample(is_collated=collate is not None)
        # Samples that are stacked without a collate function have one shape.
        is_stacked = collate is None and config.train.batch_size != 1
        self.has_fixed_images = "image_size" in splits.sizes or (is_stacked and inspect.has_images(example))
        self._take: loader.Take = loader.take_own_rows
        if mix_images is not None:
            from trainer.loading.mix_images import image_mixer  # torchvision takes a second to import

            self._take = image_mixer(mix_images, example, partial(self.size, "num_classes"), config.seed) or self._take

    def _tokens_per_sample(self, is_collated: bool) -> float | None:
        """The mean, for rows of several lengths. A collate function may pad, so one batch's shape would not tell."""
        if self._config.train.rollout.samples:
            return None
        if isinstance(train := self.splits.train, RaggedDataset) and self.samples:
            return float(np.mean(train.lengths(np.unique(np.linspace(0, self.samples - 1, 4096).astype(np.int64)))))
        is_stated = "block_size" in self.splits.sizes or isinstance(getattr(train, "block_size", None), int)
        return self.size("block_size") if is_stated or not is_collated else None

    def _sample_weights(self, setting: Any) -> np.ndarray:
        if isinstance(self.train, Stream) or self.splits.shares:
            raise UsageError("data.sample_weights is for one data set with a length, not a stream or a mixture.")
        seed_all(derive("sample weights", self._config.seed))
        weights = sample_weights(setting, self.train) if self._ranks.rank == 0 else None
        weights = self._ranks.broadcast(weights)
        self.sample_hashes["data.sample_weights"] = [
            inspect.digest(np.rint(weights / weights.max() * 2**16).astype(int))
        ]
        return weights

    def with_sizes(self, node: Mapping[str, Any], key: str) -> dict[str, Any]:
        """Returns a model's or a task's node with the sizes that it leaves to the data."""
        return filled(node, key, lambda name: self.size(name) if name in DATA_SIZES else None)

    def changed_sets(self, hashes_before: Mapping[str, list[str]]) -> list[str]:
        """The keys of the sets whose samples are not those of a checkpoint's `sample_hashes`."""
        keys = [key for key in self._hashed if key in hashes_before] if self._ranks.rank == 0 else []
        changed = [key for key in keys if has_changed(self._hashed[key], self.sample_hashes[key], hashes_before[key])]
        if hashes_before.get(key := "data.sample_weights") != self.sample_hashes.get(key):
            changed.append(key)
        return self._ranks.broadcast(changed)

    def has_fingerprint(self, saved: str) -> bool:
        """With generators of its own, a data set's digest depends on how they are seeded. The hashes cover it."""
        digest = r"(?<= samples), [0-9a-f]{16}" if self.has_own_generators else "$^"
        return re.sub(digest, "", saved) == re.sub(digest, "", self.fingerprint)

    def differs_from(self, saved: Mapping[str, Any]) -> bool:
        """From the data of a checkpoint."""
        return "data.train" in self.changed_sets(saved["fingerprints"]) or not self.has_fingerprint(
            saved["data_fingerprint"]
        )

    def has_training_set_of(self, hashes_before: Mapping[str, list[str]]) -> bool:
        """Whether it is that of a checkpoint. An option's fingerprint cannot tell, as it covers the validation set."""
        return _TRAINING_SET in hashes_before and hashes_before[_TRAINING_SET] == self.sample_hashes.get(_TRAINING_SET)

    def trial_batch(self, rows: Sequence[int], of: int, key: int) -> MicroBatch:
        """The batch of these `rows`: the first `of` are evenly spaced training samples, and the rest follow those.

        Each `key` gives other augmentation."""
        offsets, spaced = np.divmod(rows, of)
        if self.made is not None:
            size = len(self.made.samples)
            return MicroBatch(self.made.batch((spaced * size // of + offsets) % size), np.array(rows))
        if isinstance(self.train, Stream):
            samples = self.train.first
            return MicroBatch(
                self.train.collate(copy.deepcopy([samples[row % len(samples)] for row in rows])), np.array(rows)
            )
        size = len(self.train.dataset)
        indices = (spaced * size // of + offsets) % size
        return MicroBatch(self.train.read(indices, mix(indices, derive("trial", key))), np.array(rows))

    def spaced_batch(self, count: int) -> Any:
        """Returns `count` evenly spaced validation samples, or else training samples. None for a stream."""
        reader = self.val or self.train
        if isinstance(reader, Stream):
            return None
        return reader.fixed(np.unique(np.arange(count) * len(reader.dataset) // count))

    def training_batches(self, plan: Plan, position: int) -> Any:
        """An iterator of this rank's `Passes`, update by update. It has `close()`."""
        if self._config.train.debug == "overfit":
            return _first_again_and_again(self._batches_from(plan, 0))
        return self._batches_from(plan, position)

    def _batches_from(self, plan: Plan, position: int) -> Any:
        config, batch, ranks = self._config, plan.batch, self._ranks
        if isinstance(self.train, Stream):
            workers, drop_last = self._stream_workers, config.train.drop_last
            return StreamBatches(
                self.train, position, batch, ranks, config.seed, workers, drop_last, self._take, plan.origin
            )
        assert self.samples
        order: AnyOrder
        total = len(self.train.dataset)
        drawn = None if self.samples == total else np.sort(permute(np.arange(self.samples), total, derive("fewer")))
        if self._weights is not None:
            weights = self._weights if drawn is None else self._weights[drawn]
            order = WeightedOrder(weights, batch.effective, config.seed, plan.origin)
        elif self.splits.shares:
            order = MixtureOrder(self.splits.shares, batch.effective, config.seed, plan.origin)
        else:
            order = Order(self.samples, batch.effective, config.train.drop_last, config.seed, plan.origin)
        order = order if drawn is None else Among(drawn, order)
        is_mixed = self._take is not loader.take_own_rows  # images are mixed on the host, as floats
        reader, self.workers = self._reading(self.train, -(-batch.effective // batch.ranks), not is_mixed)
        return loader.training_batches(
            reader,
            order,
            position,
            batch,
            ranks.rank,
            self._take,
            plan.origin,
            workers=self.workers,
            pin=self._is_on_cuda,
        )

    @property
    def may_want_workers(self) -> bool:
        """Whether the loop reads the training set sample by sample itself, and nobody has chosen that."""
        is_batched = isinstance(self.splits.train, BatchedDataset | TensorDataset)
        return self._config.hardware.workers == "auto" and not (self.workers or is_batched or self.made)

    def _reading(self, reader: loader.Reader, samples: int, allows_bytes: bool) -> tuple[loader.Reader, int]:
        """How to read so many samples at a time: by which reader, and in how many workers."""
        workers, is_wanted = self._config.hardware.workers, getattr(reader.dataset, "prefers_workers", False)
        if allows_bytes and (self._is_on_cuda or workers not in ("auto", 0)):
            reader = reader.in_bytes()
        if workers != "auto":
            return reader, workers
        if not (self._is_on_cuda and is_wanted):
            return reader, 0
        return reader, spare_workers(self._ranks, reader.fixed(np.arange(1)), samples)

    def repeat_last(self, batches: Any, plan: Plan, position: int) -> Any:
        """Returns `training_batches` that go on from the last update of `batches`, at `position`, under a new plan."""
        if isinstance(batches, StreamBatches):
            return batches.repeat_last(plan.batch)
        batches.close()
        return self.training_batches(plan, position)

    def _held_out(self, name: str, reader: loader.Reader | Stream, limit: int | None) -> HeldOut:
        if isinstance(reader, Stream):
            return HeldOut(name, partial(reader.validation_groups, max_samples=limit), None)

        def groups(group_size: int, micro: int) -> Iterator[list[MicroBatch]]:
            own, workers = self._reading(reader, group_size, allows_bytes=True)
            ranks = self._ranks.rank, self._ranks.world_size
            return loader.validation_groups(
                own, group_size, micro, limit, *ranks, workers=workers, pin=self._is_on_cuda
            )

        return HeldOut(name, groups, len(reader.dataset))


def _first_again_and_again(batches: Any) -> Iterator[Passes]:
    with contextlib.closing(batches):
        first = next(batches)
    while True:
        yield copy.deepcopy(first)


def _take_further_sets(option: dict[str, Any]) -> dict[str, Any]:
    """Removes `val_sets` and `test` from the option, and returns their nodes by key."""
    nodes = {f"val_sets.{name}": node for name, node in (option.pop("val_sets", None) or {}).items()}
    for name in ("val", "test"):
        if f"val_sets.{name}" in nodes:
            raise UsageError(f"data.val_sets.{name} has the name of another set. Rename it, or make it data.{name}.")
    if isinstance(option.get("test"), Mapping | None):  # a plain value is the option's own business
        nodes["test"] = option.pop("test", None)
    if nodes.get("test") and option.get("test_path") and "_target_" in option:
        raise UsageError("data.test and data.test_path both name the test set. Set one of them to null.")
    return {key: node for key, node in nodes.items() if node is not None}


def _splits(node: Mapping[str, Any], held_out: list[str]) -> Splits:
    if "_target_" in node:
        splits = build_option(node, "data", held_out=held_out)
        if not isinstance(splits, Splits):
            raise UsageError("A data option names its data sets under train and val: train: {_target_: ...}.")
        return splits
    if "train" not in node:
        raise UsageError(f"The data option has no train key.{suggest('train', node)} Add train: {{_target_: ...}}.")
    for key in node.keys() - {"train", "val"}:
        # Plain values may be there to be interpolated, but a data set that nothing reads is a slip.
        if isinstance(node[key], Mapping) and "_target_" in node[key]:
            raise UsageError(f"Unknown key data.{key}: a data option has train, val, val_sets, test and collate.")
    train = instantiate(node["train"], "data.train")
    val = None if node.get("val") is None else instantiate(node["val"], "data.val")
    return Splits(train, val)


def _collate(node: Any, given: Mapping[str, Any]) -> loader.Collate | None:
    if node is None or "collate" in given:
        return given.get("collate")
    if isinstance(node, Mapping) and node.keys() == {"given"}:
        raise UsageError(f"This run was given collate_fn={node['given']}. Give that to trainer.fit again.")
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
        hint = "; null means no validation" if key == "data.val" else ""
        raise UsageError(f"{key} has no samples. Check its source{hint}.")
    return loader.Reader(dataset, collate, key)
