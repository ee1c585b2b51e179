"""`data=mixture`: several data sets in fixed shares."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from trainer.config.instantiate import locate, parameters
from trainer.data._checks import check
from trainer.errors import UsageError, suggest
from trainer.loading import inspect
from trainer.loading.datasets import BatchedDataset, PackedRows, PaddedRows, RaggedDataset, Splits
from trainer.loading.further_sets import build_option, further_set, paths_of
from trainer.loading.loader import Reader
from trainer.loading.mixture_order import Share

_KEYS = ("weight", "dataset", "val")
_IGNORED_TARGET = -100
_NUMBERS = (int, float, np.number, np.ndarray, Tensor)


def mixture(
    sources: Mapping[str, Any] | None = None, test_path: str | None = None, held_out: Sequence[str] = ()
) -> Splits:
    """Each source has a `weight`, and a `dataset`: a data option, or a data set with perhaps another as `val`."""
    nodes = {str(name): node for name, node in sources.items()} if isinstance(sources, Mapping) else {}
    # By name, so that the order in which they were written changes nothing.
    nodes = {name: nodes[name] for name in sorted(nodes) if nodes[name] is not None}
    vals = [node.get("val") for node in nodes.values() if isinstance(node, Mapping)]
    datasets = [
        node["dataset"] for node in nodes.values() if isinstance(node, Mapping) and _is_node(node.get("dataset"))
    ]
    val_paths = [node.get("val_path") for node in datasets if node.get("val_path") != node.get("path")]
    others = [*held_out, *paths_of(vals), *filter(None, [test_path, *val_paths])]
    parts = {name: _source(name, node, others) for name, node in nodes.items()}
    if not (weights := {name: float(nodes[name]["weight"]) for name in parts if nodes[name]["weight"]}):
        raise UsageError(
            "data=mixture needs a source with a weight above 0, such as "
            "data.sources.books='{weight: 2, dataset: {_target_: trainer.data.text.text, path: books}}'."
        )
    sizes = [len(parts[name].train) for name in weights]
    starts = itertools.accumulate(sizes, initial=0)
    val = _validation([(parts[name].val, weight) for name, weight in weights.items() if parts[name].val is not None])
    train = _joined([parts[name].train for name in weights])
    train.prefers_workers = all(getattr(parts[name].train, "prefers_workers", False) for name in weights)
    for part in parts.values():
        for key in part.least_sizes:
            part.sizes[key] = max(other.sizes.get(key, 0) for other in parts.values())
            part.inference |= {key: part.sizes[key]} if key in part.inference else {}
    stated = _agreed({name: part.sizes for name, part in parts.items()})
    if limits := [part.train.block_size for part in parts.values() if "answer_ends" in part.inference]:
        train.block_size = max(stated.pop("block_size", 0), *limits)  # rows of chat have a limit, but no one length
    splits = Splits(
        train=train,
        val=val,
        val_sets={name: part.val for name, part in parts.items() if part.val is not None},
        shares=list(map(Share, weights, weights.values(), starts, sizes)),
        sources={name: parts[name] for name in weights},
        sizes=stated,
        inference=_agreed({name: part.inference for name, part in parts.items()}),
        class_names=_agreed({n: {"classes": p.class_names} for n, p in parts.items() if p.class_names}).get("classes"),
        decode=next((part.decode for part in parts.values() if part.decode), None),
        fingerprint="; ".join(f"{name}: {_fingerprint(part)}" for name, part in parts.items()),
        description=f"{sum(sizes):,} samples" + (f", {len(val):,} for validation in the same shares" if val else ""),
        details=[(label, f"{name}: {line}") for name, part in parts.items() for label, line in part.details],
        val_is_test=any(part.val_is_test for part in parts.values()),
        unfingerprinted={key: set_ for part in parts.values() for key, set_ in part.unfingerprinted.items()},
        libraries=[library for part in parts.values() for library in part.libraries],
        summary={f"{key}/{name}": value for name, part in parts.items() for key, value in part.summary.items()},
    )
    if test_path:
        first, *rest = (node["dataset"] for node in nodes.values())
        if any(node["_target_"] != first["_target_"] for node in rest) or "like" not in parameters(
            locate(first, "data")
        ):
            raise UsageError("data.test_path needs sources of one shipped kind, by which to read it. Use data.test.")
        splits.test = further_set({**first, "path": test_path}, "data.test", splits)
    return splits


vars(mixture)["_recursive_"] = False  # it builds its sources itself, as each has to know of the others' files


def _source(name: str, node: Any, held_out: Sequence[str]) -> Splits:
    key = f"sources.{name}"
    if name in ("val", "test"):
        raise UsageError(f"data.{key} has the name of another set. Rename it.")
    for unknown in set(node if isinstance(node, Mapping) else ()) - set(_KEYS):
        raise UsageError(f"Unknown key data.{key}.{unknown}.{suggest(unknown, _KEYS)} A source has {', '.join(_KEYS)}.")
    if (
        not isinstance(node, Mapping)
        or "weight" not in node
        or not (_is_node(node.get("dataset")) or _is_built(node.get("dataset")))
    ):
        raise UsageError(f"data.{key} needs a weight, and a dataset with a _target_.")
    weight, dataset, val = node["weight"], node["dataset"], node.get("val")
    check.require(f"{key}.weight", weight, type(weight) in (int, float) and 0 <= weight < math.inf, "at least 0")
    if _is_node(dataset) and dataset.get("test_path"):
        raise UsageError(f"data.{key}.dataset.test_path has no effect in a source. Use data.test_path.")
    dataset = build_option(dataset, f"data.{key}.dataset", held_out=held_out) if _is_node(dataset) else dataset
    if isinstance(dataset, Splits) and dataset.shares:
        raise UsageError(f"data.{key} is itself a mixture. List its sources beside the others.")
    splits = dataset if isinstance(dataset, Splits) else Splits(dataset, class_names=inspect.class_names(dataset))
    if val is not None:
        val = further_set(val, f"data.{key}.val", splits) if _is_node(val) else val
        splits.val = splits.unfingerprinted[f"data.{key}.val"] = val.val if isinstance(val, Splits) else val
    if splits.fingerprint is None:
        splits.unfingerprinted[f"data.{key}.dataset"] = splits.train
    for part, held in (("dataset", splits.train), ("val", splits.val)):
        is_indexed = hasattr(held, "__len__") and not isinstance(held, IterableDataset | dict | str)
        if held is not None and not (is_indexed and len(held)):
            raise UsageError(f"data.{key}.{part} must be a data set with a length above 0, and no stream.")
    return splits


def _is_node(value: Any) -> bool:
    return isinstance(value, Mapping) and "_target_" in value


def _is_built(value: Any) -> bool:
    return not isinstance(value, Mapping | str | None)


def _fingerprint(splits: Splits) -> str:
    return splits.fingerprint or inspect.fingerprint(Reader(splits.train, list))


def _agreed(facts: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns what the sources say of the data, which must be the same but for the length of a sample."""
    agreed: dict[str, Any] = {}
    for name, stated in facts.items():
        for key, value in stated.items():
            if key == "block_size":
                agreed[key] = max(value, agreed.get(key, 0))
            elif agreed.setdefault(key, value) != value:
                other = next(other for other in facts if key in facts[other])
                raise UsageError(
                    f"data.sources.{other} and data.sources.{name} differ in {key}: {agreed[key]!r:.60} and "
                    f"{value!r:.60}. Sources need the same tokenizer (not chars), or the same classes and image keys."
                )
    return agreed


def _validation(weighted: Sequence[tuple[Any, float]]) -> Any:
    """Returns the most held-out samples that have the mixture's shares, spread evenly over each source's."""
    if not weighted:
        return None
    scale = min(len(dataset) / weight for dataset, weight in weighted)
    counts = [max(1, round(scale * weight)) for _, weight in weighted]
    picks = [np.arange(count) * len(dataset) // count for (dataset, _), count in zip(weighted, counts, strict=True)]
    return _joined([dataset for dataset, _ in weighted], picks)


def _joined(datasets: Sequence[Any], picks: Sequence[np.ndarray] | None = None) -> Any:
    """Returns the data sets one after another: all their samples, or those that `picks` has for each."""
    if any(isinstance(dataset, BatchedDataset) for dataset in datasets):
        return _JoinedBatches(datasets, picks)
    if picks:
        datasets = [Subset(dataset, pick.tolist()) for dataset, pick in zip(datasets, picks, strict=True)]
    joined: Any = _Joined(datasets)
    for name in ("vocab_size", "num_classes"):  # so that they need not be found by reading every sample
        stated = [getattr(dataset, name, None) for dataset in datasets]
        if all(isinstance(size, int) for size in stated):
            setattr(joined, name, max(size or 0 for size in stated))
    return joined


class _Joined(ConcatDataset[Any]):
    """Makes tensors of a sample's numbers if some source has them so, as torch collates no mix of the two."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        super().__init__(datasets)
        firsts = [dict(_entries(dataset[0])) for dataset in datasets]
        kinds = {key: {type(first.get(key)) for first in firsts} for key in firsts[0]}
        self._mixed = [key for key, own in kinds.items() if len(own) > 1 and all(issubclass(t, _NUMBERS) for t in own)]

    def __getitem__(self, index: int) -> Any:
        sample = super().__getitem__(index)
        if not self._mixed:
            return sample
        values = dict(_entries(sample))
        for key in self._mixed:
            tensor = torch.as_tensor(values[key])
            values[key] = tensor.float() if tensor.is_floating_point() else tensor.long()
        return values if isinstance(sample, Mapping) else getattr(sample, "_make", tuple)(values.values())


def _entries(sample: Any) -> Iterable[tuple[Any, Any]]:
    return (
        sample.items() if isinstance(sample, Mapping) else enumerate(sample if isinstance(sample, tuple | list) else ())
    )


class _JoinedBatches(BatchedDataset):
    """Asks each data set for its part of a batch at once, and pads rows of tokens to the longest."""

    def __init__(self, datasets: Sequence[Any], picks: Sequence[np.ndarray] | None) -> None:
        self._readers, self._picks = (
            [Reader(dataset, None, str(number)) for number, dataset in enumerate(datasets)],
            picks,
        )
        self._starts = np.cumsum([0, *map(len, picks or datasets)])
        self._is_ragged = any(isinstance(dataset, RaggedDataset) for dataset in datasets)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def batch(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[Tensor, ...]:
        owners = np.searchsorted(self._starts, indices, side="right") - 1  # (B,)
        parts = [self._read(owner, indices[owners == owner], seeds[owners == owner]) for owner in np.unique(owners)]
        is_packed = any(isinstance(part, PackedRows) for part in parts)
        if are_tokens := all(x.ndim == 2 and x.shape == y.shape and not x.is_floating_point() for x, y, *_ in parts):
            parts = [_padded(part, max(other[0].shape[1] for other in parts), is_packed) for part in parts]
        if len(shapes := {(tuple(x.shape[1:]), tuple(y.shape[1:])) for x, y, *_ in parts}) > 1:
            raise UsageError(f"The samples of data.sources differ in shape: {sorted(shapes)}. Make them alike.")
        back = torch.from_numpy(np.argsort(np.argsort(owners, kind="stable")))  # from source by source, to as asked
        make = PackedRows._make if is_packed else PaddedRows._make if are_tokens and self._is_ragged else tuple
        return make(torch.cat(column)[back] for column in zip(*parts, strict=True))

    def _read(self, owner: int, indices: np.ndarray, seeds: np.ndarray) -> tuple[Tensor, ...]:
        own = indices - self._starts[owner]
        batch = self._readers[owner].read(self._picks[owner][own] if self._picks else own, seeds)
        if not isinstance(batch, list | tuple) or (tensors := inspect.pair(batch)) is None:
            raise UsageError("Beside a shipped data option in data.sources, a data set must give (input, target).")
        return batch if isinstance(batch, PackedRows) else tensors


def _padded(rows: tuple[Tensor, ...], length: int, with_positions: bool) -> tuple[Tensor, ...]:
    """A row without positions of its own is one document."""
    (inputs, targets, *positions), room = rows, (0, length - rows[0].shape[1])
    padded = F.pad(inputs, room), F.pad(targets, room, value=_IGNORED_TARGET)
    if not with_positions:
        return padded
    return *padded, F.pad(positions[0], room) if positions else torch.arange(length).expand(len(inputs), -1)
