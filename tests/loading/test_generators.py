"""The random generators that a data set keeps for itself are seeded for each sample."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toys
from helpers import assert_close_runs, assert_same_run, fit
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset, get_worker_info

import trainer
from trainer.loading.generators import own_generators
from trainer.loading.loader import Reader

RNG = np.random.default_rng(0)
KINDS = {
    "Generator": (np.random.default_rng, lambda rng: rng.random()),
    "RandomState": (np.random.RandomState, lambda rng: rng.random()),
    "Random": (random.Random, lambda rng: rng.random()),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda rng: torch.rand((), generator=rng).item()),
}


class Samples(Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return [self.draw(rng) for rng in self.generators]

    @property
    def costly(self):
        raise AssertionError("no property may be run")


class Jitter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rng = RNG


class Jittered(toys.Points):
    def __init__(self, **keys):
        super().__init__(**keys)
        self.rng = np.random.default_rng()  # another in each process

    def __getitem__(self, i):
        return self.x[i] + torch.from_numpy(self.rng.normal(size=5)).float(), self.y[i]


class JitteredStream(IterableDataset):
    def __init__(self, **keys):
        self.points = Jittered(**keys)

    def __iter__(self):
        return (self.points[i] for i in range(len(self.points)))


class Dealt(IterableDataset):
    """Its workers shuffle alike, so that each can take its own part."""

    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        worker = get_worker_info()
        for i in self.rng.sample(range(16), 16)[worker.id :: worker.num_workers] if worker else range(16):
            yield torch.tensor([i, self.rng.random(), 0, 0, 0]), 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_draw_follows_from_its_samples_seed_and_only_twins_draw_alike(kind):
    new, draw = KINDS[kind]

    def read(seeds, key="data.val"):
        reader = Reader(Samples(generators=[new(1), new(1), new(2)], draw=draw), list, key)
        return reader.read(np.zeros(len(seeds), int), np.array(seeds, np.uint64))

    (image, mask, other), second, again = read([7, 8, 7])
    assert image == mask != other and [image, mask, other] == again != second == read([8])[0]
    assert read([8], "data.test")[0] != second


@pytest.mark.parametrize("kind", ["Jittered", "JitteredStream"])
def test_workers_ranks_and_a_resume_give_the_same_run(kind):
    own = ["data=points", "model=small", "task=classification", f"data.train._target_={__name__}.{kind}"]
    fit("one", *own)
    fit("broken", *own, "train.time_limit=1e-6")
    trainer.fit(["resume=broken"])
    assert_same_run("one", "broken")
    fit("spread", *own, "hardware=ddp_cpu", f"hardware.workers={2 if kind == 'Jittered' else 0}")
    assert_close_runs("one", "spread")


def test_a_streams_workers_still_deal_its_samples_out_and_then_draw_apart(monkeypatch):
    seen = []

    def task(model, batch):
        seen.extend(batch[0][:, :2].tolist() if model.training else [])
        return toys.plain_task(model, batch)

    monkeypatch.setattr(toys, "temporary", task, raising=False)
    overrides = ["task=denoising", "task._target_=toys.temporary", "hardware.workers=2", "train.max_steps=2"]
    fit("run", *overrides, model=torch.nn.Linear(5, 2), train_data=Dealt())
    assert sorted(index for index, _ in seen) == list(range(16)) and len({noise for _, noise in seen}) >= 15


@pytest.mark.parametrize(
    "dataset",
    [
        Subset(Samples(rng=RNG), [0]),
        ConcatDataset([Samples(), Samples(rng=RNG)]),
        Samples(transform=SimpleNamespace(transforms=[abs, Jitter()])),
        Samples(transform=torch.nn.Sequential(Jitter())),
        Samples(sources={"noise": RNG}),
    ],
)
def test_a_nested_generator_is_found(dataset):
    assert [own.generator for own in own_generators(dataset, "")] == [RNG]


def test_the_global_generators_are_not_a_data_sets_own():
    dataset = Samples(a=random, b=np.random, c=torch.default_generator, d=random.gauss, e=np.random.normal)
    assert own_generators(dataset, "") == own_generators(TensorDataset(torch.zeros(4)), "") == []


def test_cycles_and_long_lists_end_the_search_early():
    dataset = Samples(rows=[[SimpleNamespace(value=n) for n in range(200)] for _ in range(200)], rng=RNG)
    dataset.itself = dataset
    assert len(own_generators(dataset, "")) == 1
