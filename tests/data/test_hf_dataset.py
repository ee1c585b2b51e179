"""data=hf_dataset on local files, against the shipped readers, and its streams."""

import itertools
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, fit
from language_parts import CHAT, ROWS, write_rows
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import trainer
from trainer.data.hf.dataset import hf_dataset
from trainer.data.image_folder import image_folder
from trainer.data.text import text
from trainer.data.text.chat import chat
from trainer.errors import UsageError

datasets = pytest.importorskip("datasets")

GPT = ["model=gpt", "model.n_layer=1", "model.n_embd=8", "model.n_head=2", "log.sample_tokens=0"]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """19 rows in three files, and a validation split."""
    folder = tmp_path_factory.mktemp("shards")
    for number in range(3):
        datasets.Dataset.from_list(ROWS[7 * number :][:7]).to_parquet(folder / f"train-{number}.parquet")
    datasets.Dataset.from_list(ROWS[:3]).to_parquet(folder / "validation-0.parquet")
    return folder


def values(samples):
    return [tuple(tuple(part.tolist()) for part in sample) for sample in samples]


def test_text_and_chat_are_the_data_of_the_shipped_readers(shards):
    expected = text(CHAT, text_field="prompt", block_size=8).fingerprint
    assert hf_dataset(CHAT, text_field="prompt", block_size=8).fingerprint == expected
    assert hf_dataset("json", data_files=str(CHAT), text_field="prompt", block_size=8).fingerprint == expected
    assert hf_dataset(shards).fingerprint == chat(CHAT, write_rows("val.jsonl", ROWS[:3])).fingerprint
    assert hf_dataset(CHAT, val_path="val.jsonl").fingerprint == hf_dataset(shards).fingerprint
    parts = hf_dataset(shards, split="train[:17]", val_split="train[17:]")
    assert values([*parts.train, *parts.val]) == values(chat(CHAT, val_fraction=0).train)
    datasets.Dataset.from_list(ROWS).save_to_disk("saved")
    assert hf_dataset("saved").fingerprint == chat(CHAT).fingerprint


def test_a_changed_file_is_read_again():
    write_rows("a.jsonl", ROWS)
    hf_dataset("a.jsonl")
    assert hf_dataset(write_rows("a.jsonl", ROWS[::-1])).fingerprint == chat("a.jsonl").fingerprint


def test_a_stream_gives_each_row_once_in_an_order_of_its_epoch_and_seed_and_resumes_anywhere(shards):
    def stream(seed=0, epoch=0):
        torch.manual_seed(seed)
        rows = hf_dataset(shards, streaming=True, shuffle_rows=5).train
        rows.set_epoch(epoch)
        return rows

    first, other = stream(), stream()
    whole = values(first)
    assert sorted(whole) == sorted(values(chat(CHAT, val_fraction=0).train)) == sorted(values(stream(epoch=1)))
    assert values(stream(epoch=1)) != whole != values(stream(seed=1))
    assert sorted(values(DataLoader(first, batch_size=None, num_workers=2))) == sorted(whole)
    for taken in range(len(whole) + 1):
        start = values(itertools.islice(first, taken))
        other.load_state_dict(first.state_dict())
        assert start + values(other) == whole


def test_a_stream_of_text_has_every_token_as_a_target():
    splits = hf_dataset(CHAT, val_path=CHAT, streaming=True, text_field="prompt", block_size=8)
    inputs, targets = map(torch.cat, zip(*splits.val, strict=True))
    whole, counted = "\n\n".join(row["prompt"] for row in ROWS), targets != -100
    assert (splits.decode(inputs[counted]), splits.decode(targets[counted])) == (whole[:-1], whole[1:])


def test_a_streamed_run_resumes_bit_for_bit_and_notices_other_data(shards):
    run = [*GPT, "data=hf_dataset", f"data.path={shards}", "data.streaming=true", "data.shuffle_rows=5"]
    run += ["scheduler=noop", "train.effective_batch_size=4", "eval.every=3"]
    fit("unbroken", *run, "train.max_steps=9")
    fit("broken", *run, "train.max_steps=6")
    with pytest.raises(UsageError, match="has changed"):
        trainer.fit(["resume=broken", "train.max_steps=9", f"data.path={write_rows('a.jsonl', ROWS[::-1])}"])
    trainer.fit(["resume=broken", "train.max_steps=9"])
    assert_same_run("unbroken", "broken")


def test_images_are_those_of_image_folder_whether_in_files_in_parquet_or_streamed():
    for split, name, number in itertools.product(("train", "validation"), ("cat", "dog"), range(2)):
        (folder := Path("pets", split, name)).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((12, 10), 50).save(folder / f"{number}.png")
    expected = image_folder("pets", 8, [v2.CenterCrop(8)], [v2.Resize(8), v2.CenterCrop(8)])
    for streaming in (False, True):
        splits = hf_dataset("pets", image_size=8, streaming=streaming)
        torch.testing.assert_close(list(splits.val), list(expected.val))
        assert (splits.sizes, splits.inference) == (expected.sizes, expected.inference)

    files = sorted(Path("pets").glob("*/*/*.png"))
    rows = [{"photo": {"bytes": file.read_bytes(), "path": None}, "label": file.parent.name} for file in files]
    datasets.Dataset.from_list(rows).cast_column("photo", datasets.Image()).to_parquet("pets.parquet")
    run = ["data=hf_dataset", "data.path=pets.parquet", "data.image_size=8", "model=mlp", "task=classification"]
    assert "val/accuracy" in fit("run", *run, "train.effective_batch_size=4", "train.max_steps=2")
    assert trainer.load_info("run")["class_names"] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split": "test"}, "no split of .* which has train"),
        ({"text_field": "promt"}, "row 1: no field 'promt' .* Did you mean prompt"),
        ({"kind": "images"}, "no field 'image' .* Set data.image_field"),
        ({"streaming": True, "val_fraction": 0.2}, "a stream has no known length"),
        ({"path": "missing.jsonl"}, "does not exist"),
        ({"path": "broken.parquet"}, "datasets cannot read data.path=broken.parquet"),
    ],
)
def test_a_mistake_is_named(keys, message):
    Path("broken.parquet").write_text("no")
    with pytest.raises(UsageError, match=message):
        hf_dataset(**{"path": CHAT} | keys)
