"""data=chat: which tokens are trained on, and what becomes of rows that cannot be used."""

import csv

import pytest
from helpers import fit
from language_parts import CHAT, ROWS, TEMPLATE, save_tokenizer, write_rows
from torch.utils.data import default_collate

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
    reader, order = Reader(chat(CHAT).train, None), Order(17, 8, 2, seed=0)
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


@pytest.mark.parametrize(("template", "extra"), [(TEMPLATE, ""), (MARKED, ""), (RESTLESS, "(hm)")], ids=range(3))
def test_every_turn_of_the_assistant_is_trained_on_and_nothing_else(template, extra):
    tokenizer = save_tokenizer("tokenizer", template)
    splits = chat(write_rows("a.jsonl", [{"messages": TALK}]), None, "tokenizer", val_fraction=0)
    inputs, targets = splits.train[0]
    assert inputs.tolist() == tokenizer.apply_chat_template(TALK, return_dict=True)["input_ids"][:-1]
    assert tokenizer.decode(targets[targets != -100]) == f"one<|stop|>{extra}two<|stop|>"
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
