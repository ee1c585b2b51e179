"""What can be told of a user's data set by looking at it: a fingerprint, and a model's sizes."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

from trainer.loading.datasets import JoinedRows, PackedRows

_FINGERPRINT_SAMPLES = 4
_SCAN_BATCH = 256


class _Reader(Protocol):
    dataset: Any

    def fixed(self, indices: np.ndarray) -> Any:
        """The batch of these samples, the same at every call."""


class ParameterUse(TorchFunctionMode):
    """Notes the parameters that any operation takes meanwhile. `copies` is for `copy.deepcopy` to fill."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[int, Any] = {}
        self._ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and getattr(func, "__name__", "") not in ("__deepcopy__", "__get__"):
            self._ids |= {id(value) for value in (*args, *(kwargs or {}).values()) if isinstance(value, nn.Parameter)}
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._ids = {original for original, made in self.copies.items() if id(made) in self._ids} | (
            self._ids - set(map(id, self.copies.values()))
        )
        self.copies = {}

    def has_taken(self, parameter: Tensor) -> bool:
        return id(parameter) in self._ids


def digest(value: Any) -> str:
    """A hash of nested samples. Floats are rounded and thinned, because processors differ in their last bits."""
    return hashlib.blake2b(b"".join(_parts(value)), digest_size=8).hexdigest()


def _parts(value: Any, depth: int = 3) -> Iterator[bytes]:
    if isinstance(value, np.ndarray | np.number) and value.dtype.kind in "fiub":
        value = torch.tensor(np.array(value, dtype=np.float32 if value.dtype.kind == "f" else np.int64))
    if isinstance(value, Tensor) and value.layout == torch.strided:
        flat = value.detach().cpu().flatten()
        if flat.is_floating_point():
            flat = flat[torch.linspace(0, len(flat) - 1, min(len(flat), 64)).long().clamp(max=len(flat) - 1)]
            flat = flat.bfloat16().float()
        yield repr(tuple(value.shape)).encode() + flat.numpy().tobytes()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(item, depth)
    elif hasattr(value, "tobytes") and not isinstance(value, np.ndarray):  # an image
        yield value.tobytes()
    elif depth and (hasattr(value, "__dict__") or is_dataclass(value)):
        names = getattr(value, "__dict__", None) or getattr(value, "__dataclass_fields__", ())
        yield from _parts([getattr(value, name) for name in names], depth - 1)
    elif isinstance(value, float):
        yield f"{value:.3g}".encode()
    else:
        yield repr(value if isinstance(value, str | bytes | int) else type(value).__name__).encode()


def fingerprint(reader: _Reader) -> str:
    size = len(reader.dataset)
    if type(reader.dataset) is TensorDataset:
        return f"{size} samples, {digest(reader.dataset.tensors)}"
    indices = np.unique(np.linspace(0, size - 1, _FINGERPRINT_SAMPLES).astype(np.int64))
    first, second = ([reader.fixed(indices[i : i + 1]) for i in range(len(indices))] for _ in range(2))
    # Of data that is other at each reading, only the length can tell.
    return f"{size} samples, {digest(first)}" if digest(first) == digest(second) else f"{size} samples"


def pair(batch: Any) -> tuple[Tensor, Tensor] | None:
    """The input and the target of a batch that has just those."""
    if isinstance(batch, PackedRows | JoinedRows):
        return batch.inputs, batch.targets
    if isinstance(batch, Mapping) and "labels" in batch and len(batch) > 1:
        batch = (batch.get("input_ids", next(v for k, v in batch.items() if k != "labels")), batch["labels"])
    if isinstance(batch, list | tuple) and len(batch) == 2 and all(isinstance(item, Tensor) for item in batch):
        return batch[0], batch[1]
    return None


def has_images(batch: Any) -> bool:
    """Whether a part of the batch is (B, C, H, W), or has more axes."""
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else [batch]
    return any(isinstance(part, Tensor) and part.ndim >= 4 for part in parts)


def class_names(dataset: Any) -> list[str] | None:
    classes = getattr(dataset, "classes", None)
    return [str(name) for name in classes] if isinstance(classes, list) else None


def infer_size(name: str, stated: Mapping[str, int], batch: Any, dataset: Any, readers: Sequence[_Reader]) -> Any:
    """The model argument `name` as the data implies it, or None."""
    if name in stated:
        return stated[name]
    if isinstance(value := getattr(dataset, name, None), int):
        return value
    if (tensors := pair(batch)) is None:
        return None
    inputs, targets = tensors
    has_labels = not targets.is_floating_point()
    is_text = has_labels and inputs.ndim == 2 and targets.ndim == 2 and not inputs.is_floating_point()

    def labels() -> int | None:
        for known in ("num_classes", "vocab_size"):
            if isinstance(count := stated.get(known, getattr(dataset, known, None)), int):
                return count
        if (classes := getattr(dataset, "classes", None)) is not None:
            return classes if isinstance(classes, int) else len(classes)
        return max((_largest(reader, is_text) + 1 for reader in readers), default=None)

    inferred = {
        "vocab_size": lambda: labels() if is_text else None,
        "block_size": lambda: inputs.shape[1] if is_text else None,
        "num_classes": lambda: labels() if has_labels else None,
        "in_features": lambda: inputs[0].numel(),
        "out_features": lambda: labels() if has_labels else targets[0].numel(),
        "in_channels": lambda: inputs.shape[1] if inputs.ndim > 2 else None,
        "image_size": lambda: inputs.shape[-1] if inputs.ndim == 4 else None,
    }
    return inferred[name]() if name in inferred else None


def labels_of(reader: _Reader) -> np.ndarray | None:
    """Each sample's class number, or None if that is not what its target is.

    A data set's own `targets` or `labels` spare reading it, if a few samples bear them out.
    """

    def read(indices: np.ndarray) -> np.ndarray | None:
        batch = reader.fixed(indices)
        is_pair = isinstance(batch, list | tuple) and len(batch) == 2
        labels = batch.get("labels") if isinstance(batch, Mapping) else batch[1] if is_pair else None
        fits = isinstance(labels, Tensor) and labels.numel() == len(indices)
        return labels.flatten().numpy() if fits and torch.equal(labels, labels.long()) else None  # type: ignore[union-attr, arg-type]

    size = len(reader.dataset)
    spaced = np.unique(np.linspace(0, size - 1, _SCAN_BATCH).astype(np.int64))
    if (some := read(spaced)) is None:
        return None
    for name in ("targets", "labels"):
        stated = getattr(reader.dataset, name, None)
        has_all = isinstance(stated, list | np.ndarray | Tensor) and len(stated) == size
        if has_all and np.array_equal((labels := np.asarray(stated))[spaced], some):
            return labels
    parts = [read(np.arange(start, min(start + _SCAN_BATCH, size))) for start in range(0, size, _SCAN_BATCH)]
    return None if any(part is None for part in parts) else np.concatenate(parts)  # type: ignore[arg-type]


def _largest(reader: _Reader, inputs_too: bool) -> int:
    largest, size = 0, len(reader.dataset)
    for start in range(0, size, _SCAN_BATCH):
        tensors = pair(reader.fixed(np.arange(start, min(start + _SCAN_BATCH, size))))
        assert tensors is not None
        largest = max(largest, *(int(tensor.max()) for tensor in tensors[0 if inputs_too else 1 :]))
    return largest
