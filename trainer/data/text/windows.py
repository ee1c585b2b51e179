"""Files of token ids, served as non-overlapping windows."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data._checks import check
from trainer.data.text.passages import sketch_passages
from trainer.data.text.token_files import TokenFiles
from trainer.data.text.tokenizers import Tokenizer
from trainer.errors import UsageError
from trainer.loading.content import Sketch
from trainer.loading.datasets import BatchedDataset, PackedRows, Splits

_IGNORED_TARGET = -100


class TokenSpan(NamedTuple):
    """Some of the ids of `files`.

    To keep documents apart, `ends` is the id that lies between two, or a file with the last position of each
    separator. That token counts as the next document's first, so that no target has to be dropped.
    """

    files: TokenFiles
    span: range
    ends: int | Path | None = None


class Windows(BatchedDataset):
    """Sample i is (t[i*T : i*T+T], t[i*T+1 : i*T+T+1]) for the tokens t and T = block_size.

    With `pad`, the last short window is kept, and filled up with inputs of 0 and targets that do not count.
    """

    def __init__(self, tokens: TokenSpan, block_size: int, pad: bool) -> None:
        self._tokens, self._block_size, self._pad = tokens, block_size, pad

    def __len__(self) -> int:
        full, rest = divmod(len(self._tokens.span) - 1, self._block_size)
        return full + (self._pad and rest > 0)

    def content_sketch(self) -> Sketch:
        return sketch_passages(self._tokens.files, self._tokens.span)

    def batch(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[Tensor, ...]:
        (files, span, ends), offsets = self._tokens, np.arange(self._block_size)
        starts = span.start + indices * self._block_size  # (B,)
        tokens, places = files.windows(starts, self._block_size + 1), starts[:, None] + offsets  # (B, T + 1), (B, T)
        inputs, targets = tokens[:, :-1].astype(np.int64), tokens[:, 1:].astype(np.int64)  # (B, T)
        if self._pad:
            beyond = places + 1 >= span.stop
            inputs[beyond], targets[beyond] = 0, _IGNORED_TARGET
        if ends is None:
            return torch.from_numpy(inputs), torch.from_numpy(targets)
        if isinstance(ends, Path):
            known = np.memmap(ends, np.int64, mode="r")
            is_first = known.take(np.searchsorted(known, places), mode="clip") == places
        else:
            is_first = inputs == ends
        positions = offsets - np.maximum.accumulate(np.asarray(is_first) * offsets, 1)
        return PackedRows(*map(torch.from_numpy, (inputs, targets, positions)))


def check_window_keys(block_size: int, val_fraction: float) -> None:
    check.whole("block_size", block_size)
    check.fraction("val_fraction", val_fraction)


def hold_out(span: range, val_fraction: float) -> tuple[range, range | None]:
    """The training and the validation part of `span`."""
    if not val_fraction:
        return span, None
    cut = int(len(span) * (1 - val_fraction))
    return span[:cut], span[cut:]


def whole_windows(source: str, tokens: TokenSpan, block_size: int) -> Windows:
    """A set to evaluate on, in which every token after the first is predicted."""
    if len(tokens.span) < 2:
        raise UsageError(f"{source} has fewer than 2 tokens, and so nothing to predict. Give more text.")
    return Windows(tokens, block_size, pad=True)


def window_splits(
    train: TokenSpan,
    val: TokenSpan | None,
    *,
    source: str,
    block_size: int,
    vocab_size: int,
    digest: str,
    tokenizer: Tokenizer | None,
) -> Splits:
    """`digest` identifies the tokens and what they stand for."""
    train_count, val_count = len(train.span), len(val.span) if val else 0
    if train_count <= block_size:
        raise UsageError(
            f"{source} gives {train_count} training tokens, but one window of data.block_size={block_size} "
            f"needs {block_size + 1}. Use more text or a smaller data.block_size."
        )
    if val and val_count < 2:
        raise UsageError(
            f"{source} gives fewer than 2 validation tokens. "
            "Raise data.val_fraction, or set it to 0 to train without validation."
        )
    identity = f"{digest} {block_size} {train_count} {val_count}"
    sizes = {"vocab_size": vocab_size, "block_size": block_size}
    masks = {} if train.ends is None else {"document_end": train.ends if isinstance(train.ends, int) else None}
    return Splits(
        train=Windows(train, block_size, pad=False),
        val=Windows(val, block_size, pad=True) if val else None,
        sizes=sizes,
        fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:16],
        description=f"{source}: {train_count:,} + {val_count:,} held-out tokens, vocabulary {vocab_size:,}",
        libraries=list(tokenizer.libraries) if tokenizer else [],
        decode=tokenizer.decode if tokenizer else None,
        inference={**sizes, **(tokenizer.stored if tokenizer else {}), **masks},
    )
