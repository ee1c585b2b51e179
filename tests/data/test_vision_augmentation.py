"""Mixup, cutmix, RandAugment and random erasing, against torchvision and timm."""

import copy

import numpy as np
import pytest
import torch
from data_parts import Pictures, PictureStream, picture_net
from helpers import assert_close_runs, column, fit
from PIL import Image
from test_vision_sets import write_fashion
from timm.data.mixup import mixup_target
from timm.loss import SoftTargetCrossEntropy
from torchvision.transforms import v2

import trainer
from trainer.data.image_sets import fashion_mnist
from trainer.errors import UsageError
from trainer.loading.mix_images import image_mixer
from trainer.loading.seeding import derive
from trainer.plan.batch import BatchSplit
from trainer.tasks import Classification

IMAGES, LABELS = torch.randn(7, 3, 8, 8).contiguous(memory_format=torch.channels_last), torch.arange(7)
BOTH = {"mixup_alpha": 0.8, "cutmix_alpha": 1.0}
MIXED = ["task=classification", "data.mix_images={mixup_alpha:0.8,cutmix_alpha:1.0}"]


def mixed(keys, position, passes=1):
    mixer = image_mixer(keys, (IMAGES, LABELS), lambda: 7, seed=3)
    parts = [
        mixer(lambda r: (IMAGES[r], LABELS[r]), rows, 7, position) for rows in BatchSplit(7, 1, passes).passes(7, 0)
    ]
    assert all(images.is_contiguous(memory_format=torch.channels_last) for images, _ in parts)
    return [torch.cat(column) for column in zip(*parts, strict=True)]


@pytest.mark.parametrize("passes", [1, 3, 7])
def test_any_split_gets_what_torchvision_makes_of_the_whole_batch(passes):
    whole = v2.RandomChoice([v2.MixUp(alpha=0.8, num_classes=7), v2.CutMix(alpha=1.0, num_classes=7)])
    for position in range(8):
        torch.manual_seed(derive("mix images", 3, position))
        torch.testing.assert_close(mixed(BOTH, position, passes), list(whole(IMAGES, LABELS)), rtol=0, atol=1e-6)


def test_updates_differ_and_take_each_kind_about_half_of_the_time():
    batches = [mixed(BOTH, position) for position in range(100)]
    cut = [((images == IMAGES) | (images == IMAGES.roll(1, 0))).all() for images, _ in batches]
    assert 35 < sum(cut) < 65 and len({float(shares[0, 0]) for _, shares in batches}) > 50


def test_the_loss_of_mixed_images_is_the_one_that_swin_takes_from_timm():
    model, labels = picture_net(outputs=4), torch.tensor([0, 3, 1, 1, 2])
    images = torch.randn(5, 1, 6, 6)
    loss, count, _ = Classification(label_smoothing=0.1)(model, (images, mixup_target(labels, 4, lam=0.3)))
    expected = SoftTargetCrossEntropy()(model(images), mixup_target(labels, 4, lam=0.3, smoothing=0.1))
    torch.testing.assert_close(loss / count, expected)


@pytest.mark.parametrize("data", [Pictures, PictureStream])
def test_mixing_changes_training_on_ones_own_data_alike_under_any_split(data):
    model = picture_net()
    split = ["train.effective_batch_size=8", "train.batch_size=3"]
    for folder, overrides in (("plain", MIXED[:1]), ("mixed", MIXED), ("split", MIXED + split)):
        fit(
            folder, *overrides, "train.max_steps=4", model=copy.deepcopy(model), train_data=data(), val_data=Pictures(5)
        )
    assert column("mixed", "train/loss") != column("plain", "train/loss")
    assert_close_runs("mixed", "split")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.mix_images.mixup=1", "Did you mean mixup_alpha"),
        ("data.mix_images.mixup_alpha=-1", "mixup_alpha=-1 must be"),
        ("data.mix_images=true", "must have the keys"),
        ("data.mix_images.cutmix_alpha=1", "needs samples of .an image"),
    ],
)
def test_a_bad_key_is_named(override, message):
    with pytest.raises(UsageError, match=message):
        fit("run", override)


def test_images_in_memory_take_transforms_and_erasing_by_their_own_seeds(tmp_path):
    write_fashion(tmp_path)
    indices, seeds = np.arange(6), np.arange(100, 106, dtype=np.uint64)

    def images(rows=slice(None), **keys):
        return fashion_mnist(tmp_path, **keys).train.batch(indices[rows], seeds[rows])[0]

    torch.testing.assert_close(images(train_transform=[v2.RandomVerticalFlip(1)]), images().flip(2))
    keys = {"train_transform": [v2.RandAugment()], "erase_probability": 1}
    assert torch.equal(images(**keys)[3:], images(slice(3, 6), **keys))
    erased = images(erase_probability=1)
    box = (erased - images()).abs() > 1e-4
    assert 0.02 < box.float().mean() < 0.33 and abs(erased[box].mean()) < 0.2 and 0.8 < erased[box].std() < 1.2
    with pytest.raises(UsageError, match="must leave an image of bytes with 1 channel"):
        images(train_transform=[v2.RGB()], mean=0.5, std=0.5)


def test_the_swin_experiment_trains_on_a_folder(tmp_path):
    for number in range(10):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.effect_noise((20, 24), 50).save(folder / f"{number}.png")
    small = ["data.image_size=16", "model.width=8", "model.depths=[2]", "model.heads=[1]", "train.max_steps=2"]
    run = ["experiment=swin", f"data.path={tmp_path}", "train.effective_batch_size=8", "wandb.mode=disabled"]
    assert trainer.fit([*run, *small])["status"] == "finished"
