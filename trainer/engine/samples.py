"""What a trained model makes of its data: generated text, or a few predictions."""

from typing import Any

import numpy as np
import torch

from trainer.data.inspect import pair
from trainer.data.loader import Reader
from trainer.engine.run import Run
from trainer.models.generate import generate
from trainer.tasks import Classification, LanguageModel
from trainer.tasks.batches import IGNORE, predict
from trainer.tracking.record import Record

_PROMPT_TOKENS = 16
_ROWS = 16
_THUMBNAIL = 64


def log_samples(run: Run, record: Record) -> None:
    """All ranks call this, as the others may hold shards that rank 0 needs."""
    with run.learner.layout.reading():
        if run.ranks.rank == 0:
            _log_samples(run, record)


def _log_samples(run: Run, record: Record) -> None:
    run.learner.eval()
    try:
        if text := _generated_text(run):
            record.log_text(run.progress.step, "samples/text", text)
        elif (run.config.wandb.mode != "disabled" or run.config.tracker) and (rows := _predictions(run)):
            columns = ["input", "label", "prediction", "confidence"]
            record.log_table(run.progress.step, "samples/predictions", columns, rows)
    except Exception as error:  # the run is finished and saved; a sample is an extra
        record.say(f"Warning: no samples could be made: {error}")
    run.learner.train()


def _examples(run: Run, count: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    reader = run.data.val or run.data.train
    if not isinstance(reader, Reader):
        return None
    batch = reader.fixed(np.unique(np.arange(count) * len(reader.dataset) // count))
    return pair(batch) if isinstance(batch, list | tuple) else None


def _generated_text(run: Run) -> str | None:
    """The first tokens of the held-out text, continued, or its first prompt, answered."""
    splits, length = run.data.splits, run.config.log.sample_tokens
    if not (splits.decode and length and isinstance(run.learner.task, LanguageModel) and (batch := _examples(run, 1))):
        return None
    (inputs,), (targets,), ends = *batch, splits.inference.get("answer_ends", [])
    prompt = inputs[: int((targets == IGNORE).int().argmin()) + 1 if ends else _PROMPT_TOKENS].tolist()
    sizes = {key: splits.inference[key] for key in ("block_size", "vocab_size")}
    return splits.decode(generate(run.learner.model, prompt, length, seed=run.config.seed, ends=ends, **sizes))


@torch.no_grad()
def _predictions(run: Run) -> list[list[Any]] | None:
    if not isinstance(run.learner.task, Classification) or not (batch := _examples(run, _ROWS)) or batch[1].ndim != 1:
        return None
    confidences, guesses = predict(run.learner.model, run.learner.device.put(batch)).float().softmax(-1).max(-1)
    names = dict(enumerate(run.data.splits.class_names or []))
    return [
        [_shown(x), names.get(label, str(label)), names.get(guess, str(guess)), confidence]
        for x, label, guess, confidence in zip(
            batch[0], batch[1].tolist(), guesses.tolist(), confidences.tolist(), strict=True
        )
    ]


def _shown(x: torch.Tensor) -> Any:
    if x.ndim != 3 or len(x) not in (1, 3):
        return " ".join(f"{value:.3g}" for value in x.flatten()[:8].tolist())
    stride = max(1, x.shape[-1] // _THUMBNAIL)
    x = x[:, ::stride, ::stride].float()
    return ((x - x.min()) / (x.max() - x.min() + 1e-9) * 255).byte().permute(1, 2, 0).numpy()  # (H, W, C)
