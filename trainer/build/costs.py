"""Counts the floating-point operations of a training pass."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.flop_counter import FlopCounterMode

from trainer.torch_internals import CPU_ATTENTION


def count_flops(forward: Callable[[], Any]) -> float:
    """Three times the forward pass's matrix products, as is usual. 0 if the counter cannot follow the pass."""
    with (
        contextlib.suppress(Exception),
        FlopCounterMode(display=False, custom_mapping={CPU_ATTENTION: _attention}) as counter,
    ):
        forward()
        return 3.0 * counter.get_total_flops()
    return 0.0


def _attention(query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any) -> int:
    """Takes shapes (B, H, T, D). torch counts a GPU's kernels in this way, and has no formula for the CPU's."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
