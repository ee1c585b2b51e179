"""A PyTorch trainer driven by Hydra config groups. Public: the names here, and the subpackages of `__getattr__`.

Importing it imports neither torch nor Hydra.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.errors import UsageError

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from torch import nn

    from trainer.export.load import Info

__all__ = ["UsageError", "fit", "load", "load_info"]


def __getattr__(name: str) -> Any:
    """The public subpackages, so that `trainer.tasks.WholeBatch` needs only `import trainer`."""
    if name not in ("loading", "optim", "schedules", "tasks", "tracking"):
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return importlib.import_module(f"trainer.{name}")


def fit(
    overrides: "Sequence[str] | DictConfig" = (),
    model: Any = None,
    train_data: Any = None,
    val_data: Any = None,
    test_data: Any = None,
    task: Any = None,
    hooks: Mapping[str, Any] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
) -> dict[str, Any]:
    """Trains one run and returns its summary.

    `overrides` is a list, as on the command line, or the config of your own `@hydra.main` or `hydra.compose`. Inside a
    Hydra job, such a run is written into that job's output folder. A given `model` or `task` (trained in
    place) or data set replaces the configured one. A mistake raises `UsageError`; a failed run raises its error.
    """
    from trainer.launch.fit import fit  # here, so that `trainer.optim` imports no Hydra

    data = {"train": train_data, "val": val_data, "test": test_data, "collate": collate_fn}
    return fit(overrides, {"model": model, "task": task, "hooks": hooks, **data})


def load(path: str | Path, ema: bool = False, base: str | Path | None = None, module: str | None = None) -> "nn.Module":
    """Returns the trained model of a checkpoint, in eval mode and on the CPU.

    A run folder gives the weights that its test score describes, or without one its newest.
    With `ema` it has the averaged weights. `base` is where the base of a LoRA run is now, if it has moved.
    `module` names another module to return, such as `task.teacher`.
    The data is not needed, and the random state is left as it was.
    """
    from trainer.export.load import read_run, trained_model

    return trained_model(*read_run(path, base), ema, module)


def load_info(path: str | Path) -> "Info":
    """Returns what using that model takes, as a dict: its tokenizer, or class names, image size and normalisation."""
    from trainer.export.load import Info, read_run

    return Info(*read_run(path))
