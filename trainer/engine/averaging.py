"""Optimizers with `train()` and `eval()`, which train on other weights than those to be used."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.optim import local


class Averaging:
    """Keeps such optimizers in training mode, and lends their averaged weights out. With none, it does nothing.

    The way back from `eval()` is not exact in floating point, so the training weights come back from a copy.
    """

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._optimizers: list[Any] = [o for o in optimizers if hasattr(o, "train") and hasattr(o, "eval")]
        self._parameters = [p for o in self._optimizers for group in o.param_groups for p in group["params"]]
        for optimizer in self._optimizers:
            optimizer.train()

    @contextlib.contextmanager
    def swapped_in(self, keep_edits: bool = False) -> Iterator[None]:
        """The model and the task have the averaged weights meanwhile.

        With `keep_edits`, a weight that was changed meanwhile goes on as the optimizer's `train()` makes it.
        """
        training = self._copies()
        for optimizer in self._optimizers:
            optimizer.eval()
        averaged = self._copies() if keep_edits else []
        try:
            yield
        finally:
            with torch.no_grad():
                edited = [local(p) != before for p, before in zip(self._parameters, averaged, strict=False)]
                for optimizer in self._optimizers:
                    optimizer.train()
                for index, (weight, exact) in enumerate(zip(map(local, self._parameters), training, strict=True)):
                    weight.copy_(torch.where(edited[index], weight, exact) if keep_edits else exact)

    def finish(self) -> None:
        """Leaves the averaged weights in the model, for whoever uses it after the run."""
        for optimizer in self._optimizers:
            optimizer.eval()

    def checkpoint_entries(self, modules: dict[str, nn.Module]) -> dict[str, Any]:
        """Each module's state with the averaged weights, and under `training_weights` as training goes on from it."""
        if not self._optimizers:
            return {}
        with self.swapped_in():
            averaged = {id(p): p.detach().clone() for p in self._parameters}
        entries: dict[str, Any] = {"training_weights": {part: module.state_dict() for part, module in modules.items()}}
        for part, module in modules.items():
            state = entries[part] = module.state_dict(keep_vars=True)
            state.update({name: averaged[id(value)] for name, value in state.items() if id(value) in averaged})
        return entries

    @torch.no_grad()
    def _copies(self) -> list[Tensor]:
        return [local(p).clone() for p in self._parameters]
