"""Keeps FSDP's collectives in the same order, whatever the user's code does on each.

Every all-gather of one block looks like that of another, so ranks that fell out of step would mix weights in silence.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.errors import RunError
from trainer.parallel.ranks import Ranks

# torch 2.14 has new names for these, and warns of the old.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Lockstep:
    """Before each of FSDP's collectives, the ranks tell each other over gloo which one they have come to.

    In training all must do the same. In inference a rank asks for the blocks that it needs, and the others
    join its all-gathers.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._group = ranks.new_cpu_group()
        self._steps: list[str] = []
        self._services: list[Callable[[bool], None]] = []
        self.in_inference = False
        self.zeroes_gradients = False  # this rank's gradients count for nothing, and may be NaN
        self.has_failed = False  # some rank has run out of memory, and all know it

    def step(self, description: str) -> Callable[..., None]:
        """Returns a function that waits until all ranks have come to this step, or one has `failed` on its way."""
        number = len(self._steps)
        self._steps.append(description)

        def agree(failed: bool = False) -> None:
            if self.in_inference:
                return
            highest, negated_lowest, self.has_failed = self.all_reduce_max([number, -number, failed])  # type: ignore[assignment]
            if self.has_failed:
                raise torch.OutOfMemoryError("A rank has run out of memory.")
            if highest != -negated_lowest:
                raise RunError(
                    f"One rank is about to {self._steps[-negated_lowest]}, and another to {self._steps[highest]}. "
                    "In training, all ranks must run the same sharded blocks in the same order. "
                    "Leave those that depend on the data or on chance out of hardware.shard_modules."
                )

        return agree

    def service(self, gather: Callable[[bool], None]) -> Callable[[], None]:
        """Returns a function that has all ranks call `gather`, which is told whether its own rank asked for it."""
        number = len(self._services)
        self._services.append(gather)

        def ask() -> None:
            self._serve(number)

        return ask

    def serve_the_others(self) -> None:
        """Returns when no rank asks for anything any more."""
        while self._serve(None):
            pass

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        dist.all_reduce(result := torch.tensor(values, dtype=torch.int32, device="cpu"), dist.ReduceOp.MAX, self._group)
        return result.tolist()

    def _serve(self, own: int | None) -> bool:
        asked = self.all_reduce_max([number == own for number in range(len(self._services))])
        for number, gather in enumerate(self._services):
            if asked[number]:
                gather(number == own)
        return any(asked)


class _Collective:
    """One of FSDP's two collectives, as `set_custom_all_gather` and `set_custom_reduce_scatter` take them.

    FSDP has allocated all that it needs by the time it calls this, so no rank can fail between agreeing and sending.
    """

    def __init__(self, lockstep: Lockstep, description: str) -> None:
        self._lockstep, self._agree = lockstep, lockstep.step(description)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        self._agree()
        return _all_gather(output_tensor, input_tensor, group, async_op)


class ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        self._agree()
        if self._lockstep.zeroes_gradients:
            input_tensor.zero_()
        return _reduce_scatter(output_tensor, input_tensor, op, group, async_op)
