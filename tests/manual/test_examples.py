"""The three ported projects at a tiny size, on made-up files in Fashion-MNIST's format: one process, and two ranks."""

import contextlib
import functools
import re
import struct
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, checkpoint, column, lines, summary
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import average_precision_score, roc_auc_score

import trainer
from trainer.data.images.options import draw_by_class

EXAMPLES = ROOT / "examples"
TINY = {
    "flow_matching": [
        *("model.size=16", "model.width=32", "model.depth=1", "hooks.samples.steps=8", "optimizer.blr=0.1"),
        *("train.max_steps=80", "train.effective_batch_size=64", "train.ema_decay=0.8", "eval.every=40"),
    ],
    "autoencoder_gan": [
        *("model.size=8", "model.width=4", "task.width=4", "phases.critic.start_step=10", "log.every=1"),
        *("train.max_steps=30", "train.effective_batch_size=8", "eval.every=10", "phases.critic.optimizer.lr=0.02"),
    ],
    "segmentation": [
        *("model.width=4", "data.train.size=8", "data.val.size=9", "data.test.size=11"),
        *("train.max_steps=200", "train.effective_batch_size=4", "eval.every=4"),
    ],
}
# Each class is a bright bar on a grey square, at a height of its own.
PATTERNS = np.zeros((10, 28, 28))
PATTERNS[:, 4:24, 4:24] = 0.3
for label in range(10):
    PATTERNS[label, 4 + 2 * label : 6 + 2 * label, 4:24] = 1


def command_of(source):
    return re.search(r"^trainer-train (.*)", source.read_text(), re.MULTILINE)[1]


@pytest.fixture(scope="module")
def garments(tmp_path_factory):
    data, generator = tmp_path_factory.mktemp("garments"), np.random.default_rng(0)
    for split, count in (("train", 600), ("t10k", 50)):
        labels = np.arange(count, dtype=np.uint8) % 10
        images = (255 * PATTERNS[labels] * generator.uniform(0.7, 1, (count, 28, 28))).astype(np.uint8)
        (data / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, *images.shape) + images.tobytes())
        (data / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, count) + labels.tobytes())
    return data


@pytest.fixture(scope="module")
def run(tmp_path_factory, garments):
    """Runs the command in an example's docstring, once for any overrides, and returns the run folder."""

    @functools.cache
    def run(name, *overrides):
        (source,), folder = (EXAMPLES / name).glob("*.py"), tmp_path_factory.mktemp(name)
        places = [f"data.path={garments}", f"hydra.run.dir={folder}", "wandb.mode=disabled"]
        hardware = [] if "hardware=ddp_cpu" in overrides else ["hardware=cpu"]
        with contextlib.chdir(source.parent), pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [*sys.path])
            trainer.fit([*command_of(source).split(), *TINY[name], *places, *hardware, *overrides])
        return folder

    return run


def picture(folder):
    """The last one logged, from 0 to 1."""
    return np.asarray(Image.open(max(folder.glob("media/*.png")))) / 255


def tiles(folder):
    """The 28 × 28 images of that grid, as (rows, 8, 28, 28)."""
    return picture(folder)[2:, 2:].reshape(-1, 30, 8, 30).transpose(0, 2, 1, 3)[..., :28, :28]


def test_flow_matching_draws_each_class_with_the_ema(run):
    folder = run("flow_matching")
    nearest = np.square(tiles(folder)[:, :, None] - PATTERNS).sum((3, 4)).argmin(2)  # (10, 8)
    assert (nearest == np.arange(10)[:, None]).mean() > 0.9
    # An average that never leaves the initial weights draws the same at both evaluations.
    still = run("flow_matching", "train.max_steps=4", "eval.every=2", "train.ema_decay=0.999999999999")
    first, last = (path.read_bytes() for path in sorted(still.glob("media/samples_*.png")))
    assert first == last and len(set(column(still, "val/loss"))) == 2
    encoder = checkpoint(folder)["task"]
    torch.testing.assert_close(encoder, checkpoint(still)["task"], rtol=0, atol=0)
    torch.testing.assert_close(encoder["encoder.axes"].T @ encoder["encoder.axes"], torch.eye(16))


def test_the_discriminator_starts_late_with_its_own_schedule_and_moves_the_autoencoder(run):
    folder, alone = run("autoencoder_gan"), run("autoencoder_gan", "task.adversarial_weight=0")
    for key in ("train/critic/loss", "train/adversarial"):
        assert [line["step"] for line in lines(folder, key)] == list(range(11, 31))
    # One update of warm-up, then half a cosine over the other 19 of its own.
    cosine = 0.02 * (0.1 + 0.45 * (1 + np.cos(np.pi * np.arange(19) / 19)))
    assert column(folder, "lr/critic")[1:] == pytest.approx(cosine)
    assert column(alone, "train/critic/accuracy")[-1] > 0.7
    ours, theirs = column(folder, "train/mse"), column(alone, "train/mse")
    assert ours[:11] == theirs[:11] and ours[-1] != pytest.approx(theirs[-1], rel=1e-3)


def test_the_autoencoder_is_scored_and_shown_on_both_validation_sets(run):
    folder = run("autoencoder_gan", "task.adversarial_weight=0")
    seen, bags = column(folder, "val/mse"), column(folder, "val/bags/mse")
    assert len(seen) == len(bags) == 3 and seen[-1] < 0.8 * seen[0] and bags != seen
    assert len(list(folder.glob("media/reconstructions_*.png"))) == 3
    shown = np.square(tiles(folder)[[0, 4], :5, None] - PATTERNS).sum((3, 4)).argmin(2)
    labels = np.arange(600) % 10
    held_out = labels[draw_by_class(labels, 0.1, 0)]
    assert shown[0].tolist() == held_out[held_out != 8][:5].tolist() and shown[1].tolist() == [8] * 5


def test_segmentation_stops_early_and_scores_every_pixel_of_each_set(run):
    folder = run("segmentation")
    result = summary(folder)
    assert result["status"] == "finished" and result["step"] == result["best"]["step"] + 2 * 4 < 200
    for name, size in (("val", 9), ("test", 11)):
        written = load_file(folder / "predictions" / f"{name}.safetensors")
        assert written["preds"].shape == written["target"].shape == (size, 48, 48)
        pixels = written["target"].flatten(), written["preds"].flatten()
        assert result[f"{name}/ap"] == pytest.approx(average_precision_score(*pixels), abs=1e-5)
        assert result[f"{name}/auroc"] == pytest.approx(roc_auc_score(*pixels), abs=1e-5)
    assert result["test/auroc"] > 0.7 and 0 < result["test/dice_loss"] < result["test/loss"]


@pytest.mark.parametrize("name", TINY)
@pytest.mark.slow
def test_two_ranks_give_the_same_numbers(run, name):
    one, two = run(name), run(name, "hardware=ddp_cpu")
    for ours, theirs in zip(lines(one), lines(two), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    np.testing.assert_allclose(picture(one), picture(two), atol=1.5 / 255)


def test_the_gallery_has_the_command_of_every_example():
    gallery = (ROOT / "docs" / "examples.md").read_text()
    assert [path.name for path in EXAMPLES.iterdir() if f"examples/{path.name}" not in gallery] == []
    for name in TINY:
        assert command_of(*(EXAMPLES / name).glob("*.py")) in gallery
