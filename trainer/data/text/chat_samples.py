"""Turns rows of prompts and answers into samples, and samples of any lengths into a batch."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.data._checks import check
from trainer.data.rows import Row
from trainer.data.text.conversations import ChatTemplate, has_messages, read_conversation
from trainer.data.text.hf_tokenizer import HuggingFaceTokenizer
from trainer.data.text.tokenizers import Bytes
from trainer.errors import UsageError
from trainer.torch_internals import COLLATE_FUNCTIONS

FIELDS = ("prompt", "completion", "messages", "tools")
TOO_LONG, NO_ANSWER = "too long", "no answer"
_IGNORED_TARGET = -100
_ROWS_AT_ONCE = 256  # the tokenizer spreads them over the cores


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


def _padded(samples: Sequence[ChatSample], **_: Any) -> tuple[Tensor, Tensor]:
    """No attention mask is needed: in a causal model no token sees the padding, which comes after it."""
    inputs, targets = map(list, zip(*samples, strict=True))
    return pad_sequence(inputs, batch_first=True), pad_sequence(targets, True, _IGNORED_TARGET)  # both (B, T)


COLLATE_FUNCTIONS[ChatSample] = _padded


class ChatEncoder:
    """Tokenises rows of `prompt` and `completion`, or of `messages`."""

    def __init__(self, tokenizer: str | None, block_size: int) -> None:
        self.name, self.block_size = str(tokenizer or "bytes"), check.whole("block_size", block_size)
        check.require("tokenizer", tokenizer, tokenizer != "chars", "bytes or a Hugging Face name for chat data")
        self.tokenizer = Bytes() if self.name == "bytes" else HuggingFaceTokenizer(self.name)
        self.used_template = False

    @functools.cached_property
    def template(self) -> ChatTemplate | None:
        wrapped = getattr(self.tokenizer, "wrapped", None)
        return ChatTemplate(wrapped) if getattr(wrapped, "chat_template", None) else None

    def inference(self, used_template: bool) -> dict[str, Any]:
        """What a checkpoint keeps, so that its model can be asked as it was trained."""
        sizes = {"vocab_size": self.tokenizer.vocab_size, "block_size": self.block_size}
        ends: list[Any] = [self.tokenizer.end]
        if self.template and (closing := self.template.closing_token()) not in (None, *ends[0]):
            ends.append([closing])
        template = {"chat_template": True} if used_template else {}
        return {**sizes, **self.tokenizer.stored, "answer_ends": ends, **template}

    def encode(self, rows: Iterable[Row]) -> Iterator[tuple[Row, np.ndarray | str]]:
        """Yields each row with its tokens, or why it is left out. A token that is no target is given as `~id`."""
        for is_conversation, alike in itertools.groupby(rows, _is_conversation):
            while batch := list(itertools.islice(alike, _ROWS_AT_ONCE)):
                encoded = self._conversations(batch) if is_conversation else self._completions(batch)
                for row, (ids, trained) in zip(batch, encoded, strict=True):
                    if not trained[1:].any():
                        yield row, NO_ANSWER
                    elif len(ids) > self.block_size:
                        yield row, TOO_LONG
                    else:
                        yield row, np.where(trained, ids, np.invert(ids)).astype(np.int32)

    def _completions(self, rows: list[Row]) -> Iterator[tuple[list[int], np.ndarray]]:
        texts = [row.text(field) for row in rows for field in ("prompt", "completion")]
        ids = self.tokenizer.batch_ids(texts)
        for prompt, answer, text in zip(ids[::2], ids[1::2], texts[1::2], strict=True):
            prompt, answer = self.tokenizer.start + prompt, answer + self.tokenizer.end
            yield prompt + answer, np.repeat([False, bool(text.strip())], [len(prompt), len(answer)])

    def _conversations(self, rows: list[Row]) -> Iterator[tuple[list[int], np.ndarray]]:
        conversations = list(map(read_conversation, rows))
        if self.template is None:
            raise UsageError(
                f"{rows[0].location} has messages, but data.tokenizer={self.name} has no chat template. Choose a model "
                'or a data.tokenizer that has one, or write rows of {"prompt": "...", "completion": "..."}.'
            )
        self.used_template = True
        answered = [conversation for conversation in conversations if conversation.answers]
        encoded = iter(self.template.encode(answered) if answered else [])
        return (next(encoded) if conversation.answers else ([], np.zeros(0, bool)) for conversation in conversations)


def _is_conversation(row: Row) -> bool:
    if not row.fields.keys() & {"messages", "prompt", "completion"}:
        raise UsageError(
            f"{row.location}: chat data needs the fields 'prompt' and 'completion', or 'messages', "
            f"and this row has {list(row.fields)[:12]}. Rename them."
        )
    return has_messages(row) or isinstance(row.fields.get("prompt"), list)
