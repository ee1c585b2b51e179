"""State in the types that `torch.load(weights_only=True)` accepts, and back."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


class NotPlain(Exception):
    pass


def plain(value: Any, copy: bool, seen: dict[Any, Tensor] | None = None) -> Any:
    """`value` on the host, in types that `torch.load(weights_only=True)` accepts."""
    seen = {} if seen is None else seen
    if isinstance(value, Tensor):
        # Tied weights stay one tensor.
        dense = value.layout == torch.strided
        key = (value.data_ptr(), value.dtype, value.shape, value.stride()) if dense else id(value)
        if key not in seen:
            seen[key] = value.detach().to("cpu", copy=copy)
        return seen[key]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"__ndarray__": torch.from_numpy(value.copy())}
    if isinstance(value, collections.deque):
        return {"__deque__": (plain(list(value), copy, seen), value.maxlen)}
    if isinstance(value, Mapping):
        items = {plain(key, copy, seen): plain(item, copy, seen) for key, item in value.items()}
        if hasattr(value, "_metadata"):  # a module's state_dict carries its layers' versions
            items = collections.OrderedDict(items)
            items._metadata = value._metadata  # type: ignore[attr-defined]
        return collections.Counter(items) if isinstance(value, collections.Counter) else items
    if type(value) in (list, tuple, set):
        return type(value)(plain(item, copy, seen) for item in value)
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size):
        return value
    raise NotPlain(type(value).__name__)


def revived(value: Any) -> Any:
    """With the arrays and deques that `plain` has put into other forms."""
    if type(value) in (list, tuple):
        return type(value)(map(revived, value))
    if type(value) is not dict:
        return value
    if "__ndarray__" in value:
        return value["__ndarray__"].numpy().copy()
    if "__deque__" in value:
        return collections.deque(*revived(value["__deque__"]))
    return {key: revived(item) for key, item in value.items()}
