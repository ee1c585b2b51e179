"""Lets modules be called without their remembering the call."""

import contextlib
import copy
import sys
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainer.loading.generators import GENERATOR_TYPES, get_state, set_state

_LIBRARIES = {"torch", "transformers", *sys.stdlib_module_names}


def unsaved_modules(root: nn.Module) -> set[nn.Module]:
    """Those whose weights no checkpoint holds, as with LoRA's base. They never change, and may be huge."""
    saved = {id(value) for value in root.state_dict(keep_vars=True).values()}
    return {part for part in root.modules() if not any(id(p) in saved for p in part.parameters(recurse=False))}


@contextlib.contextmanager
def leaving_no_trace(root: nn.Module, constant: Collection[nn.Module]) -> Iterator[None]:
    """Afterwards the modules have their attributes and buffers back, and all but the `constant` ones their weights.

    So a layer that initialises itself from its first input, as ActNorm does, does so from the first real batch.
    Lazy modules are left to take their shape.
    """
    seen = {id(part) for part in root.modules()} | {id(p) for part in constant for p in part.parameters(False)}
    with contextlib.ExitStack() as restore:
        for part in root.modules():
            if not any(map(is_lazy, (*part.parameters(False), *part.buffers(False)))):
                _remember(vars(part), restore, seen)
        yield


def _remember(value: Any, restore: contextlib.ExitStack, seen: set[int]) -> None:
    """Has `restore` put `value` back in place, since a forward hook may hold the very object."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if type(value) in (Tensor, nn.Parameter):
        if value.is_leaf and value.layout == torch.strided:
            restore.callback(_restore_tensor, value, value.data, value.detach().to("cpu", copy=True))
    elif isinstance(value, GENERATOR_TYPES):
        restore.callback(set_state, value, get_state(value))
    elif isinstance(value, dict | list | set):
        restore.callback(value.extend if isinstance(value, list) else value.update, copy.copy(value))
        restore.callback(value.clear)  # which runs first
        for item in list(value.values() if isinstance(value, dict) else value):
            _remember(item, restore, seen)
    elif _is_users_object(value):
        _remember(vars(value), restore, seen)


def _is_users_object(value: Any) -> bool:
    """Not a logger, a lock or FSDP's own state."""
    package = type(value).__module__.partition(".")[0]
    is_library = package in _LIBRARIES and type(value) is not SimpleNamespace
    return not is_library and type(getattr(value, "__dict__", None)) is dict


def _restore_tensor(tensor: Tensor, data: Tensor, value: Tensor) -> None:
    tensor.data = data if torch.equal(data.cpu(), value) else data.copy_(value)
