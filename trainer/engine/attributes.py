"""What modules and tasks hold in Python, at any depth: to tell whether it has changed, and to put it back."""

import functools
import itertools
import math
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.loading.generators import GENERATOR_TYPES, OwnGenerator, get_state, set_state

_LIBRARIES = {"torch", "transformers", *sys.stdlib_module_names}
_ATOMS = {type(None), bool, int, float, str}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # whose entries a module shows as its attributes


class Attributes:
    """Remembers the objects that `roots` hold, by name. Of a tensor it remembers the address, and not the values."""

    def __init__(self, roots: Mapping[str, Any], skipped: Iterable[Any] = (), longest: float = math.inf) -> None:
        """Of a container with more than `longest` items, only the length is watched."""
        self.tensors: dict[Tensor, str] = {}
        self._containers: list[tuple[str, Any, Any]] = []  # each with its name, and a copy
        self._readings: list[tuple[str, Callable[[], Any], Any]] = []  # a name, how to read a value, and that value
        self._generators: list[tuple[Any, Any]] = []
        self._seen, self._longest = set(map(id, skipped)), longest
        for name, root in roots.items():
            self._add(name, root)
        self._views = [_items(container) for _, container, _ in self._containers]  # these follow their containers
        self._items = list(itertools.chain.from_iterable(self._views))
        self._addresses = list(map(Tensor.data_ptr, self.tensors))

    def watch(self, name: str, read: Callable[[], Any]) -> None:
        """Adds a variable that is no attribute."""
        self._readings.append((name, read, read()))

    def changed(self) -> str | None:
        """The name of something that is not as it was. If nothing is, this takes microseconds."""
        now = list(itertools.chain.from_iterable(self._views))
        if len(now) != len(self._items) or not all(map(operator.is_, now, self._items)):
            for name, container, before in self._containers:
                if found := _difference(name, container, before):
                    return found
        if (addresses := list(map(Tensor.data_ptr, self.tensors))) != self._addresses:
            return next(n for n, a, b in zip(self.tensors.values(), addresses, self._addresses, strict=True) if a != b)
        return next((name for name, read, before in self._readings if not _is_same(read(), before)), None)

    def restore(self) -> None:
        """Puts back the containers that have changed, in place, since a forward hook may hold the very object."""
        for name, container, before in self._containers:
            if (container or before) and _difference(name, container, before):  # most are a module's empty tables
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(before)
        for generator, state in self._generators:
            set_state(generator, state)

    def _add(self, name: str, value: Any) -> None:
        if type(value) in _ATOMS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if type(value) in (dict, OrderedDict) and not value:
            self._containers.append((name, value, {}))
        elif type(value) in (Tensor, nn.Parameter):
            if value.layout == torch.strided:
                self.tensors[value] = name
        elif isinstance(value, GENERATOR_TYPES):
            self._generators.append((value, get_state(value)))
            self.watch(name, OwnGenerator(value, 0).state)
        elif isinstance(value, np.ndarray) and value.size <= self._longest < math.inf:
            self.watch(name, value.tobytes)
        elif isinstance(value, dict | list | set | deque | tuple):
            self._add_container(name, value)
        elif isinstance(value, functools.partial):
            for inner in (value.func, *value.args, *value.keywords.values()):
                self._add(name, inner)
        elif isinstance(value, MethodType):
            self._add(name, value.__self__)
        elif isinstance(value, nn.Module) or _is_users_object(value):
            self._add(name, vars(value))

    def _add_container(self, name: str, container: Any) -> None:
        if len(container) > self._longest:
            self.watch(name, container.__len__)
            return
        copy = dict(container) if isinstance(container, dict) else list(container)
        if not isinstance(container, tuple):
            self._containers.append((name, container, copy))
        for key, item in copy.items() if isinstance(copy, dict) else enumerate(copy):
            self._add(name if key in _MODULE_TABLES else f"{name}.{key}", item)


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _difference(name: str, container: Any, before: Any) -> str | None:
    if isinstance(container, dict):
        keys = (key for key in (*before, *container) if not _is_same(before.get(key, ...), container.get(key, ...)))
        return next((f"{name}.{key}" for key in keys), None)
    return None if len(container) == len(before) and all(map(_is_same, container, before)) else name


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in (int, float, str, bytes) and one == other)


def _is_users_object(value: Any) -> bool:
    """Not a logger, a lock or FSDP's own state."""
    module = type(value).__module__
    is_library = module.partition(".")[0] in _LIBRARIES or module.startswith("trainer.parallel.")
    return (not is_library or type(value) is SimpleNamespace) and type(getattr(value, "__dict__", None)) is dict
