"""`hardware.workers=auto`, images as bytes, and the word on a slow data set."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from features import IMAGES
from helpers import POINTS, fit
from torchvision.transforms import v2
from toys import Points

from trainer.data.image_folder import image_folder
from trainer.data.images.batches import InMemoryImages
from trainer.data.images.transforms import Pipeline
from trainer.loading.datasets import Deferred
from trainer.loading.loader import Reader
from trainer.loading.workers import spare_workers

MEAN, STD = [0.1, 0.5, 0.7], [0.2, 0.3, 0.9]


def in_memory(channels=3, pipeline=None):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 8, 8, channels), np.uint8)
    return InMemoryImages(pixels, np.arange(9), MEAN[:channels], STD[:channels], 2, True, pipeline)


def files(**keys):
    return image_folder(str(IMAGES), 8, [v2.RandomResizedCrop(8)], [v2.Resize(8)], MEAN, STD, **keys).train


@pytest.mark.parametrize(
    "make",
    [files, in_memory, lambda: in_memory(1), lambda: in_memory(3, Pipeline("t", [v2.RandAugment()], 8, MEAN, STD))],
    ids=["files", "in memory", "grey", "in memory with transforms"],
)
def test_bytes_become_the_very_floats_of_the_data_set(make):
    reader, indices, seeds = Reader(make(), None), np.array([5, 0, 3]), np.array([7, 8, 9], np.uint64)
    expected, in_bytes = reader.read(indices, seeds), reader.in_bytes().read(indices, seeds)
    assert in_bytes[0].dtype == torch.uint8
    found = Deferred.finished(in_bytes)
    torch.testing.assert_close(found, list(expected), rtol=0, atol=0, check_stride=True)


def test_what_needs_floats_on_the_host_keeps_them():
    for reader in (Reader(files(erase_probability=0.5), None), Reader(files(), list)):
        assert reader.in_bytes() is reader


@pytest.mark.parametrize(
    ("cores", "shared_megabytes", "expected"), [(16, 8000, 14), (2, 8000, 1), (1, 8000, 0), (16, 64, 0), (16, 1000, 4)]
)
def test_workers_follow_the_cores_and_fit_into_shared_memory(cores, shared_megabytes, expected, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=shared_megabytes * 10**6))
    image = torch.zeros(3, 224, 224, dtype=torch.uint8)
    assert spare_workers(SimpleNamespace(cores=cores, local_world_size=1), [image], 256) == expected


class Slow(Points):
    def __getitem__(self, index):
        time.sleep(0.002)
        return super().__getitem__(index)


@pytest.mark.parametrize(("overrides", "times"), [([], 1), (["hardware.workers=0"], 0)])
def test_a_run_that_waits_for_its_data_says_so_once(overrides, times, capsys):
    words = [*POINTS, "task=classification", f"data.train._target_={__name__}.Slow", "train.max_steps=40"]
    fit("run", *words, "eval.every=null", "checkpoint.every=null", *overrides)
    assert capsys.readouterr().out.count("of the time. Try hardware.workers=") == times
