"""Weights that are trained already: their learning rate, where they began, and what their inputs mean."""

import json
from pathlib import Path

import pytest
import torch
import toys
import yaml
from helpers import GAN, TOY, assert_same_run, column, command, fit, lines, summary
from language_parts import CHAT, save_model
from PIL import Image

import trainer
from trainer import UsageError

REFUSED = r"learning rate for training from scratch.*Set optimizer\.lr.*2e-5"


def test_a_pretrained_model_gets_no_default_learning_rate():
    hf = ["model=hf_causal_lm", f"model.name={save_model('base')}", "data=chat", f"data.path={CHAT}", "dry_run=true"]
    for more in ([], ["model.lora_rank=2"], ["recipe=lcm"], ["optimizer=gmuon"], ["optimizer.lr=null"]):
        with pytest.raises(UsageError, match=REFUSED):
            fit("run", *hf, *more)
    for more in (["optimizer.lr=2e-5"], ["optimizer.blr=1e-4"], ["experiment=tuned"], ["model.pretrained=false"]):
        assert fit("run", *hf, *more)["status"] == "planned"


def test_a_pretrained_part_of_a_given_model_counts_only_if_it_is_trained():
    transformers = pytest.importorskip("transformers")

    class Probe(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = transformers.AutoModel.from_pretrained(folder), torch.nn.Linear(16, toys.VOCAB)

        def forward(self, tokens):
            return self.head(self.body(tokens)[0])

    folder = save_model("base")
    with pytest.raises(UsageError, match=REFUSED):
        fit("run", model=Probe())
    (frozen := Probe()).body.requires_grad_(False)
    assert fit("run", "train.max_steps=1", model=frozen)["status"] == "finished"


def test_each_phase_of_weights_from_init_from_needs_its_own():
    fit("base", *GAN, "train.max_steps=1")
    with pytest.raises(UsageError, match=REFUSED):
        fit("run", *GAN, "train.init_from=base")
    with pytest.raises(UsageError, match=r"Set phases\.critic\.optimizer\.lr"):
        fit("run", *GAN, "train.init_from=base", "optimizer.lr=1e-4")


def test_the_start_is_evaluated_once_and_the_closing_line_says_if_it_ended_worse(capsys):
    base = fit("base", "optimizer.lr=0.03", "train.max_steps=40")
    assert lines("base")[0]["step"] == 1
    tuned = ["train.init_from=base", "optimizer.lr=3"]
    result = fit("run", *tuned)
    assert lines("run")[0] == {"step": 0, **result["at_start"]} and result["at_start"]["val/loss"] == base["val/loss"]
    assert f"It ended worse than it began: val/loss went from {base['val/loss']:.4f}" in capsys.readouterr().out
    assert result["best"]["step"] > 0

    fit("broken", *tuned, "train.time_limit=1e-6")
    trainer.fit(["resume=broken"])
    assert_same_run("run", "broken")
    assert summary("broken")["at_start"] == result["at_start"]

    capsys.readouterr()
    fit("scratch", "eval.at_start=true")
    assert lines("scratch")[0]["step"] == 0 and "worse" not in capsys.readouterr().out
    fit("unwatched", *tuned, "eval.at_start=false")
    assert column("unwatched", "val/loss") == column("run", "val/loss")[1:]


def test_weights_are_not_fed_the_characters_of_another_alphabet():
    for name, letters in (("a.txt", "abc"), ("b.txt", "bcd")):
        Path(name).write_text(letters * 100)
    text = [
        "model=gpt",
        "model.n_layer=1",
        "data=text",
        "data.tokenizer=chars",
        "data.block_size=4",
        "optimizer.lr=1e-3",
    ]
    fit("base", *text, "data.path=a.txt", "train.max_steps=1", "log.sample_tokens=0")
    with pytest.raises(UsageError, match="alphabet='abc', but the data has 'bcd'"):
        fit("run", *text, "data.path=b.txt", "train.init_from=base")


@pytest.mark.parametrize(("typed", "mean"), [([], [0.5, 0.4, 0.3]), (["data.mean=0.2"], [0.2] * 3)])
def test_a_pretrained_timm_model_gets_its_own_normalisation_unless_one_is_set(typed, mean):
    timm = pytest.importorskip("timm")
    from safetensors.torch import save_file

    Path("weights").mkdir()
    save_file(timm.create_model("test_resnet").state_dict(), "weights/model.safetensors")
    own = {"mean": [0.5, 0.4, 0.3], "std": [0.1, 0.2, 0.3], "first_conv": "conv1.0", "classifier": "fc"}
    Path("weights/config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": own}))
    for number in range(20):
        (folder := Path("photos", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (number, 0, 0)).save(folder / f"{number}.png")
    model = ["model=timm", "model.name='local-dir:weights'", "model.pretrained=true", "optimizer.lr=1e-4"]
    data = ["data=image_folder", "data.path=photos", "data.image_size=32", "train.max_steps=1", *typed]
    assert command("hydra.run.dir=run", *model, *data) == 0
    info = trainer.load_info("run")
    assert (info["mean"], info["std"]) == (mean, own["std"])
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["std"] == own["std"]
    assert trainer.fit([*TOY, "hydra.run.dir=run", "resume=auto", *model, *data])["status"] == "finished"


def test_a_loaded_model_counts_as_pretrained():
    fit("base", "train.max_steps=1")
    with pytest.raises(UsageError, match=REFUSED):
        fit("run", model=trainer.load("base"))


def test_weights_are_not_validated_on_what_they_were_trained_on():
    chat = [
        "model=gpt",
        "model.n_layer=1",
        "data=chat",
        f"data.path={CHAT}",
        "train.max_steps=1",
        "log.sample_tokens=0",
    ]
    fit("base", *chat, "data.split_seed=null")
    with pytest.raises(UsageError, match="the weights were trained on 100% of it"):
        fit("run", *chat, "train.init_from=base", "eval.only=true")
