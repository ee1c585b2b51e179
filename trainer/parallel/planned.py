"""The strategy of a dry run: one process that stands for any number of ranks."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.config.schema import Hardware
from trainer.parallel.blocks import Blocks
from trainer.parallel.choose import count_shards
from trainer.parallel.device import Device
from trainer.parallel.launcher import RankInfo
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy, check_right_on_shards


class Planned(Strategy):
    def __init__(self, device: Device, hardware: Hardware, world_size: int, is_on_cuda: bool) -> None:
        super().__init__(Ranks(RankInfo()), device, hardware)
        self.world_size, self.shards = world_size, count_shards(world_size, hardware)
        self.uses_blocks, self.is_on_cuda = self.shards > 1, is_on_cuda

    def distribute(
        self,
        module: nn.Module,
        blocks: Blocks,
        keep_replicated: Iterable[Tensor],
        ema_of: nn.Module | None,
        trial_passes: Iterable[Callable[[], Any]],
    ) -> None:
        self.blocks = blocks
        if not any(p.is_meta for p in module.parameters()):
            super().distribute(module, blocks, keep_replicated, ema_of, trial_passes)

    def prepare_optimizer(self, optimizer: Optimizer, label: str) -> None:
        if self.shards > 1:
            check_right_on_shards(optimizer, label, self.hardware)
