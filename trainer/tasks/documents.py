"""Checks that a language model keeps the documents of a packed row apart."""

import torch
from torch import nn

from trainer.loading.datasets import Documents, JoinedRows, PackedRows
from trainer.tasks.batches import predict

_HALF = 4


@torch.no_grad()
def mixes_documents(model: nn.Module, batch: PackedRows | JoinedRows) -> str | None:
    """Says how, unless its logits for a document are the same after two different ones. It must be in eval mode."""
    half, device = min(_HALF, batch.inputs.shape[1] // 2), batch.inputs.device
    positions = torch.arange(2 * half, device=device)[None] % max(half, 1)
    documents = Documents.of([half, half], 2, half)
    documents = documents._replace(starts=documents.starts.to(device))

    def logits_after(earlier: int) -> torch.Tensor:
        tokens = torch.cat([batch.inputs.new_full((1, half), earlier), batch.inputs[:1, :half]], 1)  # (1, 2 half)
        parts = tokens, tokens, positions
        rows = JoinedRows(*parts, documents) if isinstance(batch, JoinedRows) else PackedRows(*parts)
        return predict(model, rows)[:, half:].float()

    try:
        one, other = logits_after(0), logits_after(1)
    except TypeError as error:
        if "position_ids" not in str(error):
            raise
        return "takes no position_ids"
    return None if (one - other).norm() <= 1e-4 * one.norm() else "lets one document see another"
