"""torch's AdamW and SGD, fused by default, with momentum in a dtype of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from trainer.optim._base import BaseOptimizer, Group, gradient, uniform_batches
from trainer.optim._settings import checked
from trainer.optim.shards import local
from trainer.torch_internals import UnscalesIfFused

_FUSED_DEVICES = {"cpu", "cuda", "mps", "xpu"}


class _Fused(BaseOptimizer, UnscalesIfFused):
    """Checks each group, and fuses its step unless it says `fused=False` or its device cannot."""

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(checked(**param_group))
        group = self.param_groups[-1]
        if group["fused"] is None:
            group["fused"] = all(p.device.type in _FUSED_DEVICES for p in group["params"])

    @property
    def capturable(self) -> bool:
        """Only the fused kernels take the learning rate as a tensor without reading it on the host."""
        return all(group["fused"] for group in self.param_groups)

    def _set_momentum_dtype(self, name: str | None) -> None:
        self.defaults |= checked(momentum_dtype=name)
        for group in self.param_groups:
            group.setdefault("momentum_dtype", name)


class AdamW(_Fused, torch.optim.AdamW):
    """`torch.optim.AdamW`. `momentum_dtype` ("bf16", "fp16" or "fp32") is that of the first moment."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        momentum_dtype: str | None = None,
    ) -> None:
        settings = checked(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize)
        super().__init__(params, **settings, fused=fused)
        self._set_momentum_dtype(momentum_dtype)

    @staticmethod
    def scaling_rule(node: Mapping[str, Any]) -> dict[str, Any]:
        return {"hidden": 1, "head": 1, "eps": True}

    def _update(self, group: Group, params: list[Tensor]) -> None:
        adamw_update(self, group, params)


class SGD(_Fused, torch.optim.SGD):
    """`torch.optim.SGD`. `momentum_dtype` ("bf16", "fp16" or "fp32") is that of the momentum buffer."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        momentum_dtype: str | None = None,
    ) -> None:
        settings = checked(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        super().__init__(params, **settings, maximize=maximize, fused=fused)
        self._set_momentum_dtype(momentum_dtype)

    @staticmethod
    def scaling_rule(node: Mapping[str, Any]) -> dict[str, Any]:
        return {"batch": "linear"}

    def _update(self, group: Group, params: list[Tensor]) -> None:
        # Buffers start at zero, and are not damped on their first step. That is torch's result, without its
        # fused path's faults: a crash when a gradient first appears late, and garbage after a skipped step.
        started = [p for p in params if "momentum_buffer" in self.state.get(p, ())]
        new = [p for p in params if "momentum_buffer" not in self.state.get(p, ())]
        for subset, dampening in ((started, group["dampening"]), (new, 0.0)):
            rows = [[gradient(p), local(p)] for p in subset]
            if group["momentum"]:
                for p, row in zip(subset, rows, strict=True):
                    row.append(self._momentum(p, "momentum_buffer", group))
            for _, (grads, weights, *buffers) in uniform_batches(rows):
                options = _kernel_options(self, group, params)
                if weights[0].is_cpu and weights[0].itemsize == 2 and torch.__version__ < "2.14":
                    options["fused"] = None  # in torch 2.11, that kernel gets most 16-bit weights wrong
                sgd(
                    weights,
                    grads,
                    [*buffers[0]] if buffers else [],
                    dampening=dampening,
                    **{key: group[key] for key in ("lr", "weight_decay", "momentum", "nesterov", "maximize")},
                    **options,
                )


def adamw_update(optimizer: BaseOptimizer, group: Group, params: list[Tensor]) -> None:
    amsgrad = group.get("amsgrad", False)
    squares = ("exp_avg_sq", "max_exp_avg_sq") if amsgrad else ("exp_avg_sq",)
    states, steps = [optimizer.state[p] for p in params], optimizer._steps(params)
    rows = []
    for p, state in zip(params, states, strict=True):
        moments = [state.get(key) for key in ("exp_avg", *squares)]
        if group["momentum_dtype"] or any(moment is None or moment.dtype != p.dtype for moment in moments):
            moments = [optimizer._momentum(p, "exp_avg", group)]
            moments += [optimizer._second_moment(p, key, group) for key in squares]
        rows.append([gradient(p), local(p), *map(local, moments)])
    for indices, (grads, weights, first, second, *maxima) in uniform_batches(rows):
        adamw(
            weights,
            grads,
            first,
            second,
            maxima[0] if amsgrad else [],
            [steps[index] for index in indices],
            amsgrad=amsgrad,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=group.get("maximize", False),
            **_kernel_options(optimizer, group, params),
        )


def _kernel_options(optimizer: BaseOptimizer, group: Group, params: list[Tensor]) -> dict[str, Any]:
    fused = group.get("fused") is not False and params[0].device.type in _FUSED_DEVICES
    # GradScaler sets these two for the length of a step.
    scaling = {key: getattr(optimizer, key, None) for key in ("grad_scale", "found_inf")}
    return {"fused": fused or None, **scaling}
