"""Lets modules be called without their remembering the call."""

import contextlib
from collections.abc import Callable, Collection, Iterator

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainer.engine.attributes import Attributes
from trainer.engine.learner import Learner

_LONGEST_WATCHED = 1000  # items of a container, such as a vocabulary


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
    restore = remembered(root, constant)
    try:
        yield
    finally:
        restore()


def remembered(root: nn.Module, constant: Collection[nn.Module]) -> Callable[[], None]:
    """Returns a function that puts back what `leaving_no_trace` does, any number of times."""
    lazy = [part for part in root.modules() if any(map(is_lazy, (*part.parameters(False), *part.buffers(False))))]
    attributes = Attributes({"": root}, skipped=[*lazy, *(p for part in constant for p in part.parameters(False))])
    kept = [(t, t.data, t.detach().to("cpu", copy=True)) for t in attributes.tensors if t.is_leaf and not t.is_meta]

    def restore() -> None:
        attributes.restore()
        for tensor, data, value in kept:
            tensor.data = data if torch.equal(data.cpu(), value) else data.copy_(value)

    return restore


@contextlib.contextmanager
def in_eval_mode(learner: Learner) -> Iterator[None]:
    """What the model caches meanwhile is forgotten afterwards, as it would be stale for the next weights."""
    attributes = Attributes({"": learner.model}, longest=_LONGEST_WATCHED)
    learner.eval()
    try:
        yield
    finally:
        learner.train()
        attributes.restore()
