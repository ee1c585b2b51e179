"""Turns rows of prompts and answers into samples, and samples of any lengths into a batch."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.config.secrets import keyed_texts
from trainer.data._checks import check
from trainer.data.rows import Row, shown_names
from trainer.data.text.chat_template import ChatTemplate
from trainer.data.text.conversations import has_messages, read_conversation
from trainer.data.text.hf_tokenizer import HuggingFaceTokenizer
from trainer.data.text.left_out import LeftOut
from trainer.data.text.tokenizers import Bytes
from trainer.errors import UsageError
from trainer.loading.datasets import PaddedRows
from trainer.optim.checks import is_number
from trainer.torch_internals import COLLATE_FUNCTIONS

FIELDS = ("prompt", "completion", "messages", "system", "tools")
_IGNORED_TARGET = -100
_ROWS_AT_ONCE = 256  # the tokenizer spreads them over the cores
_LONGEST_ROW = 4_000_000  # characters, of which a tokenizer needs hundreds of bytes for each


class ChatSample(NamedTuple):
    """One row's inputs and targets, both (T,). torch's default collation pads such samples to the longest."""

    inputs: Tensor
    targets: Tensor

    @classmethod
    def of(cls, tokens: np.ndarray) -> "ChatSample":
        """From what `ChatEncoder.encode` gives."""
        tokens = tokens.astype(np.int64)
        inputs, targets = np.where(tokens < 0, ~tokens, tokens), np.where(tokens < 0, _IGNORED_TARGET, tokens)
        return cls(torch.from_numpy(inputs[:-1]), torch.from_numpy(targets[1:]))


def _padded(samples: Sequence[ChatSample], **_: Any) -> PaddedRows:
    """No attention mask is needed: in a causal model no token sees the padding, which comes after it."""
    inputs, targets = map(list, zip(*samples, strict=True))
    return PaddedRows(pad_sequence(inputs, batch_first=True), pad_sequence(targets, True, _IGNORED_TARGET))


COLLATE_FUNCTIONS[ChatSample] = _padded


class ChatEncoder:
    """Tokenises rows of `prompt` and `completion`, or of `messages`."""

    def __init__(
        self, tokenizer: str | None, block_size: int, max_left_out: float, template: Any, asks_trl: bool
    ) -> None:
        """`template` replaces the tokenizer's own chat template, unless it is None."""
        self.name, self.block_size = str(tokenizer or "bytes"), check.whole("block_size", block_size)
        check.require("tokenizer", tokenizer, tokenizer != "chars", "bytes or a Hugging Face name for chat data")
        self.tokenizer = Bytes() if self.name == "bytes" else HuggingFaceTokenizer(self.name)
        is_share = is_number(max_left_out) and 0 <= max_left_out <= 1
        self.max_left_out = check.require("max_left_out", max_left_out, is_share, "a share of the rows, from 0 to 1")
        self.used_template, self.asks_trl, self.given_template = False, asks_trl, template
        if template is not None:
            if not isinstance(self.tokenizer, HuggingFaceTokenizer):
                raise UsageError("data.chat_template needs a tokenizer of Hugging Face. Set data.tokenizer too.")
            self.tokenizer.wrapped.chat_template = template

    @functools.cached_property
    def template(self) -> ChatTemplate | None:
        wrapped = getattr(self.tokenizer, "wrapped", None)
        return ChatTemplate(wrapped, self.asks_trl) if getattr(wrapped, "chat_template", None) else None

    @property
    def cache_key(self) -> list[str]:
        """Equal for two encoders that give the same tokens."""
        template, twins = getattr(getattr(self.tokenizer, "wrapped", None), "chat_template", None), None
        with contextlib.suppress(metadata.PackageNotFoundError):
            twins = metadata.version("trl") if template and self.asks_trl else None
        return [self.tokenizer.cache_key, json.dumps([template, twins]), str(self.block_size)]

    def inference(self, used_template: bool) -> dict[str, Any]:
        """What a checkpoint keeps, so that its model can be asked as it was trained."""
        sizes = {"vocab_size": self.tokenizer.vocab_size, "block_size": self.block_size}
        ends: list[Any] = [self.tokenizer.end]
        if self.template and (closing := self.template.closing_tokens()) not in ([], *ends):
            ends.append(closing)
        template = {"chat_template": self.given_template or True} if used_template else {}
        return {**sizes, **self.tokenizer.stored, "answer_ends": ends, **template}

    def encode(self, rows: Iterable[Row], left_out: LeftOut) -> Iterator[np.ndarray]:
        """Yields the tokens of each row that can be used. A token that is no target is given as `~id`."""
        for is_conversation, alike in itertools.groupby(rows, _is_conversation):
            for batch in _batches(alike):
                encoded = self._conversations(batch) if is_conversation else self._completions(batch)
                for row, (ids, trained) in zip(batch, encoded, strict=True):
                    if left_out.admits(row.location, bool(trained[1:].any()), len(ids), self.block_size):
                        yield np.where(trained, ids, np.invert(ids)).astype(np.int32)

    def _completions(self, rows: list[Row]) -> Iterator[tuple[list[int], np.ndarray]]:
        if location := next((row.location for row in rows if row.fields.get("system")), None):
            raise UsageError(
                f"{location} has a 'system' field, for which a plain prompt has no place. "
                "Put it into the prompt, or write the row as 'messages'."
            )
        prompts, answers = ([row.text(field) for row in rows] for field in ("prompt", "completion"))
        start, end = self.tokenizer.start, self.tokenizer.end
        for (prompt, answer), text in zip(self.tokenizer.pair_ids(prompts, answers), answers, strict=True):
            # A text that has been through a template has these already.
            prompt = prompt if prompt[: len(start)] == start else start + prompt
            has_end = len(end) == 1 and end[0] in answer and not self._text_after(end[0], answer).strip()
            answer = answer if has_end else answer + end
            yield prompt + answer, np.repeat([False, bool(text.strip())], [len(prompt), len(answer)])

    def _text_after(self, token: int, ids: list[int]) -> str:
        return self.tokenizer.decode(ids[len(ids) - ids[::-1].index(token) :])

    def _conversations(self, rows: list[Row]) -> Iterator[tuple[list[int], np.ndarray]]:
        conversations = list(map(read_conversation, rows))
        if self.template is None:
            raise UsageError(
                f"{rows[0].location} has messages, but data.tokenizer={self.name} has no chat template. Set "
                'data.chat_template, or write rows of {"prompt": "...", "completion": "..."}.'
            )
        self.used_template = True
        answered = [conversation for conversation in conversations if conversation.answers]
        encoded = iter(self.template.encode(answered) if answered else [])
        return (next(encoded) if conversation.answers else ([], np.zeros(0, bool)) for conversation in conversations)


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch, total = [], 0
    for row in rows:
        if (size := sum(len(text) for _, text in keyed_texts([row.fields.get(f) for f in FIELDS]))) > _LONGEST_ROW:
            raise UsageError(f"{row.location} has {size:,} characters, and the limit is {_LONGEST_ROW:,}. Remove it.")
        batch.append(row)
        total += size
        if len(batch) == _ROWS_AT_ONCE or total > _LONGEST_ROW:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _is_conversation(row: Row) -> bool:
    if not row.fields.keys() & {"messages", "prompt", "completion"}:
        raise UsageError(
            f"{row.location}: chat data needs the fields 'prompt' and 'completion', or 'messages', "
            f"and this row has {shown_names(row.fields)}. Rename them."
        )
    return has_messages(row) or isinstance(row.fields.get("prompt"), list)
