"""BatchNorm over the samples of all ranks: torch's own on GPUs, and ours on CPUs, where torch has none."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.errors import UsageError
from trainer.torch_internals import BatchNorm


def synchronise_batchnorm(module: nn.Module, device: torch.device) -> None:
    layers = {
        name: m
        for name, m in module.named_modules()
        if isinstance(m, BatchNorm) and not isinstance(m, nn.SyncBatchNorm)
    }
    for name, layer in layers.items():
        if type(layer).forward is not BatchNorm.forward:  # as timm's, which would lose their activation
            raise UsageError(
                f"hardware.sync_batchnorm cannot convert {name}, a {type(layer).__name__} with its own forward. "
                "Convert the model in your code (timm: timm.layers.convert_sync_batchnorm), or leave the key out."
            )
    if device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(module)
        return
    for layer in layers.values():
        layer.forward = functools.partial(_forward, layer)  # type: ignore[method-assign]


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone())
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        dist.all_reduce(total := gradients[0].clone())
        return total


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    if not layer.training:
        return BatchNorm.forward(layer, inputs)
    x = inputs.float().movedim(1, -1)  # (..., C)
    rows = x.reshape(-1, x.shape[-1]).double()  # (N, C); in float64, so that E[x²] − E[x]² does not cancel
    sums = _AllReduce.apply(torch.stack([rows.sum(0), rows.square().sum(0), rows.new_full(rows.shape[1:], len(rows))]))
    mean, count = sums[0] / sums[2], sums[2]
    variance = sums[1] / count - mean.square()
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.float(), momentum)
            layer.running_var.lerp_((variance * count / (count - 1)).float(), momentum)
    x = (x - mean.float()) * (variance + layer.eps).rsqrt().float()
    return (x * layer.weight + layer.bias if layer.affine else x).movedim(-1, 1).to(inputs.dtype)
