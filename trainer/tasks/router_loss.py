"""The balancing loss of a mixture of experts from transformers, where the model's config asks for it."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.errors import UsageError
from trainer.loading.datasets import PackedRows
from trainer.tasks.batches import IGNORE, targets_of

_WEIGHT_NAMES = ("router_aux_loss_coef", "aux_loss_coef")


@torch.no_grad()
def router_weight(model: nn.Module, batch: Any) -> float:
    """The factor on the model's `aux_loss` in its own loss, or 0. The model must be in eval mode."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else None
    if not getattr(config, "output_router_logits", False):
        return 0.0
    stated = (getattr(owner, name, None) for owner in (model, config) for name in _WEIGHT_NAMES)
    weight = float(next((value for value in stated if value is not None), 0.0))
    tokens = (batch["input_ids"] if isinstance(batch, Mapping) else batch[0])[:1, :8]  # (1, T)
    outputs = model(input_ids=tokens, labels=tokens)
    aux_loss = getattr(outputs, "aux_loss", None)
    added = outputs.loss - F.cross_entropy(outputs.logits[0, :-1].float(), tokens[0, 1:])
    if abs(added - weight * (0 if aux_loss is None else aux_loss)) > 1e-4 + 0.01 * abs(added):
        raise UsageError(
            f"{type(model).__name__} adds {added:.3g} to its loss, which its config's router loss does not explain. "
            "Give a task of your own that returns the model's loss."
        )
    return 0.0 if aux_loss is None else weight


def with_padding_mask(batch: Any) -> Any:
    """The router's statistics must leave out the padding, which follows a row's last target."""
    if isinstance(batch, Mapping | PackedRows):
        return batch
    is_target: Tensor = targets_of(batch) != IGNORE  # (B, T)
    return {"input_ids": batch[0], "attention_mask": is_target.flip(1).cummax(1).values.flip(1).long()}
