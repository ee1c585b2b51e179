"""A PyTorch trainer driven by Hydra config groups. Public: `fit`, `UsageError` and `trainer.optim`."""

from collections.abc import Sequence
from typing import Any

from trainer.errors import UsageError

__all__ = ["UsageError", "fit"]


def fit(
    overrides: Sequence[str] = (), model: Any = None, train_data: Any = None, val_data: Any = None
) -> dict[str, Any]:
    """Train one run and return its summary. `overrides` is a list, as on the command line.

    A given `model` (trained in place) or data set replaces the configured one.
    A mistake raises `UsageError`; a failed run raises its error.
    """
    from trainer.launch.api import fit  # here, so that `trainer.optim` imports no Hydra

    return fit(overrides, model, train_data, val_data)
