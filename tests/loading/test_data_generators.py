"""Finding the random generators that a data set keeps for itself."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from trainer.loading.generators import own_generators

RNG = np.random.default_rng(0)


class Samples(Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 4

    @property
    def costly(self):
        raise AssertionError("no property may be run")


class Jitter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()


@pytest.mark.parametrize("rng", [RNG, np.random.RandomState(0), random.Random(0), torch.Generator()], ids=type)
def test_each_kind_of_generator_is_named(rng):
    assert own_generators(Samples(rng=rng)) == ["rng"]


@pytest.mark.parametrize(
    ("dataset", "path"),
    [
        (Subset(Samples(rng=RNG), [0]), "dataset.rng"),
        (ConcatDataset([Samples(), Samples(rng=RNG)]), "datasets[1].rng"),
        (Samples(transform=SimpleNamespace(transforms=[abs, Jitter()])), "transform.transforms[1].generator"),
        (Samples(transform=torch.nn.Sequential(Jitter())), "transform.0.generator"),
        (Samples(sources={"noise": RNG}), "sources['noise']"),
    ],
)
def test_a_nested_generator_is_named_by_its_path(dataset, path):
    assert own_generators(dataset) == [path]


def test_the_global_generators_are_seeded_for_each_sample_and_not_named():
    dataset = Samples(a=random, b=np.random, c=torch.default_generator, d=random.gauss, e=np.random.normal)
    assert own_generators(dataset) == own_generators(TensorDataset(torch.zeros(4))) == []


def test_cycles_and_long_lists_end_the_search_early():
    dataset = Samples(rows=[[SimpleNamespace(value=n) for n in range(200)] for _ in range(200)], rng=RNG)
    dataset.itself = dataset
    assert own_generators(dataset) == ["rng"]
