"""Shows what a chat template does with each part of a conversation, by rendering a unique word in the place of each."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from trainer.data.text.conversations import REASONING, Conversation, Message
from trainer.errors import UsageError


class Part(NamedTuple):
    word: str
    description: str
    is_trained: bool
    may_be_dropped: bool = False


def with_stand_ins(conversation: Conversation) -> tuple[Conversation, list[Part]]:
    """A conversation of the same shape, and its parts."""
    parts: list[Part] = []
    ids: dict[str, str] = {}

    def word(description: str, is_trained: bool = False, may_be_dropped: bool = False) -> str:
        parts.append(Part(f"part{len(parts)}word", description, is_trained, may_be_dropped))
        return parts[-1].word

    def ids_of(owner: Message) -> dict[str, str]:
        """Numbered in their order, so that rows of one shape have one stand-in."""
        return {
            key: ids.setdefault(str(owner[key]), f"{len(ids):09}") for key in ("id", "tool_call_id") if key in owner
        }

    def stand_in(number: int, message: Message) -> Message:
        is_trained, where = number - 1 in conversation.answers, f"of message {number}"
        # A model is not shown its earlier reasoning in use either.
        thought = functools.partial(word, f"the reasoning {where}", is_trained, may_be_dropped=not is_trained)
        changed: Message = {"role": message["role"], "content": ""}
        reasoning, has_tags, answer = message["content"].rpartition("</think>")
        if has_tags and message["role"] == "assistant":
            has_thought = reasoning.replace("<think>", "").strip()
            changed["content"] = f"<think>\n{thought() if has_thought else ''}\n</think>\n\n"
        if answer.strip():
            changed["content"] += word(f"the content {where} ({message['role']})", is_trained)
        if names := [name for name in REASONING if message.get(name)]:
            changed |= dict.fromkeys(names, thought())
        for index, call in enumerate(message.get("tool_calls", ())):
            arguments = {"argument": word(f"tool call {index + 1} {where}", is_trained)}
            function = {"name": call["function"]["name"], "arguments": arguments}
            changed.setdefault("tool_calls", []).append({"type": "function", "function": function, **ids_of(call)})
        return changed | {key: message[key] for key in ("name",) if key in message} | ids_of(message)

    messages = [stand_in(number, message) for number, message in enumerate(conversation.messages, 1)]
    tools = None
    if conversation.tools:
        parameters = {"type": "object", "properties": {"argument": {"type": "string", "description": "Any."}}}
        function = {"name": word("the tools"), "description": "Any.", "parameters": parameters | {"required": []}}
        tools = [{"type": "function", "function": function}]
    return conversation._replace(messages=messages, tools=tools), parts


def check_parts(parts: Sequence[Part], text: str, spans: Sequence[tuple[int, int]], location: str) -> None:
    """Refuses a rendering of the stand-ins that lacks a part, or that trains on another one than it should."""
    trained = "\n".join(text[start:end] for start, end in spans)
    for part in parts:
        if part.word not in text and not part.may_be_dropped:
            raise UsageError(
                f"{location}: the chat template has no place for {part.description}, which would be lost. "
                "Take it out of the row, or set data.chat_template to a template that writes it."
            )
        if (part.word in trained) != part.is_trained:
            fault = "leave out" if part.is_trained else "take in"
            raise UsageError(
                f"{location}: the chat template's answers {fault} {part.description}. "
                "Set data.chat_template to a template with {% generation %} marks around each answer alone."
            )
