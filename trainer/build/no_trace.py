"""Lets modules be called without their remembering the call."""

import contextlib
import copy
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_TORCHS_OWN = frozenset(vars(nn.Module()))  # the tables of parameters, buffers, submodules and hooks


def unsaved_modules(root: nn.Module) -> set[nn.Module]:
    """Those whose weights no checkpoint holds, as with LoRA's base. They never change, and may be huge."""
    saved = {id(value) for value in root.state_dict(keep_vars=True).values()}
    return {part for part in root.modules() if not any(id(p) in saved for p in part.parameters(recurse=False))}


@contextlib.contextmanager
def leaving_no_trace(root: nn.Module, unsaved: Collection[nn.Module], task: Any = None) -> Iterator[None]:
    """Meanwhile the modules and the task work on copies of their attributes. Afterwards they have their tensors back.

    So a layer that initialises itself from its first input, as ActNorm does, does so from the first real batch.
    Lazy modules are left to take their shape.
    """
    modules = [
        part for part in root.modules() if not any(map(is_lazy, (*part.parameters(False), *part.buffers(False))))
    ]
    owners = [*modules, *([task] if hasattr(task, "__dict__") and not isinstance(task, nn.Module) else [])]
    weights = [p for part in modules if part not in unsaved for p in part.parameters(False) if type(p) is nn.Parameter]
    buffers = [buffer for part in modules for buffer in part.buffers(False)]
    shared = {id(value): value for value in (task, *root.modules(), *root.parameters(), *root.buffers())}
    with contextlib.ExitStack() as restore:
        for tensor in {*weights, *buffers}:
            restore.callback(_restore_tensor, tensor, tensor.data, tensor.detach().to("cpu", copy=True))
        for attributes in map(vars, owners):
            tables = [attributes[name] for name in _TORCHS_OWN if isinstance(attributes.get(name), dict | set)]
            for table in (attributes, *tables):
                restore.callback(_restore_table, table, copy.copy(table))
            for name in attributes.keys() - _TORCHS_OWN:
                if not name.startswith("__"):  # FSDP keeps its state under such a name
                    attributes[name] = _copy(attributes[name], shared)
        yield


def _restore_tensor(tensor: Tensor, data: Tensor, value: Tensor) -> None:
    is_unchanged = data.layout != torch.strided or torch.equal(data.cpu(), value)
    tensor.data = data if is_unchanged else data.copy_(value)


def _restore_table(table: Any, entries: Any) -> None:
    table.clear()
    table.update(entries)


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # it holds a lock, an open file or a tensor with a graph
        while len(memo) > known:  # half-made copies
            memo.popitem()
        return value
