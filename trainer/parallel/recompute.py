"""Blocks that keep only their inputs, and compute their activations again in the backward pass."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.parallel.buffers import Buffers
from trainer.torch_internals import with_parameters


def recompute(blocks: Iterable[nn.Module]) -> None:
    """Changes each block's `forward` in place, so that its parameters keep their names."""
    for block in blocks:
        buffers = Buffers(block)
        call = _with_buffers if buffers.read() else _without_buffers
        # A partial, unlike a closure, follows the block into a deep copy.
        block.forward = functools.partial(call, block, block.forward, buffers)


def _without_buffers(block: nn.Module, forward: Any, buffers: Buffers, /, *args: Any, **kwargs: Any) -> Any:
    """torch puts the random generators back itself, so dropout draws the same masks."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return _checkpoint(block, forward, args, kwargs)


def _with_buffers(block: nn.Module, forward: Any, buffers: Buffers, /, *args: Any, **kwargs: Any) -> Any:
    """The second pass gets copies of the buffers that the first one found, so that statistics move once."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():  # as by the user's own code
        return torch.compiler.disable(_with_buffers)(block, forward, buffers, *args, **kwargs)
    contexts = contextlib.nullcontext(), _Rewound(buffers)
    return _checkpoint(block, forward, args, kwargs, context_fn=lambda: contexts)


def _checkpoint(block: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any], **options: Any) -> Any:
    """torch puts back the generators of those devices only on which it finds a positional argument."""
    named, count = [value for value in kwargs.values() if isinstance(value, Tensor)], len(args)
    if not torch.compiler.is_compiling():  # the second pass comes after a `functional_call` has put the weights back
        weights = [(part, *item) for part in block.modules() for item in part.named_parameters(recurse=False)]
        forward = functools.partial(_with_weights, weights, forward)
    return checkpoint(lambda *given: forward(*given[:count], **kwargs), *args, *named, use_reentrant=False, **options)


def _with_weights(weights: list[Any], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with with_parameters(weights):
        return forward(*args, **kwargs)


class _Rewound:
    """A context, to be entered any number of times, in which the buffers are as they were when it was made."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers, self._then = buffers, _copies(buffers.read())

    def __enter__(self) -> None:
        self._now = self._buffers.read()
        self._buffers.write(_copies(self._then))

    def __exit__(self, *_: Any) -> None:
        self._buffers.write(self._now)


def _copies(tensors: list[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.clone() for tensor in tensors]
