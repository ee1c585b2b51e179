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
from trainer.data.text.chat import chat_splits, marked, prepare_rows, whole_chat
from trainer.data.text.chat_samples import FIELDS, ChatEncoder, ChatSample
from trainer.data.text.corpus import corpus_splits, whole_corpus, write_tokens
from trainer.data.text.left_out import LeftOut
from trainer.data.text.token_cache import Prepared, prepared
from trainer.data.text.tokenizers import Tokenizer
from trainer.loading.datasets import Splits

_IGNORED_TARGET = -100
_ROWS_TO_JUDGE = 1000


def as_text(
    tables: list[Table],
    field: str,
    tokenizer_name: str,
    encoder: Tokenizer,
    block_size: int,
    val_fraction: float,
    streaming: Streaming | None,
    is_whole: bool,
) -> Splits:
    """`tables` are the training split and, if there is one, the validation split; or one `is_whole` extra set."""
    name = f"{tables[0].name} ({tokenizer_name})"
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
    if is_whole:
        return whole_corpus(name, train, encoder, block_size)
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
    tables: list[Table],
    encoder: ChatEncoder,
    val_fraction: float,
    split_seed: int | None,
    streaming: Streaming | None,
    is_whole: bool,
    is_old: bool,
) -> Splits:
    tables, name, block_size = [table.only(FIELDS) for table in tables], tables[0].name, encoder.block_size
    if not streaming:
        train, *val = (prepare_rows(t.name, ["hf_dataset", *t.identity], t.files, t.rows, encoder) for t in tables)
        if is_whole:
            return whole_chat(train, encoder)
        return chat_splits(name, train, val[0] if val else None, encoder, val_fraction, split_seed, is_old)
    left_out = LeftOut()
    first = list(encoder.encode(itertools.islice(tables[0].rows(), streaming.block_rows), left_out))
    left_out.check(f"The start of {name}", block_size, encoder.max_left_out)
    usable = partial(_usable, encoder, name, LeftOut())
    splits = streaming.splits(tables, usable, [ChatSample.of] * 2, encoder.tokenizer.identity)
    splits.sizes, splits.summary = (
        {"vocab_size": encoder.tokenizer.vocab_size},
        {"rows_left_out_at_start": left_out.total},
    )
    splits.decode, splits.inference = encoder.tokenizer.decode, encoder.inference(encoder.used_template)
    lines = [("left out", f"of the first {left_out.rows:,}, {line}") for line in left_out.lines(block_size)]
    splits.details = [("first row", marked(first[0], encoder)), *lines]
    (splits.train or splits.test).block_size = block_size
    return splits


def _usable(encoder: ChatEncoder, name: str, left_out: LeftOut, rows: list[Row]) -> list[np.ndarray]:
    """`left_out` counts all that this process has read, since later rows may be longer than the first."""
    usable = list(encoder.encode(rows, left_out))
    if left_out.rows >= _ROWS_TO_JUDGE:
        left_out.check(f"The stream {name}, as far as it is read,", encoder.block_size, encoder.max_left_out)
    return usable
