"""Checks that a language model keeps the documents of a packed row apart."""

import torch
from torch import nn

from trainer.errors import UsageError
from trainer.loading.datasets import PackedRows
from trainer.tasks.batches import predict

_HALF = 4


@torch.no_grad()
def check_documents(model: nn.Module, batch: PackedRows) -> None:
    """Its logits for a document must be the same after two different ones. The model must be in eval mode."""
    half = min(_HALF, batch.inputs.shape[1] // 2)
    earlier = torch.arange(2, device=batch.inputs.device)[:, None].expand(2, half)
    tokens = torch.cat([earlier, batch.inputs[:1, :half].expand(2, -1)], 1)  # (2, 2 half)
    positions = torch.arange(2 * half, device=tokens.device).expand(2, -1) % max(half, 1)
    try:
        one, other = predict(model, PackedRows(tokens, tokens, positions))[:, half:].float()
        cause = "" if (one - other).norm() <= 1e-4 * one.norm() else "lets one document see another"
    except TypeError as error:
        if "position_ids" not in str(error):
            raise
        cause = "takes no position_ids"
    if cause:
        raise UsageError(
            f"data.mask_documents needs a model that starts anew where position_ids is 0, and this "
            f"{type(model).__name__} {cause}. Leave the key out; a model of transformers needs use_cache=false."
        )
