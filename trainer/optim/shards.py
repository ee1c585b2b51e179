"""Parameters that `fully_shard` has split over ranks. Only a run that has such tensors imports DTensor."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

# By package and exact class, since a subclass may add a stage that needs the whole tensor.
_RIGHT_ON_SHARDS = {
    "trainer.optim": "AdamW SGD GMuon Muon NorMuon",
    "torch.optim": "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop SGD",  # Rprop fails on DTensors
    "schedulefree": "AdamWScheduleFree RAdamScheduleFree SGDScheduleFree",
}


def is_sharded(tensor: Tensor) -> bool:
    """Returns whether the tensor is a DTensor."""
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """Returns this rank's shard of a DTensor, which shares its memory and may be empty, or a plain tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def is_right_on_shards(optimizer: Optimizer) -> bool:
    """Returns whether the optimizer is known to take the same step on shards as on whole parameters."""
    kind = type(optimizer)
    return kind.__name__ in _RIGHT_ON_SHARDS.get(kind.__module__.rpartition(".")[0], "").split()


def sharded_like(p: Any, value: Any) -> Tensor:
    """Returns `value`, whole or sharded, split over the ranks as the sharded parameter `p` is."""
    if is_sharded(value):
        return value if value.placements == p.placements else value.redistribute(placements=p.placements)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, p.device_mesh, p.placements, src_data_rank=None)


@dataclass(frozen=True)
class MatrixGroups:
    """The process groups of the ranks that hold a matrix. A group of only this rank is None."""

    replicas: dist.ProcessGroup | None = None  # these hold the same rows
    shards: dist.ProcessGroup | None = None  # these hold the other rows


def groups_of(name: str, p: Any) -> MatrixGroups:
    """Reads the groups from the mesh of a sharded matrix."""
    mesh = p.device_mesh
    wide = [(dim, placement) for dim, placement in enumerate(p.placements) if mesh.size(dim) > 1]
    replicas = [mesh.get_group(dim) for dim, placement in wide if placement.is_replicate()]
    shards = [mesh.get_group(dim) for dim, placement in wide if _splits_rows(placement)]
    if len(shards) > 1 or len(replicas) + len(shards) < len(wide):
        raise ValueError(
            f"Muon takes matrices that are sharded by rows, as fully_shard does by default, but {name} is placed as "
            f"{p.placements}. Shard it by rows, or put it in a group with algorithm='adam'."
        )
    return MatrixGroups(replicas[0] if replicas else None, shards[0] if shards else None)


def _splits_rows(placement: Any) -> bool:
    from torch.distributed.tensor import Shard

    return type(placement) is Shard and placement.dim == 0


def size(group: dist.ProcessGroup | None) -> int:
    return group.size() if group else 1


def rank(group: dist.ProcessGroup | None) -> int:
    return group.rank() if group else 0


def row_bounds(rows: int, shards: int) -> list[int]:
    """Where each rank's rows begin, and the last one's end. As with `torch.chunk`, late ranks may have none."""
    most = -(-rows // shards)
    return [min(shard * most, rows) for shard in range(shards + 1)]


def own_rows(p: Any) -> slice:
    """The rows that this rank holds of a tensor that `fully_shard` has split, over the last axis of its mesh."""
    mesh = p.device_mesh
    index = mesh.get_local_rank(mesh.ndim - 1)
    return slice(*row_bounds(p.shape[0], mesh.size(mesh.ndim - 1))[index : index + 2])
