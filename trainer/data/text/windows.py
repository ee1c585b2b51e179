"""Files of token ids, served as non-overlapping windows."""

import hashlib
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data._checks import check
from trainer.data.text.tokenizers import Tokenizer
from trainer.errors import RunError, UsageError
from trainer.loading.datasets import BatchedDataset, Splits

# Every touched page of a map stays in the process's resident memory, with up to 2 MB of its neighbours.
# So a file above this size is read one window at a time, which is also cheaper than a page fault.
_MAX_MAPPED_BYTES = 64 << 20
_IGNORED_TARGET = -100


class Windows(BatchedDataset):
    """Sample i is (t[i*T : i*T+T], t[i*T+1 : i*T+T+1]) for the tokens t = file[span] and T = block_size.

    With `pad`, the last short window is kept, and filled up with inputs of 0 and targets that do not count.
    """

    def __init__(self, path: Path, dtype: str, span: range, block_size: int, pad: bool) -> None:
        self._path, self._dtype, self._span, self._block_size, self._pad = path, dtype, span, block_size, pad
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        small = path.stat().st_size <= _MAX_MAPPED_BYTES
        self._map = np.asarray(np.memmap(path, dtype, mode="r")) if small else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (self._path, self._dtype, self._span, self._block_size, self._pad)

    def __len__(self) -> int:
        full, rest = divmod(len(self._span) - 1, self._block_size)
        return full + (self._pad and rest > 0)

    def batch(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[Tensor, Tensor]:
        starts = self._span.start + indices * self._block_size  # (B,)
        positions = starts[:, None] + np.arange(self._block_size + 1)  # (B, T + 1)
        tokens = self._read(starts) if self._map is None else self._map.take(positions, mode="clip")
        inputs, targets = tokens[:, :-1].astype(np.int64), tokens[:, 1:].astype(np.int64)  # (B, T)
        if self._pad:
            beyond = positions[:, 1:] >= self._span.stop  # (B, T)
            inputs[beyond], targets[beyond] = 0, _IGNORED_TARGET
        return torch.from_numpy(inputs), torch.from_numpy(targets)

    def _read(self, starts: np.ndarray) -> np.ndarray:
        tokens = np.zeros((len(starts), self._block_size + 1), self._dtype)  # (B, T + 1)
        for row, start in zip(tokens, starts.tolist(), strict=True):
            wanted = row[: self._span.stop - start]
            if os.preadv(self._file, [wanted.data], start * tokens.itemsize) != wanted.nbytes:
                raise RunError(f"{self._path} became shorter during the run.")
        return tokens


def check_window_keys(block_size: int, val_fraction: float) -> None:
    check.whole("block_size", block_size)
    check.fraction("val_fraction", val_fraction)


def hold_out(span: range, val_fraction: float) -> tuple[range, range | None]:
    """The training and the validation part of `span`."""
    if not val_fraction:
        return span, None
    cut = int(len(span) * (1 - val_fraction))
    return span[:cut], span[cut:]


def whole_windows(source: str, path: Path, dtype: str, span: range, block_size: int) -> Windows:
    """A set to evaluate on, in which every token after the first is predicted."""
    if len(span) < 2:
        raise UsageError(f"{source} has fewer than 2 tokens, and so nothing to predict. Give more text.")
    return Windows(path, dtype, span, block_size, pad=True)


def window_splits(
    train: tuple[Path, range],
    val: tuple[Path, range] | None,
    *,
    source: str,
    dtype: str,
    block_size: int,
    vocab_size: int,
    digest: str,
    tokenizer: Tokenizer | None,
) -> Splits:
    """Splits over two (file, token positions). `digest` identifies the tokens and what they stand for."""
    train_count, val_count = len(train[1]), len(val[1]) if val else 0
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
    return Splits(
        train=Windows(train[0], dtype, train[1], block_size, pad=False),
        val=Windows(val[0], dtype, val[1], block_size, pad=True) if val else None,
        sizes=sizes,
        fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:16],
        description=f"{source}: {train_count:,} + {val_count:,} held-out tokens, vocabulary {vocab_size:,}",
        libraries=list(tokenizer.libraries) if tokenizer else [],
        decode=tokenizer.decode if tokenizer else None,
        inference={**sizes, **(tokenizer.stored if tokenizer else {})},
    )
