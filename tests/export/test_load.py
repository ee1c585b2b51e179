"""What a run gives back: trainer.load, trainer.load_info, trainer-generate, and weights of unusual models."""

import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import toys
from helpers import TESTS, assert_same_run, checkpoint, fit
from PIL import Image
from torch import nn

import trainer
from trainer import UsageError
from trainer.cli.export import main as export
from trainer.cli.generate import main as generate_command
from trainer.config.instantiate import without_pretrained
from trainer.models.vision import architectures
from trainer.storage.weights import load_weights
from trainer.tasks.generate import generate

RELEASED = TESTS / "fixtures" / "release_0_1" / "runs"
VERSE = "one fish, two fish, red fish. "


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def test_load_gives_the_model_that_was_evaluated_and_draws_no_random_number():
    result = fit("run", "model.dropout=0.2", "model.batchnorm=true", "model.tied=true", "train.ema_decay=0.8")
    val = toys.Tokens(21, seed=1)
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    for ema, key in ((False, "val/loss"), (True, "val_ema/loss")):
        model = trainer.load("run", ema=ema)
        loss = nn.functional.cross_entropy(model(val.inputs).flatten(0, 1), val.targets.flatten())
        assert loss.item() == pytest.approx(result[key], rel=1e-5)
        assert model.head.weight is model.embedding.weight
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert (before[2] == np.random.get_state()[1]).all()
    early = Path("run/checkpoints/step_00000004.pt")
    assert_equal(trainer.load(early).state_dict(), torch.load(early)["model"])


@pytest.mark.parametrize("name", ["finished", "ema_batchnorm", "two_ranks", "text"])
def test_released_runs_load(name):
    assert_equal(trainer.load(RELEASED / name).state_dict(), checkpoint(RELEASED / name)["model"])


def test_what_cannot_be_loaded_is_named(capsys):
    Path("empty").mkdir()
    torch.save(toys.Net().state_dict(), "bare.pt")
    for path, cause in (("nowhere", "does not exist"), ("empty", "no checkpoints"), ("bare.pt", "no checkpoint of")):
        with pytest.raises(UsageError, match=cause):
            trainer.load(path)
    with pytest.raises(UsageError, match=r"no train\.ema_decay"):
        trainer.load(RELEASED / "text", ema=True)
    assert trainer.load_info(RELEASED / "text") == {"tokenizer": "chars", "block_size": 8}
    with pytest.raises(UsageError, match="has no class_names"):
        trainer.load_info(RELEASED / "text")["class_names"]
    for run, cause in (("text", "the character table"), ("finished", "names no tokenizer")):
        assert generate_command([str(RELEASED / run), "a"]) == 2
        assert cause in capsys.readouterr().err


def test_the_message_for_a_given_model_is_code_that_loads_it():
    trained, model = toys.Net(), toys.Net()
    fit("run", "train.max_steps=2", model=trained)
    with pytest.raises(UsageError, match=r"a Net, was given to trainer\.fit") as raised:
        trainer.load("run")
    exec(re.search(r"call (model\..*)\.$", str(raised.value))[1], {"model": model, "torch": torch})
    assert_equal(model.state_dict(), trained.state_dict())


def test_a_classifier_works_from_its_checkpoint_alone():
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    for name, image in (("cat", pixels), ("dog", 255 - pixels)):
        for split in ("train", "val"):
            Path("images", split, name).mkdir(parents=True)
            Image.fromarray(image).save(f"images/{split}/{name}/0.png")
    data = ["data=image_folder", "data.path=images", "data.image_size=8", "task=classification"]
    result = fit("run", *data, "model=mlp", "train.max_steps=1", "train.effective_batch_size=2")
    shutil.copy("run/checkpoints/best.pt", "alone.pt")
    for folder in ("images", "run"):
        shutil.rmtree(folder)
    info = trainer.load_info("alone.pt")
    assert (info["class_names"], info["image_size"], info["in_channels"]) == (["cat", "dog"], 8, 3)
    inputs = (np.stack([pixels, 255 - pixels]) / 255 - info["mean"]) / info["std"]  # (B, H, W, C)
    logits = trainer.load("alone.pt")(torch.tensor(inputs).permute(0, 3, 1, 2))
    assert nn.functional.cross_entropy(logits, torch.arange(2)).item() == pytest.approx(result["val/loss"], rel=1e-4)


def test_a_hugging_face_model_loads_without_its_pretrained_weights():
    transformers = pytest.importorskip("transformers")
    shape = transformers.GPT2Config(
        vocab_size=toys.VOCAB, n_layer=1, n_head=1, n_embd=4, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(shape).save_pretrained("hub")
    fit("run", "model=hf_causal_lm", "model.name=hub", "train.max_steps=1", "optimizer.lr=1e-3")
    Path("hub/model.safetensors").unlink()
    assert_equal(trainer.load("run").state_dict(), checkpoint("run")["model"])


@pytest.mark.parametrize("name", ["vit", "swin"])
def test_a_pretrained_transformer_keeps_its_variant_without_its_weights(name, monkeypatch):
    monkeypatch.setattr(architectures, "imagenet_weights", lambda name: {})
    monkeypatch.setattr(architectures, "interpolate_embeddings", lambda *_: {})
    monkeypatch.setattr(architectures, "load_fitted", lambda *_, **__: None)
    node = {"_target_": f"trainer.models.vision.{name}", "variant": "auto", "pretrained": True}
    assert without_pretrained(node, for_checkpoint=True)["pretrained"] is False
    shapes = []
    for keys in (node, without_pretrained(node, for_checkpoint=True)):
        with torch.device("meta"):
            model = getattr(architectures, name)(10, 1, 28, keys["variant"], keys["pretrained"])
        shapes.append([p.shape for p in model.parameters()])
    assert shapes[0] == shapes[1]


@pytest.fixture(scope="module")
def poet(tmp_path_factory):
    """A run that knows a verse by heart, and whose text is gone."""
    folder = tmp_path_factory.mktemp("poet")
    (folder / "verse.txt").write_text(VERSE * 40)
    data = ["data=text", f"data.path={folder}/verse.txt", "data.tokenizer=chars", "data.block_size=16"]
    model = ["model=gpt", "model.n_layer=1", "model.n_embd=32", "model.lookback=8"]
    rare = ["eval.every=null", "checkpoint.every=null", "log.every=null", "log.sample_tokens=0"]
    fit(folder / "run", *data, *model, *rare, "train.max_steps=40", "optimizer.lr=0.02")
    (folder / "verse.txt").unlink()
    return str(folder / "run")


def test_generate_continues_a_prompt(poet, capsys):
    def continued(*flags):
        capsys.readouterr()
        assert generate_command([poet, VERSE[:12], "--length", "48", *flags]) == 0
        return capsys.readouterr().out.removesuffix("\n")

    assert continued("--temperature", "0") == continued("--temperature", "9", "--top-k", "1") == VERSE * 2
    first, again, other = (continued("--temperature", "9", "--seed", seed) for seed in "112")
    assert first == again != other and len(other) == 60
    assert trainer.load_info(poet)["alphabet"] == "".join(sorted(set(VERSE)))


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["oneZ"], "Z"),
        ([""], "prompt is empty"),
        (["one", "--ema"], "no EMA"),
        (["one", "--top-k", "0"], "--top-k 0"),
        (["one", "--length", "-1"], "--length -1"),
        (["one", "--temperature", "nan"], "--temperature nan"),
        (["one", "--seed", str(2**64)], "--seed"),
    ],
)
def test_generate_names_a_mistake(words, named, poet, capsys):
    assert generate_command([poet, *words]) == 2
    assert named in capsys.readouterr().err


def test_tokens_are_drawn_by_the_tempered_probabilities_of_the_top_k():
    weights = torch.tensor([1.0, 2.0, 3.0, 50.0])  # the last is a padded vocabulary's row
    model = nn.Embedding.from_pretrained(weights.log().expand(4, 4))
    tokens = generate(model, [0], 2000, block_size=1, vocab_size=3, temperature=0.5, top_k=2)[1:]
    assert np.bincount(tokens, minlength=4) / 2000 == pytest.approx([0, 4 / 13, 9 / 13, 0], abs=0.04)
    assert 0 not in tokens


class Remembering(toys.Net):
    """Its buffers take their shapes in training."""

    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("seen", torch.empty(0))
        self.register_buffer("first", None)

    def forward(self, tokens):
        if self.training:
            self.seen = torch.cat([self.seen, tokens.float().mean()[None]])
            self.first = tokens[0].clone() if self.first is None else self.first
        return super().forward(tokens) * (1 + self.seen.sum() / 100)


def test_a_buffer_that_takes_its_shape_in_training_is_resumed_and_loaded():
    model = ["model._target_=test_load.Remembering", "train.max_steps=4"]
    fit("unbroken", *model)
    fit("run", *model, "train.time_limit=1e-6")
    trainer.fit(["resume=run"])
    assert_same_run("unbroken", "run")
    assert trainer.load("run").seen.shape == (4,)
    fit("tuned", *model, "train.init_from=run", "optimizer.lr=1e-3")
    assert checkpoint("tuned")["model"]["seen"].shape == (8,)


def test_another_models_buffer_must_fit():
    small, large = nn.BatchNorm1d(2, affine=False), nn.BatchNorm1d(3, affine=False)
    with pytest.raises(UsageError, match=r"running_mean has shape \(2,\) there and \(3,\) here"):
        load_weights(large, small.state_dict(), "it", same_model=False)
    with pytest.raises(UsageError, match="the model has no running_mean"):
        load_weights(nn.BatchNorm1d(2, affine=False, track_running_stats=False), small.state_dict(), "it")


def test_a_model_that_needs_its_layers_versions_is_resumed_and_loaded():
    def mnasnet():
        model = torchvision.models.MNASNet(0.5, num_classes=3)
        model.layers, model.classifier = nn.Sequential(nn.Unflatten(1, (5, 1, 1)), nn.Conv2d(5, 4, 1)), nn.Linear(4, 3)
        return model

    data = ["data=points", "task=classification", "train.max_steps=2"]
    fit("run", *data, "optimizer.lr=1e-3", "train.time_limit=1e-6", model=mnasnet())
    assert trainer.fit(["resume=run"], model=mnasnet())["step"] == 2
    assert export(["run", "weights.safetensors"]) == 0  # which has no versions
    fit("scored", *data, "train.init_from=weights.safetensors", "eval.only=true", model=(model := mnasnet()))
    assert_equal(model.state_dict(), checkpoint("run")["model"])


def test_a_lazy_and_parametrized_model_gets_its_weights_back_from_two_ranks():
    model = nn.Sequential(
        nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
    )
    result = fit("run", "data=points", "task=classification", "hardware=ddp_cpu", "train.max_steps=2", model=model)
    val = toys.Points(21, seed=1)
    loss = nn.functional.cross_entropy(model.eval()(val.x), val.y)
    assert (result["world_size"], loss.item()) == (2, pytest.approx(result["val/loss"], rel=1e-5))
