"""Segmentation by cross-entropy plus Dice."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.errors import UsageError
from trainer.tasks.batches import (
    AUX_WEIGHT,
    IGNORE,
    Result,
    all_heads,
    any_counted,
    at_least_fp32,
    check_key,
    has_labels,
    has_no_labels,
    misfit,
    only_predict,
    outside,
    predict,
    targets_of,
)


class Segmentation:
    """For logits (B, C, ...) and a mask of class numbers (B, ...). With C = 1 the mask is 0 or 1.

    An image's loss is its mean cross-entropy plus `dice_weight` × (1 − its soft Dice, averaged over the classes). Dice
    is taken image by image: over a batch it would depend on how that is split. Pixels of `ignore_index` are left out.
    """

    capturable = True
    _classes = range(0)  # until `check_model` has seen the model's

    def __init__(self, dice_weight: float = 1.0, ignore_index: int = IGNORE) -> None:
        self.dice_weight = check_key.number("dice_weight", dice_weight)
        self.ignore_index = check_key.whole("ignore_index", ignore_index, low=-(2**31))

    def __call__(self, model: nn.Module, batch: Any, context: Any = None) -> Result:
        if has_no_labels(model, batch):
            return only_predict(model, batch, context, lambda x: x.softmax(1) if x.shape[1] > 1 else x[:, 0].sigmoid())
        first, *auxiliary = all_heads(model, batch)
        loss, count, metrics = self._score(first, batch, context, model.training)
        return sum((AUX_WEIGHT * self._score(head, batch, None, True)[0] for head in auxiliary), loss), count, metrics

    def _score(self, outputs: Tensor, batch: Any, context: Any, training: bool) -> Result:
        logits, masks = self._logits_and_masks(outputs, batch)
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
        metrics = {} if training else {"dice_loss": dice_loss, "accuracy": sum_of_means(guesses == labels)}
        return sum_of_means(entropy) + self.dice_weight * dice_loss, (pixels > 0).sum(), metrics

    def has_targets(self, batch: Any) -> bool:
        return any_counted(targets_of(batch), self.ignore_index)

    def check_model(self, model: nn.Module, batch: Any, classes: int | None) -> None:
        self._classes = range(max(2, self._logits_and_masks(predict(model, batch), batch)[0].shape[1]))

    def check_targets(self, batch: Any) -> None:
        if not (self._classes and has_labels(batch)):
            return
        masks = targets_of(batch)
        value = outside(masks, 0, self._classes[-1], self.ignore_index)
        if value is None and masks.is_floating_point() and (is_fraction := masks != masks.round()).any():
            value = masks[is_fraction][0].item()
        if value is not None:
            raise UsageError(
                f"A mask has the value {value:g}, and the model has {len(self._classes)} classes. Number them from 0, "
                "give the model more channels, or set task.ignore_index."
            )

    def _logits_and_masks(self, outputs: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
        logits, masks = at_least_fp32(outputs), targets_of(batch)
        shape = (*logits.shape[:1], *logits.shape[2:])
        if logits.ndim < 3 or tuple(masks.shape) not in (shape, (shape[0], 1, *shape[1:])):
            raise misfit(logits, masks, "(batch, classes, ...) for masks of (batch, ...)")
        return logits, masks.reshape(shape).long()
