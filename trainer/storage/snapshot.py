"""A run's state in the types that `torch.load(weights_only=True)` accepts, and back."""

import collections
import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.optim.shards import is_sharded
from trainer.torch_internals import copy_layer_versions


class _NotPlain(Exception):
    pass


def snapshot(state: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A copy on the host that is fit to be saved, and a warning for each part that had to be left out."""
    copies: dict[str, Any] = {}
    unsaved = {}
    for key, value in state.items():
        try:
            copies[key] = _plain(value, {})
        except _NotPlain as kind:
            copies[key] = None
            unsaved[key] = (
                f"the state of the {key} holds a {kind}, which a checkpoint cannot: this run cannot resume exactly. "
                "Return tensors and plain values from its state_dict()"
            )
    return copies | {"unsaved": list(unsaved)}, list(unsaved.values())


def is_plain(value: Any) -> bool:
    return not snapshot({"value": value})[1]


def _plain(value: Any, seen: dict[Any, Tensor]) -> Any:
    if isinstance(value, Tensor):
        # Tied weights stay one tensor.
        dense = value.layout == torch.strided and not is_sharded(value)
        key = (value.data_ptr(), value.dtype, value.shape, value.stride()) if dense else id(value)
        if key not in seen:
            seen[key] = value.detach().to("cpu", copy=True)
        return seen[key]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"__ndarray__": torch.from_numpy(value.copy())}
    if isinstance(value, collections.deque):
        return {"__deque__": (_plain(list(value), seen), value.maxlen)}
    if isinstance(value, Mapping):
        items = {_plain(key, seen): _plain(item, seen) for key, item in value.items()}
        if isinstance(value, collections.OrderedDict):  # as a module's state_dict is
            copy_layer_versions(value, items := collections.OrderedDict(items))
        return collections.Counter(items) if isinstance(value, collections.Counter) else items
    if type(value) in (list, tuple, set):
        return type(value)(_plain(item, seen) for item in value)
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size):
        return value
    raise _NotPlain(type(value).__name__)


def revived(value: Any) -> Any:
    """With the arrays and deques that `snapshot` has put into other forms."""
    if type(value) in (list, tuple):
        return type(value)(map(revived, value))
    if type(value) not in (dict, collections.OrderedDict):
        return value
    if "__ndarray__" in value:
        return value["__ndarray__"].numpy().copy()
    if "__deque__" in value:
        return collections.deque(*revived(value["__deque__"]))
    result = copy.copy(value)  # with a state_dict's _metadata
    result.update({key: revived(item) for key, item in value.items()})
    return result
