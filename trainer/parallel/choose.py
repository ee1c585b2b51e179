"""Picks the strategy that a run's hardware calls for."""

from trainer.config.schema import Hardware
from trainer.errors import UsageError
from trainer.parallel.ddp import DDP
from trainer.parallel.device import Device
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy


def count_shards(world_size: int, hardware: Hardware) -> int:
    shards = world_size if hardware.shard_size == "all" else hardware.shard_size or 1
    if world_size % shards:
        raise UsageError(
            f"hardware.shard_size={shards} does not divide the {world_size} rank(s). Change it, or hardware.processes."
        )
    return shards


def choose_strategy(ranks: Ranks, device: Device, hardware: Hardware) -> Strategy:
    if (shards := count_shards(ranks.world_size, hardware)) > 1:
        from trainer.parallel.fsdp.strategy import FSDP  # torch's FSDP takes a second to import

        return FSDP(ranks, device, hardware, shards)
    return (DDP if ranks.world_size > 1 else Strategy)(ranks, device, hardware)
