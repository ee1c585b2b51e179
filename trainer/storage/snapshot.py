"""A run's state in the types that `torch.load(weights_only=True)` accepts, and back."""

import collections
import copy
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.nested import map_tensors
from trainer.optim.shards import is_sharded
from trainer.torch_internals import copy_layer_versions

SAVED_TYPES = "tensors, arrays, paths, numbers, texts, and lists, dicts, sets and deques of those"
_LEFT_OUT, _ON_DEVICE = "__left_out__", "__on_device__"


def snapshot(state: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A copy on the host that is fit to be saved, and each value that had to be left out, as `KEY (a TYPE)`."""
    copier = _Copier(copies_tensors=True)
    return copier.plain(state, ""), copier.left_out


def on_host(state: Any) -> Any:
    """`state` with its tensors on the host, and a mark on those that `revived` is to put back on the device."""
    return map_tensors(state, lambda t: t if t.is_cpu or is_sharded(t) else {_ON_DEVICE: t.detach().cpu()})


def unsaveable(state: Any) -> list[str]:
    """What `snapshot` would leave out. It copies no tensor."""
    copier = _Copier(copies_tensors=False)
    copier.plain(state, "")
    return copier.left_out


class _Copier:
    def __init__(self, copies_tensors: bool) -> None:
        self.left_out: list[str] = []
        self._copies_tensors = copies_tensors
        self._tensors: dict[Any, Tensor] = {}

    def plain(self, value: Any, key: str) -> Any:
        if isinstance(value, Tensor):
            return self._copy(value, key.split(".")[0]) if self._copies_tensors else value
        if isinstance(value, np.generic):
            return self.plain(value.item(), key)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"__ndarray__": torch.from_numpy(value.copy())}
        if isinstance(value, PurePath):
            return {"__path__": str(value)}
        if isinstance(value, collections.deque):
            return {"__deque__": (self.plain(list(value), key), value.maxlen)}
        if isinstance(value, Mapping):
            return self._mapping(value, key)
        if type(value) in (list, tuple):
            return type(value)(self.plain(item, f"{key}.{index}") for index, item in enumerate(value))
        if type(value) in (set, frozenset):
            items = self.plain(list(value), key)
            return set(items) if type(value) is set and _are_keys(items) else {"__set__": items}
        if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size):
            return value
        self.left_out.append(f"{key} (a {type(value).__name__})")
        return {_LEFT_OUT: type(value).__name__}

    def _mapping(self, value: Mapping[Any, Any], key: str) -> Any:
        pairs = [(self.plain(name, key), self.plain(item, f"{key}.{name}".lstrip("."))) for name, item in value.items()]
        if not _are_keys([name for name, _ in pairs]):
            return {"__pairs__": pairs}
        if isinstance(value, collections.OrderedDict):  # as a module's state_dict is
            copy_layer_versions(value, ordered := collections.OrderedDict(pairs))
            return ordered
        return collections.Counter(dict(pairs)) if isinstance(value, collections.Counter) else dict(pairs)

    def _copy(self, tensor: Tensor, part: str) -> Tensor:
        """Tied weights stay one tensor."""
        is_dense = tensor.layout == torch.strided and not is_sharded(tensor)
        identity = part, (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if is_dense else id(tensor)
        if identity not in self._tensors:
            self._tensors[identity] = tensor.detach().to("cpu", copy=True)
        return self._tensors[identity]


def _are_keys(values: Any) -> bool:
    """A path, once it has become a dict, can be no key."""
    return all(_are_keys(value) if type(value) is tuple else not isinstance(value, dict) for value in values)


def lacks_anything(value: Any) -> bool:
    if isinstance(value, dict):
        return _LEFT_OUT in value or lacks_anything(list(value.values()))
    return type(value) in (list, tuple) and any(map(lacks_anything, value))


def revived(value: Any, fresh: Any = None, device: torch.device | None = None) -> Any:
    """Undoes what `snapshot` has put into other forms. What it left out comes from the `fresh` state, or is None.

    With the run's `device`, a tensor goes there if `on_host` has marked it, and else to where its fresh one is.
    """
    if isinstance(value, Tensor) and isinstance(fresh, Tensor) and device is not None:
        return value.to(fresh.device)
    if type(value) in (list, tuple):
        others = fresh if type(fresh) is type(value) and len(fresh) == len(value) else [None] * len(value)
        return type(value)(revived(item, other, device) for item, other in zip(value, others, strict=True))
    if type(value) not in (dict, collections.OrderedDict):
        return value
    match next(iter(value.items()), None):
        case "__left_out__", _:
            return fresh
        case "__on_device__", tensor:
            return tensor.to(device)
        case "__ndarray__", tensor:
            return tensor.numpy().copy()
        case "__path__", text:
            return Path(text)
        case "__deque__", arguments:
            return collections.deque(*revived(arguments, None, device))
        case "__set__", items:
            return set(revived(items))
        case "__pairs__", pairs:
            return dict(revived(pairs, None, device))
    result, others = copy.copy(value), fresh if isinstance(fresh, Mapping) else {}  # with a state_dict's _metadata
    result.update({key: revived(item, others.get(key), device) for key, item in value.items()})
    return result
