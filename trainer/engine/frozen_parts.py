"""A task's frozen, pretrained modules, such as a teacher. Checkpoints hold their SHA-256 in place of their weights."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import UsageError
from trainer.parallel.strategy import Strategy

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(module: nn.Module) -> str:
    """Of its parameters, which must be whole."""
    digest = hashlib.sha256()
    for p in module.parameters():
        digest.update(p.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


class FrozenParts:
    """The config builds these again. One that code changes, as a momentum teacher, is saved from then on."""

    def __init__(self, task: nn.Module, fingerprints: Mapping[str, str], strategy: Strategy) -> None:
        """`fingerprints` are by the modules' names in `task`, which has its initial weights and is distributed."""
        self._task, self._as_built, self._strategy = task, dict(fingerprints), strategy
        self._checksums = {name: self._checksum(name) for name in fingerprints}

    def unchanged(self) -> dict[str, str]:
        """The fingerprints of the parts that need not be saved. All ranks call this."""
        names = list(self._checksums)
        if names:
            changes = [not torch.equal(self._checksums[name], self._checksum(name)) for name in names]
            for name, has_changed in zip(
                names, self._strategy.ranks.all_reduce_max(list(map(int, changes))), strict=True
            ):
                if has_changed:
                    del self._checksums[name]
        return {name: self._as_built[name] for name in self._checksums}

    def keys_of(self, fingerprints: Mapping[str, str]) -> set[str]:
        """The keys of the task's `state_dict` that hold the parameters of these parts."""
        parts = ((name, self._task.get_submodule(name)) for name in fingerprints)
        return {key for name, part in parts for key, _ in part.named_parameters(name, remove_duplicate=False)}

    def left_out_of(self, saved: Mapping[str, Any], source: str) -> set[str]:
        """The keys that a checkpoint lacks, if what has been built for them is what it was trained with."""
        for name, expected in saved.get("frozen_parts", {}).items():
            if self._as_built.get(name) != expected:
                raise UsageError(
                    f"task.{name} does not have the frozen pretrained weights that {source} was trained with, and "
                    "which it leaves out. Put the original weights back."
                )
        return self.keys_of(saved.get("frozen_parts", {}))

    def _checksum(self, name: str) -> Tensor:
        shards = self._strategy.local_shards(list(self._task.get_submodule(name).parameters()))
        bits = (shard.detach().reshape(-1).view(_INTEGERS[shard.element_size()]) for shard in shards)
        return torch.stack([part.sum(dtype=torch.int64).cpu() for part in bits])
