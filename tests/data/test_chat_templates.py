"""Every template that the installed TRL has, beside transformers' own mask for TRL's marked twin of it."""

import contextlib
import re
from pathlib import Path

import pytest
from language_parts import save_tokenizer

from trainer import UsageError
from trainer.data.rows import Row
from trainer.data.text.chat_template import ChatTemplate
from trainer.data.text.conversations import read_conversation

trl = pytest.importorskip("trl")
FILES = sorted(
    set(Path(trl.__file__).parent.glob("chat_templates/*.jinja"))
    - {*Path(trl.__file__).parent.glob("*/*_training.jinja")}
)
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "TOOLS", "parameters": PORT}}]
CALLS = [{"type": "function", "id": "abcdefghi", "function": {"name": "tide", "arguments": {"port": "SAIDCALL"}}}]
RESULT = {"role": "tool", "name": "tide", "tool_call_id": "abcdefghi", "content": "RESULT"}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


# Words that start with SAID are the assistant's, and are to be trained on.
TALKS = {
    "one turn": [user("ASKED"), assistant("SAID")],
    "two turns": [user("ASKED"), assistant("SAIDFIRST"), user("AGAIN"), assistant("SAIDLAST")],
    "a weight of 0": [user("ASKED"), assistant("WRONG", weight=0), user("AGAIN"), assistant("SAID")],
    "a system turn": [{"role": "system", "content": "RULES"}, user("ASKED"), assistant("SAID")],
    "reasoning": [user("ASKED"), assistant("SAID", reasoning_content="SAIDTHOUGHT")],
    "reasoning in tags": [user("ASKED"), assistant("<think>\nSAIDTHOUGHT\n</think>\n\nSAID")],
    "a call": [user("ASKED"), assistant("", tool_calls=CALLS), RESULT, assistant("SAID")],
    "words and a call": [user("ASKED"), assistant("SAIDFIRST", tool_calls=CALLS), RESULT, assistant("SAID")],
}
WORDS = re.compile(r"SAID(?:FIRST|LAST|THOUGHT|CALL)?|ASKED|AGAIN|WRONG|RULES|RESULT|TOOLS(?![\]_])")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tokenizer = save_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    tokenizer.bos_token = "<|system|>"
    return tokenizer


def by_transformers(tokenizer, template, messages, tools, words):
    """Its tokens and mask in the first form in which the template writes all `words` and trains on the said ones."""
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for form, options in ((messages, {}), (messages, {"enable_thinking": True}), (as_parts, {})):
        with contextlib.suppress(Exception):
            options |= {"chat_template": template, "return_dict": True, "return_assistant_tokens_mask": True}
            encoded = tokenizer.apply_chat_template(form, tools, **options)
            ids, mask = encoded["input_ids"], encoded["assistant_masks"]
            trained = tokenizer.decode([token for token, is_trained in zip(ids, mask, strict=True) if is_trained])
            whole = tokenizer.decode(ids)
            if (
                words <= set(WORDS.findall(whole))
                and said(words) <= set(WORDS.findall(trained))
                and "'text'" not in whole
            ):
                return whole, trained
    return None


def said(words):
    return {word for word in words if word.startswith("SAID")}


def undated(text):
    return re.sub(r"\d\d \w+ \d{4}|\d{4}-\d\d-\d\d|\w+, \w+ \d\d?, \d{4}", "DATE", text)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_no_template_is_masked_wrongly_or_refused_for_what_it_can_write(file, tokenizer):
    from trl.chat_template_utils import get_training_chat_template

    tokenizer.chat_template, twin = file.read_text(), None
    with contextlib.suppress(ValueError):
        twin = get_training_chat_template(tokenizer, require_prefix_preservation=False) or tokenizer.chat_template
    template = ChatTemplate(tokenizer)
    for name, messages in TALKS.items():
        tools = TOOLS if "call" in name else None
        words = set(WORDS.findall(str([messages, tools])))
        expected = twin and by_transformers(tokenizer, twin, messages, tools, words)
        try:
            ((ids, mask),) = template.encode([read_conversation(Row({"messages": messages, "tools": tools}, name))])
        except UsageError as error:
            assert expected is None and "data.chat_template" in str(error), str(error)
            assert not twin or name not in ("one turn", "two turns")
            continue
        whole, trained = (
            tokenizer.decode(ids),
            tokenizer.decode([token for token, is_trained in zip(ids, mask, strict=True) if is_trained]),
        )
        assert words <= set(WORDS.findall(whole)) and set(WORDS.findall(trained)) == said(words), name
        assert trained.rpartition("SAID")[2].removeprefix("LAST").strip(), f"{name}: nothing ends the turn"
        if twin and "weight" not in name:
            assert (undated(whole), trained) == (undated(expected[0]), expected[1]), name


def test_a_template_that_asks_for_the_date_gets_a_fixed_one(tokenizer):
    tokenizer.chat_template = next(file for file in FILES if file.stem == "llama3_2").read_text()
    assert "Today Date: 01 Jan 2025" in tokenizer.decode(ChatTemplate(tokenizer).prompt("Why?"))


def test_a_part_that_the_template_would_drop_is_named(tokenizer):
    tokenizer.chat_template = next(file for file in FILES if file.stem == "smollm2").read_text()
    with pytest.raises(UsageError, match="row 7: the chat template has no place for tool call 1 of message 2"):
        ChatTemplate(tokenizer).encode([read_conversation(Row({"messages": TALKS["a call"]}, "row 7"))])
