"""What a trained model makes of its data: generated text, or a few predictions."""

from typing import Any

import torch
from torch import nn

from trainer.loading.inspect import pair
from trainer.tasks.batches import IGNORE, predict
from trainer.tasks.generate import generate

_PROMPT_TOKENS = 16
_ROWS = 16
_THUMBNAIL = 64


def generated_text(model: nn.Module, examples: Any) -> str | None:
    """The first tokens of the held-out text, continued, or its first prompt, answered."""
    splits, length = examples.splits, examples.config.log.sample_tokens
    if not (splits.decode and length and (batch := _inputs_and_targets(examples, 1))):
        return None
    (inputs,), (targets,), ends = *batch, splits.inference.get("answer_ends", [])
    prompt = inputs[: int((targets == IGNORE).int().argmin()) + 1 if ends else _PROMPT_TOKENS].tolist()
    sizes = {key: splits.inference[key] for key in ("block_size", "vocab_size")}
    return splits.decode(generate(model, prompt, length, seed=examples.config.seed, ends=ends, **sizes))


def log_predictions(run: Any, examples: Any) -> None:
    if not (batch := _inputs_and_targets(examples, _ROWS)) or batch[1].ndim != 1:
        return
    inputs, labels = batch
    confidences, guesses = predict(run.model, examples.to_device(batch)).float().softmax(-1).max(-1)
    names = dict(enumerate(examples.splits.class_names or []))
    rows = [
        [_shown(x), names.get(label, str(label)), names.get(guess, str(guess)), confidence]
        for x, label, guess, confidence in zip(
            inputs, labels.tolist(), guesses.tolist(), confidences.tolist(), strict=True
        )
    ]
    run.log_table("samples/predictions", ["input", "label", "prediction", "confidence"], rows)


def _inputs_and_targets(examples: Any, count: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    batch = examples.batch(count)
    return pair(batch) if isinstance(batch, list | tuple) else None


def _shown(x: torch.Tensor) -> Any:
    if x.ndim != 3 or len(x) not in (1, 3):
        return " ".join(f"{value:.3g}" for value in x.flatten()[:8].tolist())
    stride = max(1, x.shape[-1] // _THUMBNAIL)
    x = x[:, ::stride, ::stride].float()
    return ((x - x.min()) / (x.max() - x.min() + 1e-9) * 255).byte().permute(1, 2, 0).numpy()  # (H, W, C)
