"""Reads a row as a conversation: its messages as chat templates take them, and which are trained on."""

import contextlib
import json
from typing import Any, NamedTuple

from trainer.data.rows import Row
from trainer.errors import UsageError

REASONING = ("reasoning_content", "thinking", "reasoning")  # the names under which templates look for it
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SHAPE = 'Write a list such as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'

Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # which of the messages are trained on
    tools: Any
    location: str
    thinks: bool = False  # whether the template is asked for its reasoning mode


def has_messages(row: Row) -> bool:
    """A table with both kinds of rows has the other kind's fields too, left empty."""
    return "messages" in row.fields and (bool(row.fields["messages"]) or "prompt" not in row.fields)


def read_conversation(row: Row) -> Conversation:
    """From `messages`, or from a `prompt` and a `completion` that are both lists of messages."""
    if has_messages(row):
        before, after = [], _messages(row, "messages")
    else:
        before, after = _messages(row, "prompt"), _messages(row, "completion")
    if row.fields.get("system"):
        system = {"role": "system", "content": row.text("system")}
        if (before + after)[:1] != [system]:
            before = [system, *before]
    answers = [index for index, message in enumerate(after, len(before)) if _is_answer(message)]
    tools = _structure(row, "tools") if row.fields.get("tools") else None
    return Conversation(before + after, answers, tools or None, row.location)


def _is_answer(message: Message) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(says_something) and message.get("weight", 1) == 1


def _structure(row: Row, field: str) -> Any:
    """A table's cell holds it as JSON."""
    value = _parsed(row.value(field))
    return _without_nulls(value) if row.pads_with_nulls else value


def _parsed(value: Any) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value, str) and isinstance(parsed := json.loads(value), dict | list):
            return parsed
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _messages(row: Row, field: str) -> list[Message]:
    messages = _structure(row, field)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise UsageError(f"{row.location}: {field!r} is {messages!r:.40}, not a list of messages. {_SHAPE}")
    return [_message(message, f"{row.location}, message {number}") for number, message in enumerate(messages, 1)]


def _message(given: Message, location: str) -> Message:
    message = {key: value for key, value in given.items() if value is not None and (key, value) != ("tool_calls", [])}
    if message.get("role") not in _ROLES:
        raise UsageError(f"{location}: the role is {message.get('role')!r}, not one of {', '.join(_ROLES)}. {_SHAPE}")
    if message.get("weight", 1) not in (0, 1):
        raise UsageError(f"{location}: the weight is {message['weight']!r}. Give 1 to train on an answer, or 0 not to.")
    if message["role"] == "assistant":
        if "function_call" in message:  # OpenAI's older form of one call
            message.setdefault("tool_calls", [_parsed(message.pop("function_call"))])
        if message.get("refusal") and not message.get("content"):
            message["content"] = message.pop("refusal")
        message.setdefault("content", "")
    if isinstance(message.get("content"), list):
        message["content"] = "".join(_text_of(part, location) for part in message["content"])
    if "tool_calls" in message:
        message["tool_calls"] = _tool_calls(message["tool_calls"], location)
    return message | {"content": Row(message, location).text("content")}


def _text_of(part: Any, location: str) -> str:
    if not (isinstance(part, dict) and part.get("type", "text") == "text" and isinstance(part.get("text"), str)):
        raise UsageError(
            f'{location}: the part {part!r:.60} is no text. Each must be {{"type": "text", "text": "..."}}.'
        )
    return part["text"]


def _tool_calls(calls: Any, location: str) -> list[Message]:
    """OpenAI's format has the arguments as a JSON text, which most templates would put in quotes once more."""
    if not isinstance(calls := _parsed(calls), list) or not all(isinstance(call, dict) for call in calls):
        raise UsageError(f"{location}: tool_calls is {calls!r:.40}. Give a list of objects with a function each.")
    functions = [call.get("function", call) for call in calls]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise UsageError(
            f"{location}: a tool call has no name. Write {{'function': {{'name': ..., 'arguments': ...}}}}."
        )
    return [
        {"type": "function", **call, "function": function | {"arguments": _parsed(function.get("arguments") or {})}}
        for call, function in zip(calls, functions, strict=True)
    ]
