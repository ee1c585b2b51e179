"""What a training pass costs for each sample: floating-point operations, and memory for its activations."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from trainer.engine.context import MAIN, Context
from trainer.engine.learner import Learner
from trainer.loading.data import Data
from trainer.optim import _roles
from trainer.optim.dtypes import DTYPES
from trainer.parallel.device import Device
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


def count_activations(learner: Learner, data: Data, device: Device) -> float:
    """The bytes that a pass keeps for its backward pass, by how they grow with its samples. 0 if that fails."""

    def kept_for(samples: int) -> int:
        (batch, ids), storages = data.trial_batch(range(samples), samples, 0), {}

        def keep(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            storages[id(storage)] = storage
            return tensor.detach()

        mode = _AsOnAGpu(DTYPES[learner.device.precision])
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), device.autocast(), mode:
            learner(device.put(batch), Context(0, 1, False, MAIN, 0, ids, device))
        return sum(storage.nbytes() for storage in storages.values())

    with contextlib.suppress(Exception):
        return max(0, kept_for(4) - kept_for(2)) / 2
    return 0.0


def costs_on_meta(learner: Learner, data: Data) -> tuple[float, float]:
    """Both. Where the model's code needs real values, six FLOPs for each token and weight outside a table."""
    (batch, ids), device = data.example, Device(torch.device("meta"), "fp32", 1)
    learner.to(device.torch).eval()
    if flops := count_flops(lambda: learner(device.put(batch), Context(0, 1, False, MAIN, 0, ids, device))):
        return flops / len(ids), count_activations(learner, data, device)
    tables = _roles.embeddings(learner) - _roles.head(learner.model)
    return 6 * sum(p.numel() for p in learner.parameters() if p not in tables) * (data.tokens_per_sample or 0), 0.0


class _AsOnAGpu(TorchFunctionMode):
    """The meta device has neither autocast nor an attention kernel that keeps no scores."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.linear, F.conv2d) and args[0].is_meta:
            args = [part.to(self._dtype) if isinstance(part, Tensor) else part for part in args]
        if function is F.scaled_dot_product_attention and args[0].is_meta:
            return _FusedAttention.apply(*(part.to(self._dtype) for part in args[:3]))
        return function(*args, **kwargs or {})


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        context.save_for_backward(query, key, value, result := value.new_empty(*query.shape[:-1], value.shape[-1]))
        return result


def _attention(query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any) -> int:
    """Takes shapes (B, H, T, D). torch counts a GPU's kernels in this way, and has no formula for the CPU's."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
