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
    """Trains one run, and returns its summary.

    An object that you give replaces the configured one. The model and the task are trained in place.

    Args:
        overrides: A list of arguments as on the command line, or the config of your own `@hydra.main`.
        model: Any `torch.nn.Module`.
        train_data: A `Dataset` or an `IterableDataset`, without a `DataLoader`.
        val_data: The validation set.
        test_data: The test set, which is scored once at the end.
        task: The loss. It is called as `task(model, batch)`, and returns `(loss_sum, count, {metric: sum})`.
        hooks: Objects with `after_update(run)` or `after_evaluation(run)`, by name.
        collate_fn: Makes a batch from a list of samples.

    Raises:
        UsageError: There is a mistake in the settings or the data. A run that fails raises its own error.
    """
    from trainer.launch.fit import fit  # here, so that `trainer.optim` imports no Hydra

    data = {"train": train_data, "val": val_data, "test": test_data, "collate": collate_fn}
    return fit(overrides, {"model": model, "task": task, "hooks": hooks, **data})


def load(path: str | Path, ema: bool = False, base: str | Path | None = None, module: str | None = None) -> "nn.Module":
    """Returns a trained model, in eval mode and on the CPU. It needs no data, and leaves the random state alone.

    Args:
        path: A checkpoint or a run folder. A folder gives the weights that were tested, or else its newest ones.
        ema: Whether to take the averaged weights.
        base: Where the base model of a LoRA run is now, if it has moved.
        module: Another module to return, such as `task.teacher`.
    """
    from trainer.export.load import read_run, trained_model

    return trained_model(*read_run(path, base), ema, module)


def load_info(path: str | Path) -> "Info":
    """Returns a dict with what you need to use that model, such as its tokenizer, class names or normalisation."""
    from trainer.export.load import Info, read_run

    return Info(*read_run(path))
