"""Measurements that are not needed to train."""

import contextlib
import copy
import resource
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.engine.learner import Learner
from trainer.optim.muon import MuonBase


@contextlib.contextmanager
def measure_update(optimizer: Optimizer, line: dict[str, Any]) -> Iterator[None]:
    """Adds to `line`, per group, the update's RMS over the weights', and Muon's distance from orthogonal."""
    before = [[p.detach().clone() for p in group["params"]] for group in optimizer.param_groups]
    if isinstance(optimizer, MuonBase):
        optimizer.measure_orthogonality = True
    yield
    for name, group, old in zip(group_names(optimizer), optimizer.param_groups, before, strict=True):
        change = torch._foreach_sub([p.detach() for p in group["params"]], old)
        line[f"update_ratio/{name}"] = float(_norm(change) / _norm(old))
    if isinstance(optimizer, MuonBase):
        optimizer.measure_orthogonality = False
        line |= {f"orthogonality_error/{name}": float(value) for name, value in optimizer.orthogonality.items()}


def group_names(optimizer: Optimizer) -> list[str]:
    return [group.get("name", f"group_{index}") for index, group in enumerate(optimizer.param_groups)]


def _norm(tensors: Any) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors)).norm()


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def flops_per_sample(learner: Learner, batch: Any, samples: int) -> float:
    """Of a training pass, taken as three forward passes, as is usual for MFU. 0 if they cannot be counted."""
    from torch.utils.flop_counter import FlopCounterMode

    learner.set_training(False)
    try:
        with FlopCounterMode(display=False) as counter:
            learner(copy.deepcopy(batch), compiled=False)
        return 3 * counter.get_total_flops() / samples
    except Exception:  # the pass itself has worked before, so it is the counter that cannot follow
        return 0.0
    finally:
        learner.set_training(True)
