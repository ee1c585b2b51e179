"""The running statistics of norm layers, which move once an update however its batch is split."""

import torch
from torch import Tensor, nn

from trainer.parallel.ranks import Ranks

_NAMES = ("running_mean", "running_var", "num_batches_tracked")


def has_statistics(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False))


class RunningStatistics:
    """Each pass starts from the update's statistics, which then become the sample-weighted mean of the results."""

    def __init__(self, root: nn.Module, ranks: Ranks) -> None:
        self._layers, self._ranks = list(filter(has_statistics, root.modules())), ranks
        self._start: list[list[Tensor]] = []
        self._sums: Tensor | None = None

    def begin(self, passes: int) -> None:
        self._start, self._sums = [], None
        if self._layers and passes * self._ranks.world_size > 1:
            self._start = [list(torch._foreach_add(tensors, 0)) for tensors in self._tensors()]

    def record(self, samples: int) -> None:
        """Takes in what a pass over so many samples has done to the statistics, and undoes it."""
        if not self._start:
            return
        pairs = list(zip(self._tensors(), self._start, strict=True))
        changes = [torch.cat([t.view(-1) for t in torch._foreach_sub(now, start)]).float() for now, start in pairs]
        weighted = torch.cat([*changes, changes[0].new_ones(1)])  # the last entry will count the samples
        weighted = weighted.mul_(samples) if samples else weighted.zero_()
        self._sums = weighted if self._sums is None else self._sums.add_(weighted)
        for now, start in pairs:
            torch._foreach_copy_(now, start)

    def discard(self) -> None:
        self._start = []

    def combine(self) -> None:
        """All ranks call this after their passes."""
        if not self._start or self._sums is None:
            return
        sums = self._ranks.start_all_reduce_sum(self._sums)()
        kinds = self._tensors()
        means = (sums[:-1] / sums[-1]).split([sum(t.numel() for t in tensors) for tensors in kinds])
        for tensors, mean in zip(kinds, means, strict=True):
            mean = (mean if tensors[0].is_floating_point() else mean.ceil()).to(tensors[0].dtype)
            parts = mean.split([t.numel() for t in tensors])
            torch._foreach_add_(tensors, [part.view(t.shape) for part, t in zip(parts, tensors, strict=True)])
        self.discard()

    def _tensors(self) -> list[list[Tensor]]:
        """By dtype, for the foreach calls. Their `data`, as a graph that is still needed may hold them."""
        kinds: dict[torch.dtype, list[Tensor]] = {}
        for tensor in (getattr(layer, name, None) for layer in self._layers for name in _NAMES):
            if isinstance(tensor, Tensor):
                kinds.setdefault(tensor.dtype, []).append(tensor.data)
        return list(kinds.values())
