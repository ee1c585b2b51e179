"""Compiles a model's blocks one by one. Blocks that are alike share their code, so depth adds nothing to the cost."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Size, Tensor, nn

from trainer.parallel.blocks import Blocks
from trainer.torch_internals import compiling_with_limit, mark_dynamic

Shapes = tuple[Size, ...]  # of the tensors that a block is called with
_GRAPHS_PER_BLOCK, _SPARE_GRAPHS = 4, 16
_OPTIONS: dict[str, Any] = {"fallback_random": True}  # dropout then draws the masks that it draws uncompiled

_active: "Compiler | None" = None


def is_training_pass() -> bool:
    return _active is not None


def is_on() -> bool:
    """Whether this is a training pass of a run that compiles its blocks."""
    return _active is not None and _active.is_on


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` compiled while `is_on()`, and otherwise as it is."""
    return _compile(function, dynamic=False) if is_on() else function


def with_any_rows(tensor: Tensor) -> Tensor:
    """As an argument of a `compiled` function, the result may have another length in each call."""
    mark_dynamic(alias := tensor.detach(), 0)
    return alias


@functools.cache
def _compile(function: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    return torch.compile(function, dynamic=dynamic, options=_OPTIONS)


class Compiler:
    """Runs the blocks compiled within `training_passes`. Evaluation and hooks call them as they are.

    Inputs of the `usual_shapes` get code for just those shapes, and all others share code for any shape. torch would
    choose by the order in which the shapes come, which differs after a resume.
    """

    def __init__(self, blocks: Blocks) -> None:
        self.blocks = blocks
        self.is_on = False  # until the run has compared the compiled code with the plain one
        self.usual_shapes: set[Shapes] = set()
        self.fell_back: str | None = None  # why some code runs uncompiled after all
        self.forgives_errors = False
        self._seen_shapes: set[Shapes] | None = None

    @contextlib.contextmanager
    def training_passes(self) -> Iterator[None]:
        global _active
        with contextlib.ExitStack() as settings:
            if self.is_on:
                limit = _GRAPHS_PER_BLOCK * len(self.blocks) + _SPARE_GRAPHS
                on_fallback = functools.partial(setattr, self, "fell_back")
                settings.enter_context(compiling_with_limit(limit, self.forgives_errors, on_fallback))
            _active = self
            try:
                yield
            finally:
                _active = None

    @contextlib.contextmanager
    def recording_shapes(self) -> Iterator[set[Shapes]]:
        self._seen_shapes = set()
        try:
            yield self._seen_shapes
        finally:
            self._seen_shapes = None

    def call(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shapes = tuple(value.shape for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        if self._seen_shapes is not None:
            self._seen_shapes.add(shapes)
        if not self.is_on:
            return forward(*args, **kwargs)
        return _compile(_call, dynamic=shapes not in self.usual_shapes)(forward, *args, **kwargs)


def make_compilable(block: nn.Module) -> None:
    """Changes the block's `forward` in place, so that its parameters keep their names and its hooks stay outside."""
    block.forward = functools.partial(_forward, block.forward)  # unlike a closure, it follows into a deep copy


def _forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or _active is None:
        return forward(*args, **kwargs)
    return _active.call(forward, args, kwargs)


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """torch would skip a function of its own, such as the `forward` of a Sequential."""
    return forward(*args, **kwargs)
