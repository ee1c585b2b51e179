"""The memory, the disk and the time that a run needs, worked out for the plan."""

import datetime
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from trainer.engine.state import TrainState
from trainer.optim import _roles
from trainer.optim.dtypes import DTYPES
from trainer.parallel.device import planned_flops

_WORTH_SHARDING = 2**30


def describe_memory(state: TrainState, in_parts: bool) -> str:
    (parts, is_known), shards = _lasting_bytes(state), state.strategy.shards
    shown = " + ".join(f"{_size(size / shards)} {name}" for name, size in parts.items() if size)
    unknown = "" if is_known else " and the optimizer's state"
    return f"{_size(sum(parts.values()) / shards)} a rank{f' = {shown}' * in_parts}, without activations{unknown}"


def estimates(state: TrainState, activations_per_sample: float) -> Iterator[tuple[str, str]]:
    """A dry run's extra rows. For a large model it also says what each number of shards would leave."""
    (parts, is_known), shards, micro = _lasting_bytes(state), state.strategy.shards, state.plan.batch.micro
    total, activations = sum(parts.values()), activations_per_sample * micro
    passing = {f"activations for a micro-batch of {micro:,}": activations, **_working_copies(state)}
    if shown := [f"{_size(size)} of {name}" for name, size in passing.items() if size]:
        in_all = f", so {_size(total / shards + sum(passing.values()))} a rank in all" if activations else ""
        yield "", f"about {' and '.join(shown)}{in_all}"
    if total > _WORTH_SHARDING and shards == 1:
        counts = [2**power for power in range(1, 12) if power == 1 or total / 2**power > _WORTH_SHARDING]
        yield "", f"with hardware=fsdp on {', '.join(f'{count} ranks {_size(total / count)}' for count in counts)}"
    states = (module.state_dict(keep_vars=True) for module in (state.learner.model, state.learner.task_module))
    saved = {tensor for own in states for tensor in own.values() if isinstance(tensor, torch.Tensor)}
    size = sum(tensor.nbytes for tensor in saved) + parts["optimizer state"] + parts["EMA"]
    yield "checkpoint", f"{_size(size)} each" + ("" if is_known else ", without the optimizer's state")
    yield from _time(state)


def _lasting_bytes(state: TrainState) -> tuple[dict[str, int], bool]:
    """Of all ranks together, and whether those of the optimizers' state are known."""
    parameters = list(state.learner.parameters())
    trained = [p for p in parameters if p.requires_grad]
    states = [_state_bytes(phase.optimizer, group) for phase in state.phases for group in phase.optimizer.param_groups]
    parts = {
        "weights": sum(p.numel() * p.element_size() for p in parameters),
        "gradients": sum(p.numel() * p.element_size() for p in trained),
        "optimizer state": sum(filter(None, states)),
        "EMA": sum(p.numel() * max(4, p.element_size()) for p in trained) if state.ema else 0,
    }
    return parts, None not in states


def _working_copies(state: TrainState) -> dict[str, float]:
    """What a pass holds of the weights beside their own memory."""
    learner, is_mixed = state.learner, state.learner.device.precision != "fp32"
    cast = {p for p in _roles.layouts(learner) if is_mixed and p.dtype == torch.float32}
    if state.strategy.shards == 1:
        return {"autocast's copies of the weights": 2 * sum(p.numel() for p in cast)}
    blocks = [list(block.parameters()) for block in state.strategy.blocks.values()]
    root = set(learner.parameters()).difference(*blocks)
    # The root is whole throughout, with its gradients. Two blocks are, each also in the buffer that it arrives in.
    size = sum(p.nbytes * (1 + 2 * p.requires_grad) + 2 * p.numel() * (p in cast) for p in root)

    def of_block(block: list[torch.nn.Parameter]) -> int:
        widths = ((p, 2 if is_mixed else p.element_size()) for p in block)
        return sum(p.numel() * (3 * width + (width + 4) * p.requires_grad) for p, width in widths)

    return {"gathered weights and their gradients": size + max(map(of_block, blocks), default=0)}


def _time(state: TrainState) -> Iterator[tuple[str, str]]:
    """For the updates that are left."""
    hardware, plan = state.config.hardware, state.plan
    if state.trial.flops_per_sample:
        flops = (plan.max_steps - state.progress.step) * plan.batch.effective * state.trial.flops_per_sample
        seconds = flops / (planned_flops(hardware) * plan.batch.ranks)
        length = f"{seconds / 86400:,.1f} days" if seconds >= 86400 else datetime.timedelta(seconds=math.ceil(seconds))
        gpus = f"{plan.batch.ranks:,} × {hardware.planned_gpu} at {hardware.planned_mfu:.0%} MFU"
        yield "time", f"{length} on {gpus}"


def _size(count: float) -> str:
    unit, name = next((unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (0, "")) if count >= unit)
    return f"{count / unit:.{3 if count < 999 * unit else 6}g} {name}" if unit else f"{count:.0f} bytes"


def _state_bytes(optimizer: Optimizer, group: Mapping[str, Any]) -> int | None:
    """Only buffers of their parameter's size count. None for an optimizer that is not known here."""
    if hasattr(optimizer, "moments"):
        first, second = optimizer.moments(group)
    elif isinstance(optimizer, torch.optim.Adam):
        first, second = 1, 1 + group["amsgrad"]
    elif isinstance(optimizer, torch.optim.SGD):
        first, second = bool(group["momentum"]), 0
    else:
        return None
    momentum = DTYPES[group["momentum_dtype"]].itemsize if group.get("momentum_dtype") else None
    return sum(
        p.numel() * (first * (momentum or p.element_size()) + second * p.element_size()) for p in group["params"]
    )
