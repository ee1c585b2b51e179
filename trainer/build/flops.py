"""The floating-point operations of a training pass: three times the forward pass's matrix products, as is usual."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from trainer.engine.context import MAIN, Context
from trainer.engine.learner import Learner
from trainer.loading.data import Data
from trainer.optim import _roles
from trainer.parallel.device import Device
from trainer.torch_internals import CPU_ATTENTION


def count_flops(forward: Callable[[], Any]) -> float:
    """0 if the counter cannot follow the pass."""
    with (
        contextlib.suppress(Exception),
        FlopCounterMode(display=False, custom_mapping={CPU_ATTENTION: _attention}) as counter,
    ):
        forward()
        return 3.0 * counter.get_total_flops()
    return 0.0


def flops_on_meta(learner: Learner, data: Data) -> float:
    """For each sample. Where the model's code needs real values, six for each token and weight outside a table."""
    (batch, ids), device = data.example, Device(torch.device("meta"), "fp32", 1)
    learner.to(device.torch).eval()
    if flops := count_flops(lambda: learner(device.put(batch), Context(0, 1, False, MAIN, 0, ids, device))):
        return flops / len(ids)
    tables = _roles.embeddings(learner) - _roles.head(learner.model)
    return 6 * sum(p.numel() for p in learner.parameters() if p not in tables) * (data.tokens_per_sample or 0)


def _attention(query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any) -> int:
    """Takes shapes (B, H, T, D). torch counts a GPU's kernels in this way, and has no formula for the CPU's."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
