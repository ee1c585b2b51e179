"""The model that was given to `trainer.fit` gets the trained weights, and is otherwise left as it was."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.store import has_checkpoint
from trainer.checkpoint.weights import load_weights, read_weights


def stand_in_for(model: Any) -> Any:
    """A copy to shard, as torch cannot make a sharded module whole again."""
    model = getattr(model, "_orig_mod", model)
    # A tensor with a graph, as weight_norm keeps one, cannot be copied.
    values = (value for part in _modules(model) for value in vars(part).values())
    return copy.deepcopy(model, {id(v): v.detach() for v in values if isinstance(v, torch.Tensor) and not v.is_leaf})


def take_trained_weights(model: Any, folder: Path) -> None:
    if has_checkpoint(folder):
        path, state = read_weights(folder)
        load_weights(getattr(model, "_orig_mod", model), state["model"], str(path))


@contextlib.contextmanager
def keeping_forwards(model: Any) -> Iterator[None]:
    """Recomputing and BatchNorm over ranks replace some modules' `forward`, for one run only."""
    before = {part: vars(part).get("forward") for part in _modules(getattr(model, "_orig_mod", model))}
    try:
        yield
    finally:
        for part, forward in before.items():
            vars(part).pop("forward", None)
            if forward is not None:
                part.forward = forward


def _modules(model: Any) -> list[Any]:
    return list(model.modules()) if isinstance(model, torch.nn.Module) else []
