"""A conversation's tokens by the tokenizer's chat template, and which of them the assistant said."""

import datetime
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from trainer.data.rows import Row
from trainer.errors import UsageError

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SHAPE = 'Write a list such as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'
_GENERATION_BLOCK = re.compile(r"\{%-?\s*generation\s*-?%\}")
# Some templates write today's date, which would make the same rows other data tomorrow.
_CLOCK = datetime.date(2025, 1, 1).strftime

Messages = list[dict[str, Any]]


class Conversation(NamedTuple):
    messages: Messages
    answers: list[int]  # which of the messages are trained on
    tools: Any
    location: str


def has_messages(row: Row) -> bool:
    """A table with both kinds of rows has the other kind's fields too, left empty."""
    return "messages" in row.fields and (bool(row.fields["messages"]) or "prompt" not in row.fields)


def read_conversation(row: Row) -> Conversation:
    """From `messages`, or from a `prompt` and a `completion` that are both lists of messages."""
    if has_messages(row):
        before, after = [], _messages(row, "messages")
    else:
        before, after = _messages(row, "prompt"), _messages(row, "completion")
    answers = [
        index
        for index, message in enumerate(after, len(before))
        if message["role"] == "assistant" and (message["content"].strip() or message.get("tool_calls"))
    ]
    return Conversation(before + after, answers, row.fields.get("tools") or None, row.location)


def _messages(row: Row, field: str) -> Messages:
    messages = row.value(field)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise UsageError(f"{row.location}: {field!r} is {messages!r:.40}, not a list of messages. {_SHAPE}")
    checked = []
    for number, message in enumerate(messages, 1):
        # Parquet gives every message the keys of all the others, as nulls.
        fields = {key: value for key, value in message.items() if value is not None}
        location = f"{row.location}, message {number}"
        if fields.get("role") not in _ROLES:
            raise UsageError(
                f"{location}: the role is {fields.get('role')!r}, not one of {', '.join(_ROLES)}. {_SHAPE}"
            )
        may_be_empty = fields["role"] == "assistant" and ("content" in message or "tool_calls" in fields)
        content = "" if may_be_empty and "content" not in fields else Row(message, location).text("content")
        checked.append(fields | {"content": content})
    return checked


class ChatTemplate:
    """The chat template of a tokenizer of transformers."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._marks_answers = bool(_GENERATION_BLOCK.search(tokenizer.get_chat_template()))
        self._special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._end_of_turn = re.compile(rf"(\s*({'|'.join(map(re.escape, self._special.values()))}))?")

    def closing_token(self) -> int | None:
        """The special token with which the template ends an answer. It need not be the tokenizer's end token."""
        messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Therefore."}]
        try:
            text = self._apply(Conversation(messages, [1], None, ""), None, tokenize=False)
        except UsageError:
            return None
        after = self._tokenizer(text.rpartition("Therefore.")[2], add_special_tokens=False)["input_ids"]
        return next((token for token in after if token in self._special), None)

    def prompt(self, question: str) -> list[int]:
        """The tokens after which the assistant answers `question`."""
        asked = Conversation([{"role": "user", "content": question}], [], None, "The prompt")
        text = self._apply(asked, 1, tokenize=False, add_generation_prompt=True)
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def encode(self, conversations: Sequence[Conversation]) -> list[tuple[list[int], np.ndarray]]:
        """Each conversation's tokens, and for each token whether it is part of an answer."""
        texts = [self._apply(conversation, None, tokenize=False) for conversation in conversations]
        encoded = self._tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [
            (ids, self._trained(conversation, text, np.array(offsets).reshape(-1, 2)))
            for conversation, text, ids, offsets in zip(
                conversations, texts, encoded["input_ids"], encoded["offset_mapping"], strict=True
            )
        ]

    def _trained(self, conversation: Conversation, text: str, offsets: np.ndarray) -> np.ndarray:
        """offsets: (T, 2), where in `text` each token starts and ends."""
        turns = sum(message["role"] == "assistant" for message in conversation.messages)
        if self._marks_answers and turns == len(conversation.answers):
            marked = self._apply(conversation, None, return_dict=True, return_assistant_tokens_mask=True)
            return np.array(marked["assistant_masks"], bool)
        trained = np.zeros(len(offsets), bool)
        for index in conversation.answers:
            start, end = self._span(conversation, index, text)
            trained |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
        return trained

    def _span(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        """Where in the whole `text` an answer lies: it is what its message adds to the prompt for it."""
        before = self._apply(conversation, index, tokenize=False, add_generation_prompt=True) if index else ""
        through = self._apply(conversation, index + 1, tokenize=False)
        if before and through.startswith(before) and text.startswith(through):
            return len(before), len(through)
        # The template writes a turn in another way once more follow, as those do that drop earlier reasoning.
        content = conversation.messages[index]["content"].rpartition("</think>")[2].strip()
        start = text.find(content, len(os.path.commonprefix([before, text])))  # noqa: RUF071  (they are no paths)
        if start < 0 or not content:
            raise UsageError(
                f"{conversation.location}: message {index + 1} cannot be found in what the chat template makes of the "
                "row. Use a tokenizer whose template has {% generation %} blocks, or rows of prompt and completion."
            )
        end_of_turn = self._end_of_turn.match(text, start + len(content))
        assert end_of_turn is not None  # the pattern also matches nothing
        return start, end_of_turn.end()

    def _apply(self, conversation: Conversation, count: int | None, **options: Any) -> Any:
        messages, tools = conversation.messages[:count], conversation.tools
        try:
            return self._tokenizer.apply_chat_template(messages, tools=tools, strftime_now=_CLOCK, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise UsageError(f"{conversation.location}: the chat template refuses it ({cause}). Correct it.") from None
