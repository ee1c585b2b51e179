"""FSDP's two collectives, as `set_custom_all_gather` and `set_custom_reduce_scatter` take them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.14 has new names for these, and warns of the old.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass
class _Collective:
    """FSDP has allocated all that it needs by the time it calls this, so no rank can fail after `before`."""

    before: Callable[[Tensor], None]  # is given what this rank is about to send

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        self.before(input_tensor)
        return _all_gather(output_tensor, input_tensor, group, async_op)


class ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        self.before(input_tensor)
        return _reduce_scatter(output_tensor, input_tensor, op, group, async_op)
