"""Where a run's parameters lie: whole on every rank here, or spread over ranks in `sharding.layout`."""

import contextlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from trainer.config.schema import Hardware
from trainer.hardware.parallel import Parallel, Replicated
from trainer.hardware.ranks import Ranks


class Layout:
    """The interface of every way to hold the parameters, and its implementation for whole ones.

    All ranks call each method together.
    """

    shards = 1  # the ranks over which one copy of the model is spread

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def parallel(self, module: nn.Module, hardware: Hardware) -> Parallel:
        """Returns the way to train those parameters of `module` that require gradients now."""
        return Parallel(module, self.ranks) if self.ranks.size == 1 else Replicated(module, hardware, self.ranks)

    def local(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns what this rank holds of tensors that are laid out like parameters."""
        return tensors

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns the L2 norm over the whole of tensors that are laid out like parameters."""
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(tensors))))

    def guarding(self) -> contextlib.AbstractContextManager[None]:
        """Inside, code that would take a part of a parameter for the whole gets an error."""
        return contextlib.nullcontext()

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Inside, each rank may call the model as often as it likes, or not at all, but not train it."""
        return contextlib.nullcontext()

    def align_replicas(self, parameters: Iterable[Tensor]) -> None:
        """Makes all copies of the parameters equal to the first."""
        self.ranks.copy_from_first(parameters)
