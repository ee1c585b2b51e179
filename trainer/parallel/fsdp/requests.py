"""In inference each rank asks for the blocks that it needs, and the others join its all-gathers."""

from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist

from trainer.parallel.ranks import Ranks


class Requests:
    """Each request is announced by an all-reduce, unless it is in the plan that all ranks follow.

    The plan of an evaluation's pass is what was asked for in the one before, if all ranks used all of that.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._group = ranks.new_cpu_group()
        self._gathers: list[Callable[[bool], None]] = []
        self._plan: list[int] = []
        self.begin(is_repeated=False)

    def offer(self, gather: Callable[[bool], None]) -> Callable[[], None]:
        """Returns a function that has all ranks call `gather`, which is told whether its own rank asked for it."""
        number = len(self._gathers)
        self._gathers.append(gather)
        return lambda: self._ask(number)

    def begin(self, is_repeated: bool) -> None:
        self._is_repeated, self._planned = is_repeated, deque(self._plan if is_repeated else ())
        self._served, self._has_wasted = list[int](), False

    def finish(self) -> None:
        """Returns when no rank asks for anything any more."""
        self._follow_plan(None)
        while self._announce(None):
            pass
        if self._is_repeated:
            self._plan = [] if self._has_wasted else self._served

    def _ask(self, own: int) -> None:
        if not self._follow_plan(own):
            self._announce(own)

    def _follow_plan(self, own: int | None) -> bool:
        """Up to `own`. Returns whether the plan had that."""
        while self._planned:
            self._serve(number := self._planned.popleft(), own)
            if number == own:
                return True
        return False

    def _announce(self, own: int | None) -> bool:
        flags = torch.tensor([self._has_wasted, *(n == own for n in range(len(self._gathers)))], device="cpu").int()
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
        self._has_wasted, *asked = flags.tolist()
        for number in (number for number, is_asked in enumerate(asked) if is_asked):
            self._serve(number, own)
        return any(asked)

    def _serve(self, number: int, own: int | None) -> None:
        self._served.append(number)
        self._has_wasted |= number != own
        self._gathers[number](number == own)
