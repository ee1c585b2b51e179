"""Held-out data is never trained on, and every further set is read whole, as the training data is."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from helpers import checkpoint, fit, summary
from language_parts import ROWS, save_tokenizer, write_rows
from PIL import Image
from test_vision_sets import write_fashion

import trainer
from trainer import UsageError
from trainer.data.image_sets import fashion_mnist
from trainer.data.text.chat import chat

GPT = ["model=gpt", "model.n_layer=1", "model.n_embd=8", "model.n_head=2", "log.sample_tokens=0", "train.max_steps=4"]
TEXT = [*GPT, "data=text", "data.block_size=8"]
IMAGES = ["model=mlp", "model.width=4", "train.max_steps=4"]
TRAINING, OTHER = "Spell seven, and spell six. " * 20, "six, seven and Spell. " * 3


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def plan_of(capsys, *overrides):
    fit("run", *overrides, "dry_run=true")
    return " ".join(capsys.readouterr().out.split())


def loss_of(model, ids, size=8):
    ids = torch.tensor(ids)
    pairs = zip(ids[:-1].split(size), ids[1:].split(size), strict=True)
    return sum(F.cross_entropy(model(x[None])[0], y, reduction="sum").item() for x, y in pairs) / (len(ids) - 1)


@pytest.mark.parametrize(
    "option", [["data=chat", "data.path=data"], ["data=hf_dataset", "data.path='data/*'"]], ids=str
)
def test_a_validation_or_test_file_inside_the_training_folder_is_left_out(option, capsys):
    Path("data").mkdir()
    for name, rows in (("a", ROWS[:10]), ("val", ROWS[10:16]), ("later", ROWS[16:])):
        write_rows(f"data/{name}.jsonl", rows)
    plan = plan_of(capsys, *GPT, *option, "data.val_path=data/val.jsonl", "data.test_path=data/later.jsonl")
    assert "10 + 6 held-out rows" in plan and "test: 3 samples" in plan


def test_files_that_are_named_as_held_out_are_asked_about(capsys):
    write({"d/train.txt": TRAINING, "d/valid.txt": OTHER, "d/test.txt": OTHER, "d/contest.txt": ""})
    with pytest.raises(UsageError, match=r"named as held out.*: test\.txt, valid\.txt\. .*data\.all_files=true"):
        plan_of(capsys, *TEXT, "data.path=d")
    test = "data.test={_target_:trainer.data.text.text,path:d/test.txt}"
    assert f"{len(TRAINING)} + {len(OTHER)} held" in plan_of(
        capsys, *TEXT, "data.path=d", "data.val_path=d/valid.txt", test
    )
    assert "(4 files" in plan_of(capsys, *TEXT, "data.path=d", "data.all_files=true")
    with pytest.raises(UsageError, match="also in a validation or test set"):
        plan_of(capsys, *TEXT, "data.path=d/test.txt", test)
    source = "data.sources.a={weight:1,dataset:{_target_:trainer.data.text.text,path:d},"
    source += "val:{_target_:trainer.data.text.text,path:d/valid.txt}}"
    plan = plan_of(
        capsys, *GPT, "data=mixture", source, "data.test_path=d/test.txt", "data.sources.a.dataset.block_size=8"
    )
    assert f"{(int(len(TRAINING) * 0.9) - 1) // 8} samples, 9 for validation" in plan and "test: 9 samples" in plan


def test_datasets_is_not_left_to_put_a_held_out_file_into_training():
    Path("data").mkdir()
    write_rows("data/a.jsonl", ROWS[:10]), write_rows("data/b.jsonl", ROWS[10:])
    with pytest.raises(UsageError, match=r"b\.jsonl is held out, and also in the split train"):
        fit("run", *GPT, "data=hf_dataset", "data.path=data", "data.val_path=data/b.jsonl")


@pytest.mark.parametrize("tokenizer", ["chars", "bpe"])
@pytest.mark.parametrize("test", ["data.test_path=b.txt", "data.test={_target_:trainer.data.text.text,path:b.txt}"])
def test_a_test_text_is_scored_whole_with_the_runs_tokenizer(tokenizer, test):
    write({"a.txt": TRAINING + "0123", "b.txt": OTHER})
    if tokenizer == "bpe":
        save_tokenizer("bpe")
    result = fit("run", *TEXT, "data.path=a.txt", f"data.tokenizer={tokenizer}", test)
    ids = trainer.load_info("run").tokenizer().encode_prompt(OTHER)
    assert result["test/loss"] == pytest.approx(loss_of(trainer.load("run"), ids))


def test_a_further_set_that_cannot_mean_the_same_is_refused():
    write({"a.txt": TRAINING, "b.txt": "Spell 7."})
    with pytest.raises(UsageError, match="has '7', which the training text does not have"):
        fit("run", *TEXT, "data.path=a.txt", "data.tokenizer=chars", "data.test_path=b.txt")
    with pytest.raises(UsageError, match="has tokenizer=chars, and the run has bytes"):
        fit("run", *TEXT, "data.path=a.txt", "data.test={_target_:trainer.data.text.text,path:b.txt,tokenizer:chars}")
    with pytest.raises(UsageError, match="vocabulary of 256, and the training data of 11"):
        np.arange(900, dtype="uint16").__mod__(11).tofile("ids.bin")
        fit("run", *GPT, "data=tokens", "data.path=ids.bin", "data.test={_target_:trainer.data.text.text,path:b.txt}")
    train, val = toys.Points(), toys.Points(seed=1)
    train.classes, val.classes = ["ant", "bee", "cat"], ["ant", "cat"]
    with pytest.raises(UsageError, match=r"'cat' is number 1 in data\.val, and 2 in training"):
        fit("run", "model=small", "task=classification", train_data=train, val_data=val)


def test_a_test_path_serves_token_ids_and_a_finished_run():
    ids = np.random.default_rng(0).integers(11, size=900).astype("uint16")
    ids.tofile("ids.bin"), ids[:50].tofile("more.bin")
    fit("run", *GPT, "data=tokens", "data.path=ids.bin", "data.block_size=8")
    result = trainer.fit(["resume=run", "data.test_path=more.bin"])
    assert result["test/loss"] == pytest.approx(loss_of(trainer.load("run"), ids[:50].tolist()))


def photos(root, classes):
    for name in classes:
        (folder := Path(root, name)).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (8, 8), (ord(name[0]), 20 * number, 0)).save(folder / f"{number}.png")


@pytest.mark.parametrize("option", ["image_folder", "hf_dataset"])
def test_test_images_get_the_runs_class_numbers_and_normalisation(option):
    photos("photos", ["ant", "bee", "cat"]), photos("later", ["bee", "cat"])
    data = [f"data={option}", "task=classification", "data.path=photos", "data.image_size=8", "data.mean=0.1"]
    result = fit("run", *IMAGES, *data, "data.std=0.9", "data.test_path=later")
    colours = torch.tensor([[ord(letter), 20 * number, 0] for letter in "bc" for number in range(10)])
    logits = trainer.load("run")(((colours / 255 - 0.1) / 0.9)[..., None, None].expand(-1, -1, 8, 8))
    assert result["test/loss"] == pytest.approx(F.cross_entropy(logits, torch.tensor([1] * 10 + [2] * 10)).item())


def test_a_test_folder_beside_the_classes_is_no_class():
    photos("photos", ["ant", "bee"]), photos("photos/test", ["ant"])
    data = ["data=image_folder", "data.path=photos", "data.image_size=8"]
    with pytest.raises(UsageError, match="would be trained on as a class"):
        fit("run", *IMAGES, *data)
    assert fit("run", *IMAGES, *data, "data.test_path=photos/test")["class_names"] == ["ant", "bee"]


def test_the_official_test_split_is_only_tested_on():
    folder = write_fashion(Path("fashion"))
    results = [fit(f"{seed}", *IMAGES, "data=fashion_mnist", f"data.path={folder}", f"seed={seed}") for seed in (0, 1)]
    assert results[0]["data_fingerprint"] == results[1]["data_fingerprint"]
    splits, model = fashion_mnist(folder), trainer.load("0")
    assert (len(splits.train), len(splits.val), len(splits.test)) == (90, 10, 20)
    for name in ("val", "test"):
        x, y = map(torch.stack, zip(*getattr(splits, name), strict=True))
        assert results[0][f"{name}/loss"] == pytest.approx(F.cross_entropy(model(x), y).item())


def test_chat_rows_are_held_out_from_all_over_a_sorted_file():
    path = write_rows("a.jsonl", [{"prompt": f"{number:03}", "completion": "x"} for number in range(400)])

    def numbers(rows):
        return [int(bytes(inputs[:3].tolist())) for inputs, _ in rows]

    torch.manual_seed(1)
    held, kept = numbers(chat(path).val), numbers(chat(path).train)
    assert sorted(held + kept) == list(range(400)) and 25 < len(held) < 55 and {n // 100 for n in held} == {0, 1, 2, 3}
    torch.manual_seed(2)
    assert numbers(chat(path).val) == held != numbers(chat(path, split_seed=1).val)


@pytest.mark.parametrize(
    "option", [["data=chat"], ["data=hf_dataset"], ["data=hf_dataset", "data.streaming=true"]], ids=str
)
def test_many_rows_that_are_too_long_are_refused_unless_the_loss_is_accepted(option):
    lengths = [5] * 50 + [100] * 949 + [300]
    write_rows("a.jsonl", [{"prompt": "x" * length, "completion": "y"} for length in lengths])
    data = [*GPT, *option, "data.path=a.jsonl", "data.block_size=48"]
    with pytest.raises(UsageError, match=r"950 of its 1,000.*size=303 would fit all, and 103 enough.*left_out=0\.95"):
        fit("run", *data)
    result = fit("run", *data, "data.max_left_out=0.95")
    assert result.get("rows_left_out", result.get("rows_left_out_at_start")) == 950
    assert checkpoint("run")["step"] == summary("run")["step"] == 4


def test_a_huge_row_or_header_gets_a_short_message():
    Path("a.jsonl").write_text(json.dumps({"prompt": "x" * 5_000_000, "completion": "y"}))
    with pytest.raises(UsageError, match=r"line 1 has 5,000,001 characters, and the limit is 4,000,000"):
        chat("a.jsonl")
    Path("a.csv").write_text("x" * 10_000_000 + "\n1\n")
    for option in ("text", "chat"):
        with pytest.raises(UsageError, match="line 2") as caught:
            fit("run", *GPT, f"data={option}", "data.path=a.csv")
        assert len(str(caught.value)) < 500


@pytest.mark.parametrize("option", ["text", "hf_dataset"])
@pytest.mark.parametrize("name", ["holdout.txt", "myValSet.txt", "testset.txt"])
def test_other_spellings_of_a_held_out_name_are_asked_about_too(option, name):
    write({"d/a.txt": TRAINING, f"d/{name}": OTHER})
    with pytest.raises(UsageError, match="named as held out"):
        fit("run", *GPT, f"data={option}", "data.path=d")


@pytest.mark.parametrize("held_out", ["data.test_path=d", "data.val_split='train[:50%]'"])
def test_the_training_split_cannot_be_held_out_too(held_out):
    write({"d/a.txt": TRAINING})
    with pytest.raises(UsageError, match=r"has no such split|overlaps"):
        fit("run", *GPT, "data=hf_dataset", "data.path=d", held_out)


def test_a_source_does_not_train_on_the_validation_file_of_another(capsys):
    write({"a.txt": TRAINING, "b1.txt": TRAINING, "b2.txt": OTHER})
    source = "{weight:1,dataset:{_target_:trainer.data.text.text,block_size:1,%s}}"
    a, b = source % "path:a.txt,val_path:b2.txt", source % "path:'b*.txt',val_fraction:0"
    plan = plan_of(capsys, *GPT, "data=mixture", f"data.sources.a={a}", f"data.sources.b={b}")
    assert f"b: 50%, its {len(TRAINING) - 1} samples" in plan
