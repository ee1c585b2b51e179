"""Segmentation by cross-entropy plus Dice."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.errors import UsageError
from trainer.tasks.batches import (
    IGNORE,
    Result,
    any_counted,
    at_least_fp32,
    check_key,
    has_no_labels,
    misfit,
    only_predict,
    predict,
    targets_of,
)


class Segmentation:
    """For logits (B, C, ...) and a mask of class numbers (B, ...). With C = 1 the mask is 0 or 1.

    An image's loss is its mean cross-entropy plus `dice_weight` × (1 − its soft Dice, averaged over the classes). Dice
    is taken image by image: over a batch it would depend on how that is split. Pixels of `ignore_index` are left out.
    """

    capturable = True

    def __init__(self, dice_weight: float = 1.0, ignore_index: int = IGNORE) -> None:
        self.dice_weight = check_key.number("dice_weight", dice_weight)
        self.ignore_index = check_key.whole("ignore_index", ignore_index, low=-(2**31))

    def __call__(self, model: nn.Module, batch: Any, context: Any = None) -> Result:
        if has_no_labels(model, batch):
            return only_predict(model, batch, context, lambda x: x.softmax(1) if x.shape[1] > 1 else x[:, 0].sigmoid())
        logits, masks = self._logits_and_masks(model, batch)
        counted = (masks != self.ignore_index).flatten(1)[:, None]  # (B, 1, P)
        scores, labels = logits.flatten(2), masks.flatten(1)[:, None] * counted  # (B, C, P), (B, 1, P)
        if scores.shape[1] == 1:
            truth, chances, guesses = labels.to(scores.dtype), scores.sigmoid(), (scores > 0).long()
            entropy = F.binary_cross_entropy_with_logits(scores, truth, reduction="none")
        else:
            classes = torch.arange(scores.shape[1], device=scores.device)[:, None]  # (C, 1)
            truth, chances, guesses = (labels == classes).to(scores.dtype), scores.softmax(1), scores.argmax(1, True)
            entropy = -scores.log_softmax(1).gather(1, labels)
        pixels = counted.sum((1, 2))  # (B,)

        def sum_of_means(values: Tensor) -> Tensor:
            return ((values * counted).sum((1, 2)) / pixels.clamp(min=1)).sum()

        # The 1 makes a class that is absent and not predicted a perfect match.
        overlap, sizes = (chances * truth * counted).sum(2), ((chances + truth) * counted).sum(2)  # (B, C)
        dice_loss = (1 - ((2 * overlap + 1) / (sizes + 1)).mean(1)).sum()
        if context is not None and context.collecting:
            context.collect(preds=chances.view_as(logits).squeeze(1), target=masks)
        metrics = {} if model.training else {"dice_loss": dice_loss, "accuracy": sum_of_means(guesses == labels)}
        return sum_of_means(entropy) + self.dice_weight * dice_loss, (pixels > 0).sum(), metrics

    def has_targets(self, batch: Any) -> bool:
        return any_counted(targets_of(batch), self.ignore_index)

    def check_model(self, model: nn.Module, batch: Any, classes: int | None) -> None:
        logits, masks = self._logits_and_masks(model, batch)
        given = targets_of(batch).reshape(masks.shape)
        is_wrong = (masks != self.ignore_index) & ((masks < 0) | (masks >= max(2, logits.shape[1])) | (masks != given))
        if is_wrong.any():
            raise UsageError(
                f"A mask has the value {given[is_wrong][0].item():g}, and the model has {logits.shape[1]} output "
                "channel(s). Number the classes from 0, give the model more channels, or set task.ignore_index."
            )

    def _logits_and_masks(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        logits, masks = at_least_fp32(predict(model, batch)), targets_of(batch)
        shape = (*logits.shape[:1], *logits.shape[2:])
        if logits.ndim < 3 or tuple(masks.shape) not in (shape, (shape[0], 1, *shape[1:])):
            raise misfit(logits, masks, "(batch, classes, ...) for masks of (batch, ...)")
        return logits, masks.reshape(shape).long()
