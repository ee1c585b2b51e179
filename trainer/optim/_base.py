"""What all our optimizers share: the step's frame, and state that keeps a dtype of its own."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.optim.dtypes import DTYPES
from trainer.optim.shards import is_sharded, local, sharded_like

Group = dict[str, Any]
_T = TypeVar("_T")

# Working copies are made for about this many parameter elements at a time.
_COPY_ELEMENTS = 2**24
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class BaseOptimizer(Optimizer):
    """Runs `_update` on each group, and keeps state in the dtype that it was made or saved in."""

    def _update(self, group: Group, params: list[Tensor]) -> None:
        """Update those parameters of the group that have a gradient."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update_all()
        return loss

    def _update_all(self) -> None:
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                self._update(group, params)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch would cast all state to its parameter's dtype. So it loads the groups alone, and we load the
        # state: after the user's hooks have edited it, and before their other hooks look at the result.
        saved: dict[str, Any] = {}

        def withhold(_: Optimizer, edited: dict[str, Any]) -> dict[str, Any]:
            saved.update(edited)
            return {**edited, "state": {}}

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(lambda _: self._restore(saved), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restore(self, saved: dict[str, Any]) -> None:
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            for key, default in self.defaults.items():
                group.setdefault(key, default)
            for p, index in zip(group["params"], saved_group["params"], strict=True):
                for key, value in saved["state"].get(index, {}).items():
                    self.state[p][key] = _restored(p, key, value)

    def _steps(self, params: list[Tensor]) -> list[Tensor]:
        """Their counts of steps. These lie on the device, where a CUDA graph's replays move them too."""
        for p in params:
            if "step" not in self.state[p]:
                self.state[p]["step"] = torch.zeros((), dtype=torch.float32, device=p.device)
        return [self.state[p]["step"] for p in params]

    def _buffer(self, p: Tensor, key: str, dtype: torch.dtype) -> Tensor:
        """Returns this rank's share of a state tensor, which is stored whole or sharded as its parameter is."""
        state = self.state[p]
        if key not in state:
            state[key] = torch.zeros_like(p, dtype=dtype)
        elif state[key].dtype != dtype:
            state[key] = state[key].to(dtype)
        return local(state[key])

    def _momentum(self, p: Tensor, key: str, group: Group) -> Tensor:
        name = group["momentum_dtype"]
        return self._buffer(p, key, DTYPES[name] if name and not p.is_complex() else p.dtype)

    def _second_moment(self, p: Tensor, key: str, group: Group) -> Tensor:
        dtype = torch.promote_types(p.dtype, torch.float32) if group["momentum_dtype"] else p.dtype
        return self._buffer(p, key, dtype)


def _restored(p: Tensor, key: str, value: Any) -> Any:
    if key in ("step", "mean_square"):  # whole on every rank, and not shaped like the parameter
        return torch.as_tensor(value).to(p.device, torch.float32, copy=True)
    if not isinstance(value, Tensor):
        return value
    if value.shape != p.shape:
        raise ValueError(
            f"The saved {key} has shape {tuple(value.shape)}, but its parameter has {tuple(p.shape)}. "
            "Load the state into an optimizer of the model that it was saved from."
        )
    return torch.empty_like(p, dtype=value.dtype).copy_(sharded_like(p, value) if is_sharded(p) else value)


def gradient(p: Tensor) -> Tensor:
    """Returns the dense gradient of this rank's share of the parameter."""
    grad = p.grad
    assert grad is not None
    if is_sharded(grad):
        return local(sharded_like(p, grad))
    return grad.to_dense() if grad.is_sparse else grad


def buckets(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    """The items that have the same key, in their order."""
    found: dict[Hashable, list[_T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())


def uniform_batches(rows: Sequence[Sequence[Tensor]]) -> Iterator[tuple[list[int], list[list[Tensor]]]]:
    """Turn rows of (gradient, tensors to update...) into row numbers and columns, as fused kernels need them.

    Those kernels take one real dtype and one dense layout per row, and on a CPU do not check the layout.
    Other rows, such as those with 16-bit momentum, are lent as copies, a few at a time, and written back.
    """
    tensors = [t for row in rows for t in row]
    if len({t.dtype for t in tensors}) == 1 and not tensors[0].is_complex() and all(map(Tensor.is_contiguous, tensors)):
        yield list(range(len(rows))), _columns(rows)  # the usual case, at a fraction of the cost
        return
    direct: list[int] = []
    lent: list[list[int]] = []
    elements = _COPY_ELEMENTS
    for index, row in enumerate(rows):
        dtype, layout = row[0].dtype, _layout(row[0])
        if not dtype.is_complex and all(_fits(t, dtype, layout) for t in row):
            direct.append(index)
            continue
        if elements >= _COPY_ELEMENTS:
            lent.append([])
            elements = 0
        lent[-1].append(index)
        elements += row[0].numel()

    if direct:
        yield direct, _columns([rows[index] for index in direct])
    for indices in lent:
        originals = [[_as_real(t) for t in rows[index]] for index in indices]
        copies = _columns([_stand_ins(row) for row in originals])
        _copy(copies, _columns(originals))
        yield indices, copies
        _copy(_columns(originals)[1:], copies[1:])


def _copy(targets: list[list[Tensor]], sources: list[list[Tensor]]) -> None:
    for columns in zip(targets, sources, strict=True):
        if pairs := [(target, source) for target, source in zip(*columns, strict=True) if target is not source]:
            torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _layout(t: Tensor) -> torch.memory_format:
    if t.is_contiguous():
        return torch.contiguous_format
    return _CHANNELS_LAST.get(t.ndim, torch.contiguous_format)


def _as_real(t: Tensor) -> Tensor:
    return torch.view_as_real(t.resolve_conj()) if t.is_complex() else t


def _stand_ins(row: list[Tensor]) -> list[Tensor]:
    """The row, with an empty tensor in place of each that has not the row's dtype and layout."""
    dtype = functools.reduce(torch.promote_types, (t.dtype for t in row))
    layout = _layout(row[0])
    return [t if _fits(t, dtype, layout) else torch.empty_like(t, dtype=dtype, memory_format=layout) for t in row]


def _fits(t: Tensor, dtype: torch.dtype, layout: torch.memory_format) -> bool:
    return t.dtype == dtype and t.is_contiguous(memory_format=layout)


def _columns(rows: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    return [list(column) for column in zip(*rows, strict=True)]
