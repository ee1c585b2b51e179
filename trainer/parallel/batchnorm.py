"""BatchNorm over the samples of all ranks. torch's own has no CPU form, and would drop a subclass's `forward`."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.errors import UsageError
from trainer.parallel.lockstep import Lockstep
from trainer.parallel.ranks import Ranks
from trainer.torch_internals import BatchNorm


class NormSync:
    """Synchronises BatchNorm layers while `role` is set. A rank that sits out joins the all-reduces with no samples."""

    def __init__(self, root: nn.Module, converts: bool) -> None:
        """Without `converts`, only the layers that are `nn.SyncBatchNorm` already."""
        self.role: Literal["takes part", "sits out"] | None = None
        self.lockstep: Lockstep | None = None  # only with a role, since layers are copied with this object
        self.layers = [m for m in root.modules() if isinstance(m, BatchNorm if converts else nn.SyncBatchNorm)]
        for number, layer in enumerate(self.layers):  # a partial, unlike a closure, follows the layer into a deep copy
            layer.forward = functools.partial(_forward, layer.forward, number, self)  # type: ignore[method-assign]

    def new_lockstep(self, ranks: Ranks) -> Lockstep | None:
        """Its steps are the layers, and then the end of a forward pass. All ranks call this."""
        if not self.layers or ranks.world_size == 1:
            return None
        advice = (
            "The ranks have run different BatchNorm layers, by chance or by their data, so those cannot be "
            "synchronised. Set train.batch_size, which gives the same run on any ranks without that."
        )
        lockstep = Lockstep(ranks, advice)
        for number in range(len(self.layers)):
            lockstep.new_step(f"run norm layer {number}")
        lockstep.new_step("end a forward pass")
        return lockstep

    def start_pass(self, lockstep: Lockstep | None, has_samples: bool) -> None:
        if lockstep is not None:
            self.role, self.lockstep = "takes part" if has_samples else "sits out", lockstep

    def end_forward(self) -> None:
        if self.lockstep is not None:
            self.lockstep.meet(len(self.layers))

    def end_passes(self) -> None:
        self.role = self.lockstep = None

    def takes_part(self) -> bool:
        return self.role == "takes part"


def has_synchronised_layers(module: nn.Module) -> bool:
    return any(getattr(part.forward, "func", None) is _forward for part in module.modules())


def _forward(forward: Callable[..., Tensor], number: int, sync: NormSync, /, x: Tensor, *args: Any, **keys: Any) -> Any:
    if sync.role is None or not sync.layers[number].training:
        return forward(x, *args, **keys)
    return torch.compiler.disable(_synchronised)(forward, number, sync, x, *args, **keys)


def _synchronised(forward: Any, number: int, sync: NormSync, /, x: Tensor, *args: Any, **keys: Any) -> Any:
    assert sync.lockstep is not None
    sync.lockstep.reach(number)
    is_torchs = isinstance(layer := sync.layers[number], nn.SyncBatchNorm)
    if is_torchs and not x.is_cuda:
        forward, is_torchs = functools.partial(BatchNorm.forward, layer), False
    with _OverAllRanks() as mode:
        result = forward(x[:0] if sync.role == "sits out" else x, *args, **keys)
    if not (mode.was_used or is_torchs):
        raise UsageError(
            f"{type(layer).__name__} does not call F.batch_norm, so it cannot be synchronised over the ranks. "
            "Set train.batch_size, which gives the same run on any ranks without that."
        )
    # What follows a layer that sits out only has to stay finite, and to lead back to its all-reduce.
    return F.layer_norm(x, x.shape[1:]).to(result.dtype) + result.sum() if sync.role == "sits out" else result


class _OverAllRanks(TorchFunctionMode):
    was_used = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.batch_norm:
            self.was_used, function = True, _batch_norm
        return function(*args, **kwargs or {})


def _batch_norm(
    inputs: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if not training:
        return F.batch_norm(inputs, running_mean, running_var, weight, bias, False, momentum, eps)
    x = inputs.to(torch.promote_types(inputs.dtype, torch.float32))  # (B, C, ...)
    axes, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
    own_variance, own_mean = torch.var_mean(x, axes, correction=0) if count else (x.sum(axes),) * 2  # (C,)
    own_mean = own_mean.double()  # so that E[x²] − E[x]² does not cancel
    sums = _AllReduce.apply(
        count * torch.stack([own_mean, own_variance + own_mean.square(), torch.ones_like(own_mean)])
    )
    mean, total = sums[0] / sums[2], sums[2]
    variance = (sums[1] / total - mean.square()).clamp(min=0)
    if running_mean is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * total / (total - 1).clamp(min=1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (-1, *[1] * (x.ndim - 2))  # (C, 1, ...)
    return torch.addcmul(shift.to(x.dtype).view(shape), x, scale.to(x.dtype).view(shape)).to(inputs.dtype)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return _AllReduce.apply(gradients[0])
