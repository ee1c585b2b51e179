"""The update rules of GMuon (as in RAEv2), NorMuon and Muon (as in ELF)."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from trainer.optim import _kernels, _roles, _stages
from trainer.optim._base import Group, gradient, uniform_batches
from trainer.optim._composite import MuonBase, is_cautious, learning_rate
from trainer.optim._settings import checked
from trainer.optim._stacks import Matrix, Stack
from trainer.optim.newton_schulz import GRAM_EPS, resolve_coefficients
from trainer.optim.shards import local
from trainer.optim.standard import adamw_update

__all__ = ["GMuon", "Muon", "MuonBase", "NorMuon"]


class GMuon(MuonBase):
    """Muon by Gram Newton-Schulz for a model's matrices, and AdamW for the rest.

    `params` is a module, or parameters, named parameters or groups. From a module, `matrices="hidden"` (the
    default) leaves embeddings and the output head to AdamW, and norms and biases are not decayed.
    `betas` and `eps` are AdamW's alone, and `adamw_lr` is its rate if that differs from `lr`.
    """

    _gram = True
    _ns_eps = GRAM_EPS
    _adam_name = "AdamW"
    _transposed = (_roles.IN_OUT,)

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float = 1e-3,
        *,
        adamw_lr: float | None = None,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        cautious_decay: bool = False,
        nesterov: bool = True,
        betas: Sequence[float] = (0.9, 0.95),
        eps: float = 1e-8,
        adjust_lr: str | None = "rms_norm",
        ns_coefficients_preset: str | Sequence[Sequence[float]] = "POLAR_EXPRESS_COEFFICIENTS",
        ns_dtype: str = "auto",
        ns_use_kernels: bool = False,
        matrices: str | None = None,
        split_qkv: bool = False,
        momentum_dtype: str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            cautious_decay=cautious_decay,
            nesterov=nesterov,
            betas=betas,
            eps=eps,
            adjust_lr=adjust_lr,
            ns_coefficients=resolve_coefficients(ns_coefficients_preset),
            ns_dtype=ns_dtype,
            ns_use_kernels=ns_use_kernels,
            momentum_dtype=momentum_dtype,
            adamw_lr=adamw_lr,
            matrices=matrices,
            split_qkv=split_qkv,
        )

    @staticmethod
    def scaling_rule(node: Mapping[str, Any]) -> dict[str, Any] | None:
        """It goes by the factor on the orthogonal update."""
        powers = {"rms_norm": (0.5, 1), "spectral_norm": (0, 0), None: (0, 0.5)}.get(node.get("adjust_lr", "rms_norm"))
        return powers and {"hidden": powers[0], "head": powers[1]}

    def _check_muon_group(self, group: Group) -> None:
        super()._check_muon_group(group)
        if self.defaults["ns_use_kernels"]:
            _kernels.check(group["params"][0][1].device, group["ns_dtype"], group["ns_coefficients"])

    def _newton_schulz(self, directions: Tensor, like: Matrix) -> Tensor:
        # From the defaults, since loaded groups may have been saved on a GPU that had the kernels.
        if self.defaults["ns_use_kernels"] and _kernels.suit(directions):
            return _kernels.load(like.coefficients)(directions)
        return super()._newton_schulz(directions, like)

    def _accumulate(self, buffers: list[Tensor], grads: list[Tensor], momentum: float) -> None:
        _add(grads, buffers, momentum, out=buffers)

    def _direction(
        self, group: Group, steps: list[Tensor], grads: list[Tensor], buffers: list[Tensor], out: list[Tensor]
    ) -> None:
        if group["nesterov"]:
            _add(grads, buffers, group["momentum"], out)
        else:
            torch._foreach_copy_(out, buffers)

    def _scale(self, group: Group, fan_out: int, fan_in: int) -> float:
        if group["adjust_lr"] == "rms_norm":
            return 0.2 * math.sqrt(max(fan_out, fan_in))
        return math.sqrt(fan_out / fan_in) if group["adjust_lr"] == "spectral_norm" else 1.0

    def _adam(self, group: Group, params: list[Tensor]) -> None:
        if is_cautious(group):
            # AdamW's direction has the signs of its first moment, as this step is about to make it.
            grads = [gradient(p) for p in params]
            old = [self._momentum(p, "exp_avg", group).to(p.dtype) for p in params]
            moments = torch._foreach_lerp(old, grads, 1 - group["betas"][0])
            _stages.decay_cautiously([local(p) for p in params], moments, learning_rate(group) * group["weight_decay"])
            group = {**group, "weight_decay": 0.0}
        adamw_update(self, group, params)


class NorMuon(GMuon):
    """GMuon with one more stage, which evens out the sizes of the neurons' updates (arXiv 2510.05491).

    Each row or column of an orthogonalised update is divided by the root of its running mean square, whose decay is
    `normuon_beta`, and the update is scaled back to its norm. The other arguments are GMuon's.
    """

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float = 1e-3,
        *,
        normuon_beta: float = 0.95,
        weight_decay: float = 0.0,
        ns_dtype: str = "auto",
        **settings: Any,
    ) -> None:
        own = checked(normuon_beta=normuon_beta)
        super().__init__(params, lr, weight_decay=weight_decay, ns_dtype=ns_dtype, **settings)
        self.defaults |= own
        for group in self.param_groups:
            group.setdefault("normuon_beta", own["normuon_beta"])

    def _finished(self, results: list[tuple[Stack, Tensor]]) -> Iterator[tuple[Stack, Tensor]]:
        for (stack, updates), sums in zip(results, _stages.sums_of_squares(results), strict=True):
            betas = [self.param_groups[matrix.group]["normuon_beta"] for matrix in stack]
            yield stack, updates * _stages.normalising_factors(stack, sums, [*map(self._mean_square, stack)], betas)

    def _mean_square(self, matrix: Matrix) -> Tensor:
        state = self.state[matrix.param]
        if "mean_square" not in state:
            shape = 3 if matrix.part else 1, max(matrix.shape)
            state["mean_square"] = torch.zeros(shape, dtype=torch.float32, device=matrix.param.device)
        return state["mean_square"][matrix.third]


class Muon(MuonBase):
    """Muon by plain Newton-Schulz for a model's matrices, and Nesterov Adam for the rest.

    It takes `params` as GMuon does. Its steps are not scaled to AdamW's, so its rates are on another scale.
    """

    _gram = False
    _ns_eps = 1e-8
    _adam_name = "Nesterov Adam"
    _transposed = (_roles.IN_OUT, _roles.UNKNOWN)

    @staticmethod
    def scaling_rule(node: Mapping[str, Any]) -> dict[str, Any]:
        return {"hidden": 0, "head": 0.5}

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float = 1e-3,
        *,
        adamw_lr: float | None = None,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        ns_dtype: str = "fp32",
        matrices: str | None = None,
        split_qkv: bool = False,
        momentum_dtype: str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            betas=betas,
            eps=eps,
            ns_coefficients=((3.4445, -4.7750, 2.0315),) * 5,
            ns_dtype=ns_dtype,
            momentum_dtype=momentum_dtype,
            adamw_lr=adamw_lr,
            matrices=matrices,
            split_qkv=split_qkv,
        )

    def _accumulate(self, buffers: list[Tensor], grads: list[Tensor], momentum: float) -> None:
        torch._foreach_lerp_(buffers, grads, 1 - momentum)

    def _direction(
        self, group: Group, steps: list[Tensor], grads: list[Tensor], buffers: list[Tensor], out: list[Tensor]
    ) -> None:
        on_buffers, on_grads = _nesterov_weights(group["momentum"], torch.stack(steps))
        torch._foreach_copy_(out, buffers)
        torch._foreach_mul_(out, (on_buffers / on_grads).unbind())
        torch._foreach_add_(out, grads)
        torch._foreach_mul_(out, on_grads.unbind())

    def _scale(self, group: Group, fan_out: int, fan_in: int) -> float:
        return math.sqrt(max(1, fan_out / fan_in))

    def _adam(self, group: Group, params: list[Tensor]) -> None:
        lr, (beta1, beta2) = learning_rate(group), group["betas"]
        self._decay(group, params)
        counts = self._count_step(params)
        rows = [
            (gradient(p), local(p), self._momentum(p, "exp_avg", group), self._second_moment(p, "exp_avg_sq", group))
            for p in params
        ]
        for indices, (grads, weights, first, second) in uniform_batches(rows):
            steps = torch.stack([counts[index] for index in indices])
            steps = steps.to(torch.promote_types(steps.dtype, weights[0].dtype))
            torch._foreach_lerp_(first, grads, 1 - beta1)
            torch._foreach_mul_(second, beta2)
            torch._foreach_addcmul_(second, grads, grads, 1 - beta2)
            roots = torch._foreach_sqrt(second)
            torch._foreach_div_(roots, _bias_correction(beta2, steps).sqrt().unbind())
            torch._foreach_add_(roots, group["eps"])
            for moments, shares in zip((first, grads), _nesterov_weights(beta1, steps), strict=True):
                torch._foreach_addcdiv_(weights, torch._foreach_mul(moments, (lr * shares).unbind()), roots, -1)


def _add(grads: list[Tensor], buffers: list[Tensor], factor: float, out: list[Tensor]) -> None:
    """Writes gradient + factor × buffer into `out`, which may be `buffers`."""
    # A CPU pays for each pass over memory, and a GPU for each launch. Sums in 16 bits would lose digits.
    if all(t.is_cpu and t.dtype == out[0].dtype for t in (*grads, *buffers)):
        for grad, buffer, target in zip(grads, buffers, out, strict=True):
            torch.add(grad, buffer, alpha=factor, out=target)
    elif out is buffers:
        torch._foreach_mul_(out, factor)
        torch._foreach_add_(out, grads)
    else:
        torch._foreach_copy_(out, grads)
        torch._foreach_add_(out, buffers, alpha=factor)


def _nesterov_weights(beta: float, steps: Tensor) -> tuple[Tensor, Tensor]:
    """The bias-corrected weights of the momentum and of the gradient in a look-ahead step."""
    return beta / _bias_correction(beta, steps + 1), (1 - beta) / _bias_correction(beta, steps)


def _bias_correction(beta: float, steps: Tensor) -> Tensor:
    """1 − beta^steps, in a form that loses no digits for a beta near 1."""
    return -torch.expm1(steps * (math.log(beta) if beta else -math.inf))
