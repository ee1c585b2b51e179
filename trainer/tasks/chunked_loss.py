"""A linear head and its cross-entropy, a few rows at a time, so that the whole logits never exist.

Shapes: N tokens, R those of one chunk, C channels, V vocabulary. The gradients are computed along with the loss, as in
Liger Kernel (arXiv 2410.10989), so no product is done twice.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.tasks.batches import IGNORE

_CHUNK_LOGITS = 2**23
_LARGER_ON_A_GPU = 16  # where each chunk costs launches, and no cache rewards a small one

_Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of the hidden states, the weight and the bias


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output x: `scale × x`, or with a soft cap `cap × tanh(scale × x / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, x: Tensor) -> Tensor:
        if self.cap is not None:
            return x.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return x if self.scale == 1 else x.mul_(self.scale)


class Counted(NamedTuple):
    """Which of the flattened targets count, or None if all do. Finding them on a GPU makes the host wait."""

    rows: Tensor | None

    @classmethod
    def of(cls, targets: Tensor) -> "Counted":
        rows = (targets.flatten() != IGNORE).nonzero()[:, 0]
        return cls(rows if len(rows) < targets.numel() else None)


@dataclass(frozen=True)
class _Settings:
    squash: Squash
    smoothing: float
    dtype: torch.dtype  # of the matrix products
    is_training: bool
    z_loss: float


def chunked_cross_entropy(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    squash: Squash,
    smoothing: float,
    is_training: bool,
    z_loss: float = 0.0,
    context: Any = None,
) -> tuple[Tensor, Tensor]:
    """Returns the summed loss and, outside training, how many targets were the likeliest token.

    hidden: (..., C); targets: (...). The head is applied only where there is a target.
    """
    device, targets = hidden.device.type, targets.flatten()
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    hidden, known = hidden.flatten(0, -2), getattr(context, "from_host", None)
    if (rows := (known if isinstance(known, Counted) else Counted.of(targets)).rows) is not None:
        hidden, targets = hidden.index_select(0, rows), targets[rows]
    settings = _Settings(squash, smoothing, dtype, is_training and torch.is_grad_enabled(), z_loss)
    return _HeadLoss.apply(hidden, head.weight, head.bias, targets, settings)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, settings: _Settings
    ) -> tuple[Tensor, Tensor]:
        # In fp16 the gradients have to wait for the loss scale, without which the small ones would vanish.
        is_early = settings.is_training and settings.dtype != torch.float16
        needed = ctx.needs_input_grad[:3] if is_early else (False, False, False)
        loss, hits, gradients = _in_chunks(hidden, weight, bias, targets, settings, needed)
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.settings, ctx.gradients = settings, gradients if is_early else None
        ctx.mark_non_differentiable(hits)
        return loss, hits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            hidden, weight, bias, targets = ctx.saved_tensors
            gradients = _in_chunks(hidden, weight, bias, targets, ctx.settings, ctx.needs_input_grad[:3], factor)[2]
        else:
            gradients = [None if gradient is None else gradient.mul_(factor) for gradient in gradients]
        return *gradients, None, None


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    settings: _Settings,
    needed: tuple[bool, ...],
    factor: Tensor | None = None,
) -> tuple[Tensor, Tensor, _Gradients]:
    """Returns the loss, the hits, and the `needed` gradients of `factor` times the loss."""
    dtype, wide = settings.dtype, torch.promote_types(settings.dtype, torch.float32)
    vocabulary, channels = weight.shape
    loss, hits = hidden.new_zeros((), dtype=wide), targets.new_zeros(())
    d_hidden = torch.empty_like(hidden) if needed[0] else None
    d_weight = torch.zeros_like(weight, dtype=wide) if needed[1] else None
    d_bias = weight.new_zeros(vocabulary, dtype=wide) if needed[2] else None

    # With fewer rows than channels, reading the weight and its gradient for each chunk would take most of the time.
    logits_at_once = _CHUNK_LOGITS * (_LARGER_ON_A_GPU if hidden.is_cuda else 1)
    size = max(1, min(len(hidden), max(channels, logits_at_once // vocabulary)))
    products = hidden.new_empty((size, vocabulary), dtype=dtype)  # (R, V), used again by every chunk
    widened = products if dtype == wide else torch.empty_like(products, dtype=wide)
    weight = weight.to(dtype)
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            x, labels = hidden[rows].to(dtype), targets[rows]  # (R, C), (R,)
            product = torch.mm(x, weight.T, out=products[: len(x)])
            logits = widened[: len(x)].copy_(product)  # no work where the two are one tensor
            settings.squash.apply_(logits if bias is None else logits.add_(bias))
            if not settings.is_training:
                hits += (logits.argmax(1) == labels).sum()
            loss += _cross_entropy_(logits, labels, settings, any(needed))
            if not any(needed):
                continue
            slopes = product.copy_(logits if factor is None else logits.mul_(factor))  # (R, V)
            if d_hidden is not None:
                d_hidden[rows] = slopes @ weight
            if d_weight is not None and dtype == wide:
                d_weight.addmm_(slopes.T, x)
            elif d_weight is not None:
                d_weight += slopes.T @ x
            if d_bias is not None:
                d_bias += logits.sum(0)
    return loss, hits, (d_hidden, d_weight, d_bias)


def _cross_entropy_(logits: Tensor, labels: Tensor, settings: _Settings, with_gradient: bool) -> Tensor:
    """Returns the summed loss of logits (R, V), and leaves in them its gradient by the head's output, if asked."""
    smoothing, squash, labels = settings.smoothing, settings.squash, labels[:, None]
    flattening = (logits / squash.cap).square_().neg_().add_(1) if squash.cap and with_gradient else None  # tanh's
    logits -= (largest := logits.amax(1, keepdim=True))
    wanted = logits.gather(1, labels)  # (R, 1)
    if smoothing:
        wanted = wanted.lerp(logits.mean(1, keepdim=True), smoothing)
    totals = logits.exp_().sum(1, keepdim=True)  # (R, 1)
    losses, weights = totals.log() - wanted, squash.scale / totals
    if settings.z_loss:
        log_partition = largest + totals.log()
        losses += settings.z_loss * log_partition.square()
        weights *= 1 + 2 * settings.z_loss * log_partition
    if with_gradient:
        logits *= weights
        logits.scatter_add_(1, labels, torch.full_like(totals, -squash.scale * (1 - smoothing)))
        if smoothing:
            logits -= squash.scale * smoothing / logits.shape[1]
        if flattening is not None:
            logits *= flattening
    return losses.sum()
