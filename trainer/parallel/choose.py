"""Picks the strategy that a run's hardware calls for."""

from trainer.config.schema import Hardware
from trainer.errors import UsageError
from trainer.parallel.ddp import DDP
from trainer.parallel.device import Device
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy


def choose_strategy(ranks: Ranks, device: Device, hardware: Hardware) -> Strategy:
    shards = ranks.world_size if hardware.shard_size == "all" else hardware.shard_size or 1
    if ranks.world_size % shards:
        raise UsageError(
            f"hardware.shard_size={shards} does not divide the {ranks.world_size} rank(s). "
            "Change it, or hardware.processes."
        )
    if shards > 1:
        from trainer.parallel.fsdp.strategy import FSDP  # torch's FSDP takes a second to import

        return FSDP(ranks, device, hardware, shards)
    return (DDP if ranks.world_size > 1 else Strategy)(ranks, device, hardware)
