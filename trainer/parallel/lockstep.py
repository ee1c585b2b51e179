"""Keeps the ranks' collectives in the same order, whatever the user's code does on each.

One block's all-gather looks like another's, so ranks that fell out of step would mix their tensors in silence.
"""

import collections
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from trainer.errors import RunError
from trainer.parallel.ranks import Ranks


class Lockstep:
    """Before a step, the ranks agree that all have come to it, unless they agreed on it there in the update before.

    So a steady update costs nothing. A rank that departs from the usual order asks the others before it sends anything.
    If they depart alike, that is the new order. If they go on as usual, they wait for it, and it fails the run.
    """

    def __init__(self, ranks: Ranks, advice: str, values: int = 0) -> None:
        """`advice` ends the message for ranks that disagree. `values` is the most numbers that `meet` is given."""
        self._group, self._advice, self._values = ranks.new_cpu_group(), advice, values
        self._patience = timedelta(seconds=ranks.patience_seconds)
        self._descriptions: list[str] = []
        self._orders: dict[str, dict[int, int]] = collections.defaultdict(dict)  # by kind of update, and by position
        self.has_failed = False  # some rank has run out of memory, and all know it
        self.begin("", always_agrees=True)

    def new_step(self, description: str) -> int:
        self._descriptions.append(description)
        return len(self._descriptions) - 1

    def begin(self, kind: str, always_agrees: bool) -> None:
        """Starts an update. With `always_agrees`, any rank may fail at any step, and all learn of it at once."""
        self._order, self._position = {} if always_agrees else self._orders[kind], 0

    def reach(self, step: int) -> None:
        if self._order.get(self._position) == step:
            self._position += 1
        else:
            self.meet(step)

    def meet(self, step: int, values: Sequence[int] = (), failed: bool = False) -> list[int]:
        """Waits for all ranks at `step`, however usual it is. Returns the largest of each value."""
        message, work = self._send(step, values, failed)
        if (usual := self._order.get(self._position, step)) == step:
            work.wait()
        else:
            try:
                work.wait(self._patience)
            except RuntimeError:
                raise self._disagreement(step, usual) from None
        highest, negated_lowest, self.has_failed, *largest = message.tolist()
        if self.has_failed:
            raise torch.OutOfMemoryError("A rank has run out of memory.")
        if highest != -negated_lowest:
            raise self._disagreement(-negated_lowest, highest)
        self._order[self._position], self._position = step, self._position + 1
        return largest[: len(values)]

    def tell(self, step: int, values: Sequence[int]) -> None:
        """`meet`, for a rank that knows the result. Where the step is the usual one, it does not wait."""
        if self._order.get(self._position) == step:
            self._send(step, values, failed=False)
            self._position += 1
        else:
            self.meet(step, values)

    def _send(self, step: int, values: Sequence[int], failed: bool) -> tuple[torch.Tensor, Any]:
        message = torch.tensor([step, -step, failed, *values, *[0] * (self._values - len(values))], device="cpu")
        return message, dist.all_reduce(message, dist.ReduceOp.MAX, self._group, async_op=True)

    def _disagreement(self, one: int, other: int) -> RunError:
        steps = self._descriptions
        return RunError(f"One rank is about to {steps[one]}, and another to {steps[other]}. {self._advice}")
