"""The shipped tasks. Their metrics are computed in evaluation only, so that training pays for none."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.errors import UsageError

IGNORE = -100
Result = tuple[Tensor, Tensor | int, dict[str, Tensor]]


def _targets(batch: Any) -> Tensor:
    if isinstance(batch, Mapping):
        if "labels" not in batch:
            raise UsageError(f"A dict batch needs its target under 'labels'; this one has {', '.join(batch)}.")
        targets = batch["labels"]
    else:
        targets = batch[1] if isinstance(batch, list | tuple) and len(batch) == 2 else None
    if not isinstance(targets, Tensor):
        raise UsageError(
            "The shipped tasks need samples of (input, target) with a numeric target, or dicts with 'labels'. "
            "For another structure, give your own task by task._target_."
        )
    return targets


def _call(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**{key: value for key, value in batch.items() if key != "labels"})
    return model(batch[0])


def predict(model: nn.Module, batch: Any) -> Tensor:
    outputs = _call(model, batch)
    if isinstance(outputs, Tensor):
        return outputs
    outputs = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", None)
    if not isinstance(outputs, Tensor):
        raise UsageError("The model must return a tensor or an object with logits. Or give your own task.")
    return outputs


def _at_least_fp32(outputs: Tensor) -> Tensor:
    return outputs if outputs.dtype == torch.float64 else outputs.float()


def _misfit(outputs: Tensor, targets: Tensor, wanted: str) -> UsageError:
    return UsageError(
        f"The model does not fit the data: it gives shape {tuple(outputs.shape)} for targets of shape "
        f"{tuple(targets.shape)}, and the task needs {wanted}. Choose another model or task."
    )


class Classification:
    """Cross-entropy over the last dimension. Smoothing applies to training, so `val/loss` stays comparable."""

    def __init__(self, label_smoothing: float = 0.0) -> None:
        if not isinstance(label_smoothing, int | float) or not 0 <= label_smoothing < 1:
            raise UsageError(f"task.label_smoothing={label_smoothing} must be a number from 0 to below 1.")
        self.label_smoothing = label_smoothing

    def __call__(self, model: nn.Module, batch: Any) -> Result:
        logits, targets = self._flat(model, batch)  # (N, C), (N,)
        smoothing = self.label_smoothing if model.training else 0.0
        loss = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
        return loss, (targets != IGNORE).sum(), {} if model.training else self._metrics(logits, targets)

    def has_targets(self, batch: Any) -> bool:
        """Asked of the batch on the host, so that a GPU need not be waited for to learn of an empty update."""
        return bool((self._aligned(_targets(batch)) != IGNORE).any())

    def check(self, model: nn.Module, batch: Any, classes: int | None) -> None:
        logits, targets = self._flat(model, batch)
        needed = max(classes or 0, int(targets.max()) + 1)
        if logits.shape[1] < needed:
            raise UsageError(
                f"The model does not fit the data: it has {logits.shape[1]} outputs, and the data has at least "
                f"{needed} classes or tokens. Raise the model's size, or set it to null to take the data's."
            )

    def _aligned(self, targets: Tensor) -> Tensor:
        return targets

    def _flat(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        targets = self._aligned(_targets(batch))
        if targets.is_floating_point():
            raise UsageError("This task needs whole-number targets, and the data's are floats. Use task=regression.")
        logits = predict(model, batch)
        if logits.shape[:-1] != targets.shape and (*logits.shape[:-1], 1) != targets.shape:
            raise _misfit(logits, targets, "the targets' shape with the classes as one more, last dimension")
        return _at_least_fp32(logits.reshape(-1, logits.shape[-1])), targets.reshape(-1).long()

    def _metrics(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        hits = logits.topk(min(5, logits.shape[1])).indices == targets[:, None]  # (N, 5)
        return {"accuracy": (logits.argmax(1) == targets).sum(), "accuracy_top5": hits.sum()}


class LanguageModel(Classification):
    """`shift_labels` is for data in Hugging Face's style, whose labels are the inputs, not yet shifted."""

    def __init__(self, label_smoothing: float = 0.0, shift_labels: bool = False) -> None:
        super().__init__(label_smoothing)
        self.shift_labels = shift_labels

    def finalize(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.inf if means["loss"] > 700 else math.exp(means["loss"])}

    def check(self, model: nn.Module, batch: Any, classes: int | None) -> None:
        super().check(model, batch, classes)
        if isinstance(batch, Mapping) and "input_ids" in batch and not self.shift_labels:
            inputs, labels = batch["input_ids"], batch["labels"]
            counted = labels != IGNORE
            if inputs.shape == labels.shape and counted.sum() > 4 and (inputs == labels)[counted].all():
                raise UsageError(
                    "The data's labels equal its input_ids, so the model would learn to copy. "
                    "Set task.shift_labels=true to predict the next token."
                )

    def _aligned(self, targets: Tensor) -> Tensor:
        return F.pad(targets[..., 1:], (0, 1), value=IGNORE) if self.shift_labels else targets

    def _metrics(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": (logits.argmax(1) == targets).sum()}


class Regression:
    """Squared error, averaged over every target value."""

    def __call__(self, model: nn.Module, batch: Any) -> Result:
        targets, outputs = _targets(batch), _at_least_fp32(predict(model, batch))
        # (B, 1) against (B,) is the same values; left alone it would broadcast to (B, B).
        if outputs.squeeze().shape != targets.squeeze().shape:
            raise _misfit(outputs, targets, "the same shape")
        targets = targets.reshape(outputs.shape).to(outputs.dtype)
        metrics = {} if model.training else {"mae": F.l1_loss(outputs, targets, reduction="sum")}
        return F.mse_loss(outputs, targets, reduction="sum"), targets.numel(), metrics

    def check(self, model: nn.Module, batch: Any, classes: int | None) -> None:
        if classes:
            raise UsageError("task=regression does not fit data of classes or tokens. Leave the task to the data.")

    def finalize(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"rmse": math.sqrt(means["loss"])}
