"""The shipped tasks with one target a sample or a token.

Their metrics are computed in evaluation only, so that training pays for none. There they collect `preds` and `target`
as torchmetrics takes them.
"""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.errors import UsageError
from trainer.loading.datasets import JoinedRows, PackedRows
from trainer.tasks.attention import teach_transformers
from trainer.tasks.batches import (
    AUX_WEIGHT,
    IGNORE,
    Result,
    all_heads,
    any_counted,
    at_least_fp32,
    call,
    check_key,
    has_labels,
    has_no_labels,
    is_encoder_decoder,
    is_transformers,
    misfit,
    only_predict,
    outside,
    predict,
    takes_documents,
    targets_of,
)
from trainer.tasks.chunked_loss import Counted
from trainer.tasks.documents import mixes_documents
from trainer.tasks.large_head import LargeHead
from trainer.tasks.router_loss import router_weight, with_padding_mask
from trainer.tasks.samples import generated_text, log_predictions


class Classification:
    """Cross-entropy, for one target a sample or many. Smoothing applies to training, so `val/loss` stays comparable.

    The classes are on the logits' axis that the targets lack: the last, or axis 1. If both fit, `class_axis` must say.
    """

    capturable = True
    class_axis: int | None = None
    z_loss: Any = 0.0
    _classes = range(0)  # until `check_model` has seen the model's
    _last_axis_wins_up_to = 2  # dimensions of the logits

    def __init__(self, label_smoothing: float = 0.0, class_axis: int | None = None) -> None:
        self.label_smoothing = check_key.fraction("label_smoothing", label_smoothing)
        self.class_axis = check_key.choice("class_axis", class_axis, [1, -1, None])

    def __call__(self, model: nn.Module, batch: Any, context: Any = None) -> Result:
        if has_no_labels(model, batch):
            return only_predict(model, batch, context, self._predictions)
        if model.training and (shares := targets_of(batch)).is_floating_point():  # (B, C), from data.mix_images
            heads = all_heads(model, batch)
            shares = F.pad(shares, (0, heads[0].shape[1] - shares.shape[1]))  # a head may have spare outputs
            loss, *others = (_cross_entropy(at_least_fp32(head), shares, self.label_smoothing) for head in heads)
            return sum((AUX_WEIGHT * other for other in others), loss), len(shares), {}
        first, *auxiliary = all_heads(model, batch)
        logits, targets = self._logits_and_targets(first, batch)  # (B, ..., C), (B, ...)
        rows, labels = logits.flatten(0, -2), targets.flatten()  # (N, C), (N,)
        smoothing = self.label_smoothing if model.training else 0.0
        loss = _cross_entropy(rows, labels, smoothing)
        for head in auxiliary:
            loss = loss + AUX_WEIGHT * _cross_entropy(
                self._logits_and_targets(head, batch)[0].flatten(0, -2), labels, smoothing
            )
        if model.training and self._has_z_loss():
            loss = loss + _z_loss(rows, labels, self.z_loss)
        if context is not None and context.collecting:
            context.collect(preds=self._predictions(logits), target=targets)
        return loss, (labels != IGNORE).sum(), {} if model.training else self._metrics(rows, labels)

    def has_targets(self, batch: Any) -> bool:
        return any_counted(self._aligned(targets_of(batch)))

    def check_model(self, model: nn.Module, batch: Any, classes: int | None) -> None:
        outputs = self._outputs(model, batch)
        needed = max(classes or 0, int(self._aligned(targets_of(batch)).max()) + 1)
        if outputs < needed:
            raise UsageError(
                f"The model does not fit the data: it has {outputs} outputs, and the data has at least "
                f"{needed} classes or tokens. Raise the model's size, or set it to null to take the data's."
            )
        self._classes = range(outputs)

    def check_targets(self, batch: Any) -> None:
        if (
            self._classes
            and has_labels(batch)
            and (value := outside(targets_of(batch), 0, self._classes[-1])) is not None
        ):
            raise UsageError(
                f"A target is {value:g}, and the model has {len(self._classes)} outputs. Number the classes from 0, "
                f"give the model more outputs, or mark the target as {IGNORE} to leave it out."
            )

    def log_samples(self, run: Any, examples: Any) -> None:
        log_predictions(run, examples)

    def _has_z_loss(self) -> bool:
        return isinstance(self.z_loss, Tensor) or self.z_loss != 0  # a ramp may have made it a tensor

    def _outputs(self, model: nn.Module, batch: Any) -> int:
        return self._logits_and_targets(predict(model, batch), batch)[0].shape[-1]

    def _aligned(self, targets: Tensor) -> Tensor:
        return targets

    def _logits_and_targets(self, logits: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
        targets = self._aligned(targets_of(batch))
        if targets.is_floating_point():
            raise UsageError("This task needs whole-number targets, and the data's are floats. Use task=regression.")
        shape = tuple(logits.shape)
        fits_last = self.class_axis != 1 and tuple(targets.shape) in (shape[:-1], (*shape[:-1], 1))
        fits_first = self.class_axis != -1 and tuple(targets.shape) == (*shape[:1], *shape[2:])
        if not (fits_last or fits_first):
            raise misfit(logits, targets, "the targets' shape with the classes as one more dimension, the last or 1")
        if fits_last and fits_first and logits.ndim > self._last_axis_wins_up_to:
            raise UsageError(
                f"Logits of shape {shape} for targets of shape {tuple(targets.shape)} may have their classes on axis 1 "
                "or on the last. Say which: +task.class_axis=1 or +task.class_axis=-1."
            )
        if fits_last:
            return at_least_fp32(logits), (targets if targets.ndim < logits.ndim else targets[..., 0]).long()
        return at_least_fp32(logits.movedim(1, -1)), targets.long()

    def _predictions(self, logits: Tensor) -> Tensor:
        """Probabilities: torchmetrics would tell logits from those batch by batch, by their range."""
        return logits.softmax(-1).movedim(-1, 1)  # (B, C, ...)

    def _metrics(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        metrics = {"accuracy": (logits.argmax(1) == targets).sum()}
        if logits.shape[1] > 5:
            metrics["accuracy_top5"] = (logits.topk(5).indices == targets[:, None]).sum()
        return metrics


class LanguageModel(Classification):
    """Cross-entropy per token, of logits (batch, tokens, vocabulary).

    `shift_labels` is for data in Hugging Face's style, whose labels are the inputs, not yet shifted. With a large
    vocabulary the logits are never whole, unless they are collected. `z_loss` is the weight of the mean squared
    log-partition, in training only.
    """

    capturable = True
    collected_padding = MappingProxyType({"preds": 0, "target": IGNORE})
    _last_axis_wins_up_to = 3
    _large_head = LargeHead()  # until `check_model` has examined a model
    _router_weight = 0.0

    def __init__(
        self,
        label_smoothing: float = 0.0,
        shift_labels: bool = False,
        class_axis: int | None = None,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__(label_smoothing, class_axis)
        self.shift_labels, self.z_loss = shift_labels, check_key.number("z_loss", z_loss)

    def __call__(self, model: nn.Module, batch: Any, context: Any = None) -> Result:
        if model.training and self._router_weight:
            return self._with_router_loss(model, batch)
        is_collecting = context is not None and context.collecting
        if not self._large_head.vocabulary(model) or is_collecting or has_no_labels(model, batch):
            return super().__call__(model, batch, context)
        targets = self._aligned(targets_of(batch)).long()  # (B, T)
        smoothing, z_loss = (self.label_smoothing, self.z_loss) if model.training else (0.0, 0.0)
        loss, hits = self._large_head(model, batch, targets, smoothing, z_loss, context)
        return loss, (targets != IGNORE).sum(), {} if model.training else {"accuracy": hits}

    def _with_router_loss(self, model: nn.Module, batch: Any) -> Result:
        """As in transformers, it balances the experts within each micro-batch."""
        outputs, targets = call(model, with_padding_mask(batch)), self._aligned(targets_of(batch)).flatten().long()
        logits = at_least_fp32(outputs.logits).flatten(0, -2)  # (B T, V)
        loss = _cross_entropy(logits, targets, self.label_smoothing)
        loss = loss + _z_loss(logits, targets, self.z_loss) if self._has_z_loss() else loss
        router_loss = outputs.aux_loss * (count := (targets != IGNORE).sum())
        return loss + self._router_weight * router_loss, count, {"router_loss": router_loss}

    # The engine trusts these only in the class that computes the loss.
    has_targets, check_targets = Classification.has_targets, Classification.check_targets

    def on_host(self, batch: Any) -> Counted | None:
        is_needed = self._large_head.is_used and has_labels(batch)
        return Counted.of(self._aligned(targets_of(batch))) if is_needed else None

    def finalize(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.inf if means["loss"] > 700 else math.exp(means["loss"])}

    def check_model(self, model: nn.Module, batch: Any, classes: int | None) -> None:
        if isinstance(batch, PackedRows) and (cause := mixes_documents(model, batch)):
            raise UsageError(
                f"data.mask_documents needs a model that starts anew where position_ids is 0, and this "
                f"{type(model).__name__} {cause}. Leave the key out; a model of transformers needs use_cache=false."
            )
        if self.shift_labels and is_encoder_decoder(model):
            raise UsageError("An encoder-decoder shifts its labels itself. Leave task.shift_labels out.")
        if self.class_axis != 1 and not is_encoder_decoder(model):
            self._large_head = LargeHead()
            self._large_head.examine(model, batch)
        super().check_model(model, batch, classes)
        self._router_weight = router_weight(model, batch)
        self.term_per_micro_batch = "the router's balancing loss" if self._router_weight else ""
        inputs, labels = batch.get("input_ids") if isinstance(batch, Mapping) else batch[0], targets_of(batch)
        if (
            isinstance(inputs, Tensor)
            and inputs.shape == labels.shape
            and not (self.shift_labels or is_encoder_decoder(model))
        ):
            counted = labels != IGNORE
            # Where a token repeats, the next one equals it too.
            telling = counted & (inputs != inputs.roll(-1, -1))
            if telling.sum() >= 4 and (inputs == labels)[counted].all():
                raise UsageError(
                    "The data's labels equal its input_ids, so the model would learn to copy. "
                    "Set task.shift_labels=true to predict the next token."
                )

    def check_packing(self, model: nn.Module, batch: JoinedRows, is_required: bool) -> None:
        """Raises the reason for which this model is to get padded rows, if there is one."""
        name = type(model).__name__
        if self._router_weight or self.shift_labels:
            raise UsageError(
                "the router's loss would count the fillers" if self._router_weight else "labels are shifted"
            )
        if is_transformers(model) and not teach_transformers(model):
            raise UsageError(f"this {name} has other layers than those of attn_implementation=sdpa")
        if cause := mixes_documents(model, batch):
            raise UsageError(f"this {name} {cause}")
        if not (is_required or takes_documents(model)):  # its attention would be over all rows at once
            raise UsageError(f"the forward of this {name} has no parameter documents")

    def log_samples(self, run: Any, examples: Any) -> None:
        if text := generated_text(run.model, examples):
            run.log_text("samples/text", text)
        else:
            super().log_samples(run, examples)

    def _outputs(self, model: nn.Module, batch: Any) -> int:
        return self._large_head.vocabulary(model) or super()._outputs(model, batch)

    def _aligned(self, targets: Tensor) -> Tensor:
        return F.pad(targets[..., 1:], (0, 1), value=IGNORE) if self.shift_labels else targets

    def _predictions(self, logits: Tensor) -> Tensor:
        """Logits (B, T, V), as torchmetrics' Perplexity takes them. This task also serves for plain classes."""
        return logits if logits.ndim == 3 else super()._predictions(logits)

    def _metrics(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": (logits.argmax(1) == targets).sum()}


class MultiLabel:
    """Binary cross-entropy, averaged over every label. A target is 0 or 1, or -100 to leave that label out."""

    capturable = True

    def __call__(self, model: nn.Module, batch: Any, context: Any = None) -> Result:
        if has_no_labels(model, batch):
            return only_predict(model, batch, context, torch.sigmoid)
        logits, targets = _alike(model, batch)  # both (B, L)
        counted, truth = targets != IGNORE, targets.clamp(min=0).to(logits.dtype)
        loss = (F.binary_cross_entropy_with_logits(logits, truth, reduction="none") * counted).sum()
        if context is not None and context.collecting:
            context.collect(preds=logits.sigmoid(), target=targets.round().long())
        metrics = {} if model.training else {"accuracy": (((logits > 0) == (truth > 0.5)) & counted).sum()}
        return loss, counted.sum(), metrics

    def has_targets(self, batch: Any) -> bool:
        return any_counted(targets_of(batch))

    def check_targets(self, batch: Any) -> None:
        if has_labels(batch) and (value := outside(targets_of(batch), 0, 1)) is not None:
            raise UsageError(
                f"task=multi_label needs a 0 or a 1 for each label, and one is {value:g}. Change the data."
            )


class Regression:
    """Squared error, averaged over every target value."""

    capturable = True

    def __call__(self, model: nn.Module, batch: Any, context: Any = None) -> Result:
        if has_no_labels(model, batch):
            return only_predict(model, batch, context, lambda outputs: outputs)
        outputs, targets = _alike(model, batch)
        targets = targets.to(outputs.dtype)
        if context is not None and context.collecting:
            context.collect(preds=outputs, target=targets)
        metrics = {} if model.training else {"mae": F.l1_loss(outputs, targets, reduction="sum")}
        return F.mse_loss(outputs, targets, reduction="sum"), targets.numel(), metrics

    def has_targets(self, batch: Any) -> bool:
        return targets_of(batch).numel() > 0

    def check_model(self, model: nn.Module, batch: Any, classes: int | None) -> None:
        if classes:
            raise UsageError("task=regression does not fit data of classes or tokens. Leave the task to the data.")

    def finalize(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"rmse": math.sqrt(means["loss"])}


def _cross_entropy(logits: Tensor, targets: Tensor, smoothing: Any) -> Tensor:
    """Summed, for logits (N, C). A ramp may have made `smoothing` a tensor, which torch would read on the host."""
    if not isinstance(smoothing, Tensor):
        return F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    sharp, flat = (F.cross_entropy(logits, targets, reduction="sum", label_smoothing=end) for end in (0.0, 1.0))
    return sharp.lerp(flat, smoothing.to(sharp))


def _z_loss(logits: Tensor, targets: Tensor, weight: Any) -> Tensor:
    """Keeps logits (N, V) from drifting (PaLM, arXiv 2204.02311)."""
    return weight * (logits.logsumexp(1).square() * (targets != IGNORE)).sum()


def _alike(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """The outputs in the targets' shape. (B, 1) against (B,) is the same values, but would broadcast to (B, B)."""
    targets, outputs = targets_of(batch), at_least_fp32(predict(model, batch))
    if outputs.squeeze().shape != targets.squeeze().shape:
        raise misfit(outputs, targets, "the same shape")
    return outputs.reshape(targets.shape), targets.float() if targets.dtype == torch.bool else targets
