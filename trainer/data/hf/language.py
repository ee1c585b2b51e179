"""A table's rows as text or chat: tokenised once into the cache, or block by block in a stream."""

import itertools
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.decoding import Advance
from trainer.data.hf.loading import Table
from trainer.data.hf.stream import Streaming
from trainer.data.rows import Row
from trainer.data.text.chat import chat_splits, left_out_lines, marked, prepare_rows
from trainer.data.text.chat_samples import FIELDS, ChatEncoder, ChatSample
from trainer.data.text.corpus import corpus_splits, write_tokens
from trainer.data.text.token_cache import Prepared, prepared
from trainer.data.text.tokenizers import Tokenizer, named_tokenizer
from trainer.errors import UsageError
from trainer.loading.datasets import Splits

_IGNORED_TARGET = -100


def as_text(
    tables: list[Table], field: str, tokenizer: str, block_size: int, val_fraction: float, streaming: Streaming | None
) -> Splits:
    """`tables` are the training split and, if there is one, the validation split."""
    encoder, name = named_tokenizer(tokenizer), f"{tables[0].name} ({tokenizer})"
    tables = [table.only([field]) for table in tables]
    if streaming:
        splits = streaming.splits(
            tables, partial(_windows, field, encoder, block_size), [_pair, _pair], encoder.identity
        )
        splits.sizes = {"vocab_size": encoder.vocab_size, "block_size": block_size}
        splits.decode, splits.inference = encoder.decode, {**splits.sizes, **encoder.stored}
        return splits

    def tokenised(table: Table) -> Prepared:
        def prepare(folder: Path, advance: Advance) -> dict[str, Any]:
            return write_tokens(folder, encoder.encode(_documents(table.rows(advance), field)), encoder)

        return prepared(["hf_dataset", *table.identity, encoder.cache_key, field], table.files, prepare)

    train, *val = map(tokenised, tables)
    return corpus_splits(name, train, val[0] if val else None, encoder, block_size, val_fraction)


def _documents(rows: Iterable[Row], field: str) -> Iterable[list[str]]:
    """`datasets` reads an empty cell as a null."""
    return ([row.text(field, "data.text_field")] for row in rows if row.fields.get(field, "") is not None)


def _windows(field: str, tokenizer: Tokenizer, block_size: int, rows: list[Row]) -> list[np.ndarray]:
    """The rows' tokens in windows of T + 1 that overlap by one. The last is padded."""
    tokens = np.concatenate(list(tokenizer.encode(_documents(rows, field)))).astype(np.int64)
    padded = np.concatenate([tokens, np.full(block_size, _IGNORED_TARGET)])
    return [padded[start : start + block_size + 1] for start in range(0, len(tokens) - 1, block_size)]


def _pair(window: np.ndarray) -> tuple[Tensor, Tensor]:
    return torch.tensor(window[:-1]).clamp_(min=0), torch.tensor(window[1:])  # both (T,)


def as_chat(
    tables: list[Table], tokenizer: str, block_size: int, val_fraction: float, streaming: Streaming | None
) -> Splits:
    encoder, tables = ChatEncoder(tokenizer, block_size), [table.only(FIELDS) for table in tables]
    if not streaming:
        train, *val = (prepare_rows(t.name, ["hf_dataset", *t.identity], t.files, t.rows, encoder) for t in tables)
        return chat_splits(tables[0].name, train, val[0] if val else None, encoder, val_fraction)

    first = list(encoder.encode(itertools.islice(tables[0].rows(), streaming.block_rows)))
    left_out: dict[str, tuple[int, str]] = {}
    for row, reason in first:
        if isinstance(reason, str):
            count, location = left_out.get(reason, (0, row.location))
            left_out[reason] = count + 1, location
    lines = [f"of the first {len(first):,}, {line}" for line in left_out_lines(left_out, encoder)]
    if (shown := next((tokens for _, tokens in first if not isinstance(tokens, str)), None)) is None:
        raise UsageError(f"{tables[0].name} has no row to use: {'; '.join(lines)}.")
    splits = streaming.splits(tables, partial(_usable, encoder), [ChatSample.of] * 2, encoder.tokenizer.identity)
    splits.train.block_size, splits.sizes = block_size, {"vocab_size": encoder.tokenizer.vocab_size}
    splits.decode, splits.inference = encoder.tokenizer.decode, encoder.inference(encoder.used_template)
    splits.details = [("first row", marked(shown, encoder)), *(("left out", line) for line in lines)]
    return splits


def _usable(encoder: ChatEncoder, rows: list[Row]) -> list[np.ndarray]:
    return [tokens for _, tokens in encoder.encode(rows) if not isinstance(tokens, str)]
