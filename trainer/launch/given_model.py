"""The model and task that were given to `trainer.fit` get the trained weights, and are otherwise left as they were."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.engine.learner import as_module
from trainer.storage.run_folder import RunFolder
from trainer.storage.weights import load_unrounded, read_weights
from trainer.torch_internals import uncompiled, unwrap_compiled_parts


def take_trained_weights(given: Mapping[str, Any], folder: Path) -> None:
    if RunFolder(folder).has_checkpoint():
        path, state = read_weights(folder)
        for part in given.keys() & {"model", "task"}:
            unwrap_compiled_parts(as_module(uncompiled(given[part])))
        if "model" in given:
            load_unrounded(uncompiled(given["model"]), state["model"], str(path))
        if "task" in given:
            task = as_module(given["task"])
            load_unrounded(task, state["task"], str(path), absent=task.state_dict().keys() - state["task"].keys())


@contextlib.contextmanager
def keeping_forwards(given: Iterable[Any]) -> Iterator[None]:
    """Recomputing, compiling and BatchNorm over ranks replace some modules' `forward`, for one run only."""
    before = {part: vars(part).get("forward") for root in given for part in as_module(root).modules()}
    try:
        yield
    finally:
        for part, forward in before.items():
            vars(part).pop("forward", None)
            if forward is not None:
                part.forward = forward
