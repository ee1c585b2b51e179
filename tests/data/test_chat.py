"""data=chat: which tokens are trained on, and what becomes of rows that cannot be used."""

import csv
import json
from pathlib import Path

import pytest
from helpers import fit
from language_parts import CHAT, ROWS, TEMPLATE, save_tokenizer, write_rows
from torch.utils.data import default_collate

from trainer.data.hf.dataset import hf_dataset
from trainer.data.mixture import mixture
from trainer.data.text import text
from trainer.data.text.chat import chat
from trainer.errors import UsageError
from trainer.loading.loader import Reader, training_batches
from trainer.loading.order import Order
from trainer.plan.batch import BatchSplit

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say one"},
    {"role": "assistant", "content": "one"},
    {"role": "user", "content": "one more"},
    {"role": "assistant", "content": "two"},
]
MARKED = TEMPLATE.replace(
    "{{ m.content }}<|stop|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|stop|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|stop|>{% endif %}",
)
MARKED_SHORT = MARKED.replace("<|stop|>{% endgeneration %}", "{% endgeneration %}<|stop|>")
# As the templates of reasoning models do, it writes the last turn unlike the earlier ones.
RESTLESS = TEMPLATE.replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}{{ m.content }}"
)


def test_the_answer_and_its_end_are_the_targets_and_a_batch_is_as_long_as_its_longest_row():
    rows = [{"prompt": "ab", "completion": "c"}, {"prompt": "a", "completion": "bcd"}]
    splits = chat(write_rows("a.jsonl", rows), val_fraction=0)
    inputs, targets = default_collate([splits.train[0], splits.train[1]])
    assert inputs.tolist() == [[*b"abc\n", 0], [*b"abcd\n"]]
    assert targets.tolist() == [[-100, *b"c\n\n", -100], [*b"bcd\n\n"]]


def test_rows_of_like_length_share_a_micro_batch_and_keep_their_places():
    reader, order = Reader(chat(CHAT).train, None), Order(16, 8, True, seed=0)
    (whole,), parts = (
        next(training_batches(reader, order, 0, BatchSplit(8, 1, passes), 0, workers=0, pin=False)) for passes in (1, 4)
    )
    lengths = sorted((whole.data[0] != 0).sum(1).tolist(), reverse=True)
    assert [part.data[0].shape[1] for part in parts] == lengths[::2]
    assert sorted(place for part in parts for place in part.sample_ids) == list(range(8))
    assert all(part.data[0].equal(whole.data[0][part.sample_ids, : part.data[0].shape[1]]) for part in parts)


def test_prompt_and_completion_are_tokenised_apart():
    tokenizer = save_tokenizer("tokenizer")
    prompt, answer, together = tokenizer(["Sp", "ell", "Spell"])["input_ids"]
    splits = chat(write_rows("a.jsonl", [{"prompt": "Sp", "completion": "ell"}]), None, "tokenizer", val_fraction=0)
    assert splits.train[0].inputs.tolist() == prompt + answer != together
    assert splits.train[0].targets.tolist() == [-100] * (len(prompt) - 1) + [*answer, tokenizer.eos_token_id]


@pytest.mark.parametrize("template", [TEMPLATE, MARKED, MARKED_SHORT], ids=range(3))
def test_every_turn_of_the_assistant_is_trained_on_and_nothing_else(template):
    tokenizer = save_tokenizer("tokenizer", template)
    splits = chat(write_rows("a.jsonl", [{"messages": TALK}]), None, "tokenizer", val_fraction=0)
    inputs, targets = splits.train[0]
    assert inputs.tolist() == tokenizer.apply_chat_template(TALK, return_dict=True)["input_ids"][:-1]
    assert tokenizer.decode(targets[targets != -100]) == "one<|stop|>two<|stop|>"
    assert splits.inference["answer_ends"] == [[0], [1]]


def test_the_plan_marks_a_row_and_counts_those_left_out(capsys):
    unusable = [{"prompt": "x" * 60, "completion": "y"}] * 2 + [{"prompt": "x", "completion": " "}]
    path, val = write_rows("a.jsonl", ROWS[:9] + unusable), write_rows("b.jsonl", ROWS[9:])
    fit(
        "run",
        "model=gpt",
        "data=chat",
        f"data.path={path}",
        "data.val_path=b.jsonl",
        "data.block_size=48",
        "data.max_left_out=0.25",
        "dry_run=true",
    )
    plan = " ".join(capsys.readouterr().out.split())
    assert "9 + 10 held-out rows" in plan and r"Spell 0:⟦ zero\n\n⟧" in plan
    assert f"2 rows too long for data.block_size=48 (first: {path}, line 10)" in plan
    assert f"1 row with no answer (first: {path}, line 12)" in plan

    sources = {"a": chat(path, block_size=48, max_left_out=0.25), "b": text(val, text_field="prompt", block_size=8)}
    mixed = mixture({name: {"weight": 1, "dataset": source} for name, source in sources.items()})
    assert mixed.train.block_size == 48 and "block_size" not in mixed.sizes
    assert ("left out", f"a: 1 row with no answer (first: {path}, line 12)") in mixed.details


def test_a_spreadsheet_is_the_same_data():
    with open("a.csv", "w", encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        csv.writer(file, delimiter=";").writerows([ROWS[0], *(row.values() for row in ROWS)])
    assert chat("a.csv").fingerprint == chat(CHAT).fingerprint != chat(CHAT, val_fraction=0.3).fingerprint


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a"}, "line 2: no field 'completion'"),
        ({"prompt": "a", "completion": 4}, "line 2: the field 'completion' is 4"),
        ({"question": "a"}, "line 2: chat data needs the fields"),
        ({"messages": "hello"}, "line 2: 'messages' is 'hello', not a list"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "line 2, message 1: the role is 'bot'"),
        ({"messages": [{"role": "user"}]}, "line 2, message 1: no field 'content'"),
        ({"messages": TALK}, "line 2 has messages, but data.tokenizer=bytes has no chat template"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(row, message):
    with pytest.raises(UsageError, match=f"a.jsonl, {message}"):
        chat(write_rows("a.jsonl", [ROWS[0], row]))


def trained_text(rows, template=MARKED, path="a.jsonl", option=chat, **keys):
    """The inputs and the targets of each row, as text."""
    tokenizer = save_tokenizer("tokenizer", template)
    splits = option(write_rows(path, rows) if rows else path, tokenizer="tokenizer", val_fraction=0, **keys)
    return [(tokenizer.decode(x), tokenizer.decode(y[y != -100])) for x, y in splits.train]


def test_a_template_that_rewrites_earlier_turns_is_refused_until_another_is_named():
    with pytest.raises(UsageError, match=r"line 1: .*does not write message 3 as a continuation.*data\.chat_template"):
        trained_text([{"messages": TALK}], RESTLESS)
    Path("marked.jinja").write_text(MARKED)
    save_tokenizer("other", MARKED)
    for name in ("marked.jinja", "other"):
        assert trained_text([{"messages": TALK}], RESTLESS, chat_template=name)[0][1] == "one<|stop|>two<|stop|>"


def test_an_answer_that_the_template_leaves_open_gets_the_end_token():
    template = TEMPLATE.replace("<|stop|>", "")
    assert trained_text([{"messages": TALK}], template)[0][1] == "one<|user|>two<|end|>"


@pytest.mark.parametrize("template", [TEMPLATE, MARKED], ids=range(2))
def test_an_answer_of_weight_zero_is_only_context_and_text_parts_are_joined(template):
    parts = [{"type": "text", "text": "t"}, {"type": "text", "text": "wo"}]
    talk = [*TALK[:2], TALK[2] | {"weight": 0}, TALK[3], {"role": "assistant", "content": parts, "weight": 1}]
    assert trained_text([{"messages": talk}], template) == [(trained_text([{"messages": TALK}])[0][0], "two<|stop|>")]


@pytest.mark.parametrize(
    ("suffix", "option"), [("jsonl", chat), ("parquet", chat), ("csv", chat), ("parquet", hf_dataset)]
)
def test_a_tool_call_has_its_own_arguments_from_any_format(suffix, option):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    arguments = [{"port": "Oban"}, {"day": 3}]
    calls = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": one}}]} for one in arguments]
    rows = [{"messages": [TALK[1], call]} for call in calls]
    parquet.write_table(arrow.Table.from_pylist(rows), "a.parquet")
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(row["messages"])] for row in rows)])
    calls[0]["tool_calls"][0]["function"]["arguments"] = '{"port":"Oban"}'  # as OpenAI has them
    write_rows("a.jsonl", rows)
    template = TEMPLATE.replace(
        "<|stop|>", "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}<|stop|>"
    )
    answers = [answer for _, answer in trained_text(None, template, f"a.{suffix}", option)]
    assert answers == [f"{json.dumps(one)}<|stop|>" for one in arguments]


def other_tokenizer(kind):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    backend = {"SentencePiece": tokenizers.SentencePieceBPETokenizer, "WordPiece": tokenizers.BertWordPieceTokenizer}[
        kind
    ]()
    backend.train_from_iterator(
        ["spell seven: sev en\n"] * 9, special_tokens=["<s>", "</s>", "[UNK]"], show_progress=False
    )
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained("tokenizer")
    return tokenizer


@pytest.mark.parametrize("kind", ["SentencePiece", "WordPiece"])
@pytest.mark.parametrize("pair", [("spell:", "seven"), ("spell:", " seven"), ("spell sev", "en"), ("spell\n", "seven")])
def test_a_prompt_and_its_completion_spell_the_joined_text(kind, pair):
    tokenizer = other_tokenizer(kind)
    rows = write_rows("a.jsonl", [dict(zip(("prompt", "completion"), pair, strict=True))])
    ((inputs, targets),) = chat(rows, None, "tokenizer", val_fraction=0).train
    assert tokenizer.decode(inputs) == tokenizer.decode(tokenizer("".join(pair))["input_ids"]) and targets[-1] == 1
    if kind == "SentencePiece":
        assert inputs[: 1 + (targets == -100).sum()].tolist() == tokenizer(pair[0])["input_ids"]


def test_text_that_has_been_through_a_template_gets_no_second_start_or_end():
    tokenizer = other_tokenizer("SentencePiece")
    ids = tokenizer("<s>spell seven</s>", add_special_tokens=False)["input_ids"]
    write_rows("a.jsonl", [{"prompt": "<s>spell", "completion": " seven</s>", "text": "<s>spell seven</s>"}] * 2)
    assert chat("a.jsonl", None, "tokenizer", val_fraction=0).train[0].inputs.tolist() == ids[:-1]
    assert [x.item() for x, _ in text("a.jsonl", "tokenizer", 1, val_fraction=0).train] == (ids + ids)[:-1]


def test_openais_older_call_and_its_refusal_are_answers_too():
    from trainer.data.rows import Row
    from trainer.data.text.conversations import read_conversation

    call = {"name": "tide", "arguments": '{"port": "Oban"}'}
    answers = [{"role": "assistant", "function_call": call}, {"role": "assistant", "content": None, "refusal": "No."}]
    found = read_conversation(Row({"messages": [{"role": "user", "content": "When?"}, *answers]}, "line 1"))
    assert found.answers == [1, 2] and found.messages[2]["content"] == "No."
    assert found.messages[1]["tool_calls"][0]["function"] == {"name": "tide", "arguments": {"port": "Oban"}}


def test_the_draw_of_validation_rows_does_not_move_with_the_rows_that_are_too_long():
    rows = [{"prompt": f"{number} " + "x" * 40 * (number % 50 == 3), "completion": "y"} for number in range(200)]
    short, long = (chat(write_rows("a.jsonl", rows), block_size=size) for size in (32, 64))
    held = [{bytes(sample.inputs.tolist()) for sample in splits.val} for splits in (short, long)]
    assert len(short.train) + len(short.val) == 196 and len(long.val) == 20
    assert held[0] == {text for text in held[1] if b"x" not in text}


def test_a_system_field_is_the_system_turn():
    save_tokenizer("tokenizer", TEMPLATE)
    rows = [
        {"messages": TALK},
        {"system": "Be brief.", "messages": TALK[1:]},
        {"system": "Be brief.", "messages": TALK},
    ]
    first, *others = chat(write_rows("a.jsonl", rows), None, "tokenizer", val_fraction=0).train
    assert [sample.inputs.tolist() for sample in others] == [first.inputs.tolist()] * 2
    with pytest.raises(UsageError, match="line 1 has a 'system' field"):
        chat(write_rows("b.jsonl", [{"system": "Be brief.", "prompt": "a", "completion": "b"}]), val_fraction=0)


def test_an_answer_may_end_in_plain_text_or_bring_its_own_end():
    tokenizer = save_tokenizer("tokenizer", TEMPLATE.replace("<|stop|>", "(over)"))
    splits = chat(write_rows("a.jsonl", [{"messages": TALK}]), None, "tokenizer", val_fraction=0)
    assert tokenizer.decode(splits.inference["answer_ends"][-1]) == "(over)"
    row = {"prompt": "a", "completion": f"b{tokenizer.eos_token}\n"}
    targets = chat(write_rows("b.jsonl", [row]), None, "tokenizer", val_fraction=0).train[0].targets
    assert targets.tolist().count(tokenizer.eos_token_id) == 1
