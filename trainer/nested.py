"""Finds and changes the tensors in a value of any structure, which keeps its classes."""

import copy
from collections import deque
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from types import ModuleType
from typing import Any

from torch import Tensor


def map_tensors(value: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = lambda _: False) -> Any:
    """Applies `change` to each tensor and each other leaf. A part in which nothing changes is not copied."""
    done: dict[int, tuple[Any, Any]] = {}  # each part is kept alive, or another could take its id

    def mapped(part: Any) -> Any:
        if part is None or type(part) in (int, float, bool, str, bytes):
            return part
        if id(part) not in done:
            done[id(part)] = part, part  # for a cycle
            done[id(part)] = part, change(part) if isinstance(part, Tensor) or is_leaf(part) else _rebuilt(part, mapped)
        return done[id(part)][1]

    result = mapped(value)
    done.clear()  # `mapped` refers to itself, so the tensors would wait for the garbage collector
    return result


def layout_of(value: Any) -> tuple[list[Tensor], Hashable]:
    """The tensors in `value`, and a key that is equal for values that differ only in the elements on a GPU."""
    tensors: list[Tensor] = []
    places: dict[int, int] = {}

    def key(part: Any) -> Hashable:
        if part is None or type(part) in (int, float, bool, str, bytes):
            return part
        if id(part) in places:
            return "as", places[id(part)]
        places[id(part)] = len(places)
        if isinstance(part, Tensor):
            tensors.append(part)
            return part.shape, part.dtype, part.device, tuple(part.flatten().tolist()) if part.is_cpu else None
        if isinstance(part, Mapping | list | tuple | deque):
            return type(part), *(
                (name, key(item)) for name, item in (part.items() if isinstance(part, Mapping) else enumerate(part))
            )
        if callable(part) or isinstance(part, ModuleType):
            return id(part)
        # What shows nothing of its insides, as an array does, may be other each time.
        attributes = _attributes(part)
        return (type(part), *((name, key(item)) for name, item in attributes.items())) if attributes else object()

    return tensors, key(value)


def _rebuilt(value: Any, mapped: Callable[[Any], Any]) -> Any:
    if callable(value) or isinstance(value, ModuleType):
        return value

    def changed(parts: Any) -> dict[Any, Any]:
        return {key: new for key, old in parts if (new := mapped(old)) is not old}

    is_sequence = isinstance(value, list | tuple | deque)
    items = changed(value.items() if isinstance(value, Mapping) else enumerate(value) if is_sequence else ())
    attributes = changed(_attributes(value).items())
    if not (items or attributes):
        return value
    kind: Any = type(value)
    if isinstance(value, tuple):
        parts = [items.get(index, old) for index, old in enumerate(value)]
        result, items = kind(*parts) if hasattr(value, "_fields") else kind(parts), {}
    elif isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        result, items = copy.copy(value) if attributes else kind({**value, **items}), {}
    else:
        result = copy.copy(value)
    for name, new in attributes.items():
        object.__setattr__(result, name, new)  # also on a frozen dataclass
    for key, new in items.items():
        result[key] = new
    return result


def _attributes(value: Any) -> dict[str, Any]:
    """Those in its `__dict__` and its slots."""
    state: Any = None if type(value) in (dict, list, tuple) else object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
