"""Causal attention over rows that are joined end to end. Its cost follows each row's own length."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.loading.datasets import Documents

_TRANSFORMERS_NAME = "sdpa_within_documents"


def attend_within(
    documents: Documents,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    dropout: float = 0.0,
    window: int | None = None,
) -> Tensor:
    """The arguments and the result are (1, H, N, D); k and v may have fewer heads.

    A token attends to those before it in its own document, and with a `window` to that many at most, itself included.
    """
    if torch.is_autocast_enabled(q.device.type):  # a rotation by position may have widened some
        q, k, v = (t.to(torch.get_autocast_dtype(q.device.type)) for t in (q, k, v))
    if q.is_cuda and not dropout and v.shape[-1] == q.shape[-1] and _has_kernel(q.dtype, int(q.shape[-1])):
        return _in_one_kernel(documents, q, k, v, scale, window)
    return _one_by_one(documents, q, k, v, scale, dropout, window)


def _in_one_kernel(
    documents: Documents, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    q, k, v = (t[0].transpose(0, 1) for t in (q, k, v))  # (N, H, D)
    k, v = (t if t.shape[1] == q.shape[1] else t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    starts, longest, back = documents.starts, documents.longest, -1 if window is None else window - 1
    result: Any = varlen_attn(q, k, v, starts, starts, longest, longest, scale=scale, window_size=(back, 0))
    return result.transpose(0, 1)[None]


@torch.compiler.disable  # or it would be compiled anew for each list of lengths
def _one_by_one(
    documents: Documents, q: Tensor, k: Tensor, v: Tensor, scale: float | None, dropout: float, window: int | None
) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        visible, length = None, q.shape[2]
        if window is not None and window < length:
            visible = q.new_ones((length, length), dtype=torch.bool).tril().triu(1 - window)
        is_grouped = k.shape[1] != q.shape[1]
        result = F.scaled_dot_product_attention(
            q, k, v, visible, dropout, is_causal=visible is None, scale=scale, enable_gqa=is_grouped
        )
        return result.transpose(1, 2)  # (1, T, H, D), the order that the next layer wants

    lengths = list(filter(None, documents.lengths.tolist()))
    return torch.cat(list(map(attend, *(t.split(lengths, 2) for t in (q, k, v)))), 1).transpose(1, 2)


@torch.compiler.assume_constant_result
def _has_kernel(dtype: torch.dtype, head_size: int) -> bool:
    return dtype in (torch.bfloat16, torch.float16) and _kernel_is_right(dtype, head_size)


@functools.cache
@torch.no_grad()
def _kernel_is_right(dtype: torch.dtype, head_size: int) -> bool:
    """It needs a recent GPU and certain head sizes, and its arguments differ between versions of torch."""
    documents = Documents.of([5, 3], slots=3, longest=8)
    documents = documents._replace(starts=documents.starts.cuda())
    q, k, v = torch.arange(48 * head_size, device="cuda").sin().to(dtype).view(3, 1, 2, 8, head_size)
    try:
        found = [_in_one_kernel(documents, q, k, v, 0.3, window) for window in (None, 2)]
    except (ImportError, RuntimeError, TypeError, ValueError):
        return False
    expected = [_one_by_one(documents, q, k, v, 0.3, 0.0, window) for window in (None, 2)]
    return torch.allclose(torch.stack(found), torch.stack(expected), atol=0.03)


def teach_transformers(model: Any) -> bool:
    """Has a model of transformers attend within the `documents` that it is called with. Returns whether it can.

    A call without them gets the model's usual attention.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or config._attn_implementation not in ("sdpa", _TRANSFORMERS_NAME):
        return False
    AttentionInterface.register(_TRANSFORMERS_NAME, functools.partial(_for_transformers, AttentionInterface()["sdpa"]))
    AttentionMaskInterface.register(_TRANSFORMERS_NAME, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(_TRANSFORMERS_NAME)
    return config._attn_implementation == _TRANSFORMERS_NAME


def _for_transformers(
    usual: Any, layer: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, documents: Any = None, **keys: Any
) -> tuple[Tensor, None]:
    if documents is None:
        return usual(layer, q, k, v, *args, **keys)
    options = keys.get("scaling"), keys.get("dropout", 0.0), keys.get("sliding_window")
    return attend_within(documents, q, k, v, *options).transpose(1, 2).contiguous(), None  # (1, N, H, D)
