"""Held-out data is never trained on: not as the data grows, not by a parent, and not by another source."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from features import GPT
from helpers import checkpoint, fit
from PIL import Image

import trainer
from trainer import UsageError
from trainer.config.compose import Composer
from trainer.config.resolve import resolve
from trainer.data.text.chat import chat
from trainer.loading.further_sets import build_option

TOKENS = [*GPT, "data=tokens", "data.vocab_size=256", "data.block_size=8", "train.max_steps=2"]


def write_ids(path, seed):
    Path(path).parent.mkdir(exist_ok=True)
    np.random.default_rng(seed).integers(256, size=2000, dtype=np.uint16).tofile(path)


def write_images(folder, count, classes=("cat", "dog")):
    for label, name in enumerate(classes):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = np.random.default_rng([*folder.encode(), label, index]).integers(255, size=(8, 8, 3), dtype="u1")
            Image.fromarray(pixels).save(Path(folder, name, f"{count - index:03}.png"))  # the names shift too


def image_splits():
    config = resolve(Composer().request(["data=image_folder", "data.path=images", "data.image_size=8"]))[0]
    return build_option(
        {key: value for key, value in config.data.items() if key not in ("collate", "mix_images")}, "data"
    )


def images(count):
    write_images("images", count)
    return image_splits()


def rows(count):
    lines = [json.dumps({"prompt": f"{n}?", "completion": f"{n * n}"}) for n in reversed(range(2 * count))]
    Path("rows.jsonl").write_text("\n".join(lines))
    return chat("rows.jsonl", block_size=32)


@pytest.mark.parametrize("load", [images, rows])
def test_a_sample_stays_on_its_side_as_the_data_grows(load):
    def held_out(splits):
        return {splits.val[index][0].numpy().tobytes() for index in range(len(splits.val))}

    before = held_out(load(40))
    assert before and before <= (after := held_out(load(45))) and len(after - before) <= 10


@pytest.mark.parametrize("how", [["resume=parent/checkpoints/step_00000002.pt"], None])
def test_a_file_that_the_parent_trained_on_is_refused_for_validation_under_any_name(how):
    for seed, name in enumerate(("shards/train_0.bin", "shards/train_1.bin", "shards/val_0.bin")):
        write_ids(name, seed)
    write_ids("other/copy.bin", seed=1)
    fit("parent", *TOKENS, "data.path=shards")
    Path("shards/train_1.bin").unlink()
    with pytest.raises(UsageError, match="the weights were trained on 100% of it"):
        if how:
            trainer.fit([*how, "data.val_path=other/copy.bin", "train.max_steps=4", "hydra.run.dir=run"])
        else:
            fit("run", *TOKENS, "data.path=shards", "data.val_path=other/copy.bin", "train.init_from=parent")


def test_a_source_may_not_train_on_what_another_holds_out():
    Path("corpus").mkdir()
    for seed, name in enumerate("ab"):
        Path(f"corpus/{name}.txt").write_bytes(np.random.default_rng(seed).integers(97, 123, 6400, "u1").tobytes())
    sources = {"all": "corpus", "good": "corpus/a.txt"}
    node = "data.sources.{}={{weight:1,dataset:{{_target_:trainer.data.text.text,path:{},block_size:8}}}}"
    with pytest.raises(UsageError, match=r"is held out, but data\.sources\.all trains on"):
        fit("run", *GPT, "data=mixture", *(node.format(*source) for source in sources.items()))


def test_what_a_corpus_itself_repeats_is_counted_and_not_refused(capsys):
    x = torch.randn(40, 5)
    sets = [torch.utils.data.TensorDataset(part, part.argmax(1)) for part in (x[:32], x[30:])]
    fit("run", "task=classification", model=torch.nn.Linear(5, 5), train_data=sets[0], val_data=sets[1])
    assert "20.0% of data.val also occurs in the training data" in capsys.readouterr().out


def test_a_token_folder_is_tested_on_its_test_file_and_a_doubtful_name_is_asked_about():
    for seed, name in enumerate(("train", "val", "test")):
        write_ids(f"ids/{name}.bin", seed)
    paths = ("ids", "ids/test.bin")
    folder, file = (fit(f"run{n}", *TOKENS, "data.path=ids", f"data.test_path={path}") for n, path in enumerate(paths))
    assert folder["test/loss"] == file["test/loss"] != file["val/loss"]
    write_ids("more/wiki_000.bin", 0), write_ids("more/test_prep_books_000.bin", 1)
    with pytest.raises(UsageError, match=r"test_prep_books_000.*data\.all_files"):
        fit("doubtful", *TOKENS, "data.path=more")


def test_a_folder_named_dev_is_the_validation_set():
    write_images("images/train", 6), write_images("images/dev", 2)
    splits = image_splits()
    assert (splits.class_names, len(splits.train), len(splits.val)) == (["cat", "dog"], 12, 4)


def test_a_second_stage_keeps_the_inputs_of_the_first():
    write_images("images", 10)
    keys = ["data=image_folder", "data.path=images", "model=mlp", "model.width=4", "train.max_steps=2"]
    first = fit("first", *keys, "data.image_size=8", "data.mean=[0.1,0.2,0.3]", "data.std=[0.9,0.9,0.9]")
    second = fit("second", *keys, "train.init_from=first", "optimizer.lr=1e-3")
    assert second["at_start"]["val/loss"] == first["val/loss"]


def test_image_folders_can_be_mixed():
    keys = ["data=mixture", "task=classification", "model=mlp", "model.width=4", "train.max_steps=2"]
    for source in "ab":
        write_images(source, 10)
        key = f"data.sources.{source}"
        keys += [f"data@{key}.dataset=image_folder", f"{key}.dataset.path={source}", f"{key}.weight=1"]
    result = fit("run", *keys, *(f"data.sources.{source}.dataset.image_size=8" for source in "ab"))
    assert result["class_names"] == ["cat", "dog"] and {"val/a/loss", "val/b/loss"} <= result.keys()


@pytest.mark.parametrize("hardware", ["cpu", "fsdp_cpu"])
def test_a_second_stage_with_one_more_class_gets_a_new_head(hardware):
    write_images("images", 10)
    keys = ["data=image_folder", "data.path=images", "data.image_size=8", "model=mlp", "train.max_steps=2"]
    fit("first", *keys, f"hardware={hardware}")
    write_images("images", 10, ("cat", "dog", "owl"))
    fit("second", *keys, f"hardware={hardware}", "train.init_from=first", "optimizer.lr=1e-9")
    old, new = (checkpoint(folder)["model"] for folder in ("first", "second"))
    assert len(new.pop("head.weight")) == len(new.pop("head.bias")) == 3
    torch.testing.assert_close(new, {name: old[name] for name in new})
