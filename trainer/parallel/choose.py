"""Picks the strategy that a run's hardware calls for."""

from trainer.config.schema import Hardware
from trainer.parallel.ddp import DDP
from trainer.parallel.device import Device
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy, count_shards


def choose_strategy(ranks: Ranks, device: Device, hardware: Hardware) -> Strategy:
    if (shards := count_shards(ranks.world_size, hardware)) > 1:
        from trainer.parallel.fsdp.strategy import FSDP  # torch's FSDP takes a second to import

        return FSDP(ranks, device, hardware, shards)
    return (DDP if ranks.world_size > 1 else Strategy)(ranks, device, hardware)
