"""A linear head and its cross-entropy, a few rows at a time, so that the whole logits never exist.

Shapes: N tokens, R those of one chunk, C channels, V vocabulary. The gradients are computed along with the loss, as in
Liger Kernel (arXiv 2410.10989), so no product is done twice.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.parallel import compiling
from trainer.tasks.batches import IGNORE

_CHUNK_LOGITS = 2**23
_CHUNK_LOGITS_ON_A_GPU = 2**27  # where each chunk costs launches, and no cache rewards a small one
_COMPILED_CHUNK_LOGITS_ON_A_GPU = 2**29  # which never exist in fp32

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
    smoothing: Tensor | None  # tensors, so that a ramp needs neither the host nor other compiled code
    dtype: torch.dtype  # of the matrix products
    is_training: bool
    z_loss: Tensor | None


def chunked_cross_entropy(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    squash: Squash,
    smoothing: float | Tensor,
    is_training: bool,
    z_loss: float | Tensor = 0.0,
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
    wide = torch.promote_types(dtype, torch.float32)
    on_smoothing, on_z = (
        value if isinstance(value, Tensor) else hidden.new_full((), value, dtype=wide) if value else None
        for value in (smoothing, z_loss)
    )
    settings = _Settings(squash, on_smoothing, dtype, is_training and torch.is_grad_enabled(), on_z)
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
    is_compiled, softmax = compiling.is_on(), compiling.compiled(_loss_and_slopes)
    on_a_gpu = _COMPILED_CHUNK_LOGITS_ON_A_GPU if is_compiled else _CHUNK_LOGITS_ON_A_GPU
    size = max(channels, (on_a_gpu if hidden.is_cuda else _CHUNK_LOGITS) // vocabulary)
    size = max(1, min(len(hidden), size // 1024 * 1024 or size))
    products = hidden.new_empty((size, vocabulary), dtype=dtype)  # (R, V), used again by every chunk
    widened = None if is_compiled else products if dtype == wide else torch.empty_like(products, dtype=wide)
    weight, bias = weight.to(dtype), None if bias is None else bias.detach()
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            x, labels = hidden[rows].to(dtype), targets[rows]  # (R, C), (R,)
            product = torch.mm(x, weight.T, out=products[: len(x)])
            if is_compiled:
                product, labels = compiling.with_any_rows(product), compiling.with_any_rows(labels)
            scratch = None if widened is None else widened[: len(x)]
            part, right, slopes, of_bias = softmax(product, bias, labels, settings, needed, factor, scratch)
            loss += part
            if right is not None:
                hits += right
            if d_hidden is not None:
                d_hidden[rows] = slopes @ weight
            if d_weight is not None and dtype == wide:
                d_weight.addmm_(slopes.T, x)
            elif d_weight is not None:
                d_weight += slopes.T @ x
            if d_bias is not None:
                d_bias += of_bias
    return loss, hits, (d_hidden, d_weight, d_bias)


def _loss_and_slopes(
    product: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    settings: _Settings,
    needed: tuple[bool, ...],
    factor: Tensor | None,
    scratch: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """For a chunk's `product` (R, V): the summed loss, the hits, and the gradients by the product and by the bias.

    With a `scratch` of that shape in fp32 it works in place. Compiled, it needs none.
    """
    smoothing, z_loss, squash, labels = settings.smoothing, settings.z_loss, settings.squash, labels[:, None]
    wide = torch.promote_types(product.dtype, torch.float32)
    logits = product.to(wide, copy=True) if scratch is None else scratch.copy_(product)
    squash.apply_(logits if bias is None else logits.add_(bias))
    hits = None if settings.is_training else (logits.argmax(1, keepdim=True) == labels).sum()
    flattening = (logits / squash.cap).square_().neg_().add_(1) if squash.cap and any(needed) else None  # tanh's
    logits -= (largest := logits.amax(1, keepdim=True))
    wanted = logits.gather(1, labels)  # (R, 1)
    if smoothing is not None:
        wanted = wanted + smoothing * (logits.mean(1, keepdim=True) - wanted)
    totals = logits.exp_().sum(1, keepdim=True)  # (R, 1)
    losses, weights = totals.log() - wanted, squash.scale / totals
    if z_loss is not None:
        log_partition = largest + totals.log()
        losses += z_loss * log_partition.square()
        weights *= 1 + 2 * z_loss * log_partition
    if not any(needed):
        return losses.sum(), hits, None, None

    logits *= weights
    on_label = torch.full_like(totals, -squash.scale)
    if smoothing is not None:
        on_label *= 1 - smoothing
        logits -= smoothing * (squash.scale / logits.shape[1])
    if scratch is None:  # a scatter would make the compiler write all of it out in fp32
        logits += (torch.arange(logits.shape[1], device=logits.device) == labels) * on_label
    else:
        logits.scatter_add_(1, labels, on_label)
    for multiplier in (flattening, factor):
        if multiplier is not None:
            logits *= multiplier
    slopes = logits.to(product.dtype) if scratch is None else product.copy_(logits)  # (R, V)
    return losses.sum(), hits, slopes, logits.sum(0) if needed[2] else None
