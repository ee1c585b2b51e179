"""The model that was given to `trainer.fit` gets the trained weights, and is otherwise left as it was."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from trainer.storage.run_folder import RunFolder
from trainer.storage.weights import load_weights, read_weights
from trainer.torch_internals import uncompiled


def take_trained_weights(model: Any, folder: Path) -> None:
    if RunFolder(folder).has_checkpoint():
        path, state = read_weights(folder)
        load_weights(uncompiled(model), state["model"], str(path))


@contextlib.contextmanager
def keeping_forwards(model: Any) -> Iterator[None]:
    """Recomputing and BatchNorm over ranks replace some modules' `forward`, for one run only."""
    before = {part: vars(part).get("forward") for part in _modules(model)}
    try:
        yield
    finally:
        for part, forward in before.items():
            vars(part).pop("forward", None)
            if forward is not None:
                part.forward = forward


def _modules(model: Any) -> list[Any]:
    return list(model.modules()) if isinstance(model, torch.nn.Module) else []
