"""A conversation's tokens by a chat template, and which of them the assistant said."""

import contextlib
import copy
import datetime
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from trainer.data.hub import from_pretrained
from trainer.data.text.conversations import Conversation, Message
from trainer.data.text.stand_ins import check_parts, with_stand_ins
from trainer.errors import UsageError, import_extra

Span = tuple[int, int]

_MARK = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # Unicode keeps these for a program's own use
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = datetime.datetime(2025, 1, 1)  # with today's, the same rows would be other data tomorrow
_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError)
_OWN_TEMPLATE = "Set data.chat_template to a template with {% generation %} marks around each answer and its end."


def named_template(name: str) -> Any:
    """The template in a file, or that of the tokenizer of this name."""
    if (file := Path(name).expanduser()).is_file():
        try:
            text = file.read_text(encoding="utf-8-sig")
            return json.loads(text)["chat_template"] if file.suffix == ".json" else text
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"Cannot read data.chat_template={name} ({error}). Give a Jinja file in UTF-8.") from None
    if file.suffix in (".jinja", ".j2", ".json", ".txt"):
        raise UsageError(f"data.chat_template={name} does not exist. Give a file, or the name of a tokenizer.")
    if not (template := from_pretrained("AutoTokenizer", "data.chat_template", name).chat_template):
        raise UsageError(f"data.chat_template={name} is a tokenizer without a chat template. Name another.")
    return template


class ChatTemplate:
    """The chat template of a tokenizer of transformers.

    The answers are what its `{% generation %}` marks enclose, or those of TRL's twin of it. Without marks, an answer is
    what its message adds to the prompt for it.
    """

    def __init__(self, tokenizer: Any, asks_trl: bool = True) -> None:
        self._tokenizer, self._asks_trl = tokenizer, asks_trl
        self._special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._thinks: dict[str, bool] = {}  # by each shape of conversation that it is known to write whole
        self._for_training: dict[str, str] = {}  # by the template that it is made from

    def prompt(self, question: str) -> list[int]:
        """The tokens after which the assistant answers `question`."""
        asked = Conversation([{"role": "user", "content": question}], [], None, "The prompt")
        text = self._apply(self._own(asked), asked, 1, add_generation_prompt=True)
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def closing_tokens(self) -> list[int]:
        """What ends an answer: a special token, which need not be the tokenizer's end token, or else a plain text."""
        try:
            text = self._apply(self._own(_EXCHANGE), _EXCHANGE, None).rpartition("Therefore.")[2]
        except UsageError:
            return []
        after = self._tokenizer(text.strip(), add_special_tokens=False)["input_ids"]
        return [token for token in after if token in self._special][:1] or after

    def encode(self, conversations: Sequence[Conversation]) -> list[tuple[list[int], np.ndarray]]:
        """Each conversation's tokens, and for each token whether it is part of an answer."""
        texts, spans = zip(*map(self.render, conversations), strict=True)
        encoded = self._tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return list(zip(encoded["input_ids"], map(_overlapping, encoded["offset_mapping"], spans), strict=True))

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The conversation's text, and where in it the answers lie that are trained on."""
        stand_in, parts = with_stand_ins(conversation)
        if (shape := repr(stand_in[:3])) not in self._thinks:
            try:
                check_parts(parts, *self._render(stand_in), conversation.location)
                self._thinks[shape] = False
            except UsageError:
                if not any("reasoning" in part.description for part in parts):
                    raise
                # Some templates write reasoning, or train on it, only in the mode in which the model would reason.
                check_parts(parts, *self._render(stand_in._replace(thinks=True)), conversation.location)
                self._thinks[shape] = True
        return self._render(conversation._replace(thinks=self._thinks[shape]))

    @functools.cached_property
    def _takes_only_parts(self) -> bool:
        """The templates of some models for images read a message's content as a list."""
        template = self._own(_EXCHANGE)
        for as_parts in (False, True):
            with contextlib.suppress(*_TEMPLATE_ERRORS):
                messages = list(map(_in_parts, _EXCHANGE.messages)) if as_parts else _EXCHANGE.messages
                if "Why?" in self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False):
                    return as_parts
        return False

    def _render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        text, spans = self._answers(conversation)
        closing, end = self._unmarked_closing, self._tokenizer.eos_token or ""
        if closing is not None:
            # What follows an answer teaches the model to stop. The last may have nothing after it.
            text += end if spans and not text[spans[-1][1] :].strip() else ""
            endings = map(re.escape, filter(None, [closing.strip(), end, *self._special.values()]))
            follows = re.compile(rf"\s*({'|'.join(endings)})")
            spans = [(start, found.end() if (found := follows.match(text, stop)) else stop) for start, stop in spans]
        return text, spans

    @functools.cached_property
    def _unmarked_closing(self) -> str | None:
        """None if an answer includes its end. Else the text that the template writes after it."""
        text, spans = self._answers(_EXCHANGE)
        stop = spans[-1][1] if spans else len(text)
        return text[stop:] if text[:stop].rstrip().endswith("Therefore.") else None

    def _answers(self, conversation: Conversation) -> tuple[str, list[Span]]:
        own = self._tokenizer.get_chat_template(None, conversation.tools)
        template = self._for_training.get(own) or self._for_training.setdefault(own, self._marked(own))
        if _OPEN not in template:
            text = self._apply(template, conversation, None)
            return text, [self._added_by(template, conversation, index, text) for index in conversation.answers]
        text, spans = _without_marks(self._apply(template, conversation, None), conversation.location)
        turns = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        if turns == conversation.answers:
            return text, spans
        # An answer has the marks that are written from its message on, up to the next answer's.
        firsts = [self._apply(template, conversation, index).count(_OPEN) if index else 0 for index in turns]
        ranges = dict(zip(turns, map(slice, firsts, [*firsts[1:], None]), strict=True))
        return text, [span for index in conversation.answers for span in spans[ranges[index]]]

    def _added_by(self, template: str, conversation: Conversation, index: int, text: str) -> Span:
        before = self._apply(template, conversation, index, add_generation_prompt=True) if index else ""
        through = self._apply(template, conversation, index + 1)
        if not (before and through.startswith(before) and text.startswith(through)):
            raise UsageError(
                f"{conversation.location}: the chat template has no marks, and does not write message {index + 1} as a "
                f"continuation of what comes before it, so the answer cannot be told from the rest. {_OWN_TEMPLATE}"
            )
        return len(before), len(through)

    def _own(self, conversation: Conversation) -> str:
        """A tokenizer may have one template for conversations with tools, and one for others."""
        return _with_fixed_date(self._tokenizer.get_chat_template(None, conversation.tools))

    def _marked(self, template: str) -> str:
        """The template or TRL's twin of it, made to write a character for each of its marks."""
        if self._asks_trl:
            holder = copy.copy(self._tokenizer)
            holder.chat_template = template
            utilities = import_extra("trl.chat_template_utils", "hf", "Training on messages")
            with contextlib.suppress(ValueError):  # it knows no twin
                template = utilities.get_training_chat_template(holder, require_prefix_preservation=False) or template

        def written(mark: re.Match[str]) -> str:
            before, is_end, after = mark.groups()
            if is_end:
                return f"{{%{before} if true %}}{_CLOSE}{{% endif %}}{{% endgeneration {after}%}}"
            return f"{{%{before} generation %}}{{% if true %}}{_OPEN}{{% endif {after}%}}"

        return _MARK.sub(written, _with_fixed_date(template))

    def _apply(self, template: str, conversation: Conversation, count: int | None, **options: Any) -> str:
        messages, tools = conversation.messages[:count], conversation.tools
        messages = list(map(_in_parts, messages)) if self._takes_only_parts else messages
        options |= {"enable_thinking": True} if conversation.thinks else {}
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools, chat_template=template, tokenize=False, **options
            )
        except _TEMPLATE_ERRORS as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise UsageError(
                f"{conversation.location}: the chat template cannot write it ({cause}). Change the row, or "
                "data.chat_template."
            ) from None


_EXCHANGE = Conversation(
    [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Therefore."}], [1], None, "A plain exchange"
)


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_fixed_date(template: str) -> str:
    return _CLOCK.sub(lambda call: json.dumps(_DATE.strftime(call[2])), template)


def _without_marks(marked: str, location: str) -> tuple[str, list[Span]]:
    if not re.fullmatch(f"(?:{_OPEN}{_CLOSE})*", "".join(re.findall(f"[{_OPEN}{_CLOSE}]", marked))):
        raise UsageError(f"{location}: the template's marks do not pair up, or the row has U+FDD0 or U+FDD1. Fix that.")
    parts = re.split(f"[{_OPEN}{_CLOSE}]", marked)
    ends = np.cumsum([len(part) for part in parts]).tolist()
    return "".join(parts), list(zip(ends[:-1:2], ends[1::2], strict=True))


def _overlapping(offsets: list[Span], spans: list[Span]) -> np.ndarray:
    starts, ends = np.array(offsets).reshape(-1, 2).T  # each (T,)
    trained = np.zeros(len(starts), bool)
    for start, end in spans:
        trained |= (ends > start) & (starts < end) & (start < end)
    return trained
