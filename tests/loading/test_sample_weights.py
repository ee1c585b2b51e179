"""`data.sample_weights`."""

import numpy as np
import pytest
import research
import torch
import toys
from helpers import fit
from scipy.stats import chisquare
from torch.utils.data import Subset, TensorDataset

import trainer
from trainer import UsageError
from trainer.loading.weighted_order import WeightedOrder

LABELS = torch.tensor([0] * 90 + [1] * 9 + [2])


def test_draws_follow_the_weights_and_depend_on_seed_and_position_alone():
    weights = np.array([0, 1, 2, 0, 5, 0.0])
    order = WeightedOrder(weights, 50, 3)
    counts = np.bincount(np.concatenate([order.batch(position)[0] for position in range(200)]), minlength=6)
    assert not counts[weights == 0].any() and chisquare(counts[weights > 0], [1250, 2500, 6250]).pvalue > 0.01
    indices, seeds = WeightedOrder(weights, 50, 3).batch(123)
    assert np.array_equal(indices, order.batch(123)[0]) and len(set(seeds)) == 50
    assert not np.array_equal(indices, WeightedOrder(weights, 50, 4).batch(123)[0])


@pytest.mark.parametrize("targets", [None, LABELS, LABELS.flip(0)], ids=["read", "stated", "stated wrongly"])
def test_balanced_draws_each_class_equally_often(targets):
    data = Subset(TensorDataset(torch.randn(100, 5), LABELS), range(100))
    data.targets = targets

    def task(model, batch):
        return toys.plain_task(model, batch)[0], len(batch[1]), {"share": torch.bincount(batch[1], minlength=3)}

    keys = ["data.sample_weights=balanced", "train.effective_batch_size=100", "log.every=12"]
    result = fit("run", *keys, model=research.mlp(5, 3), train_data=data, task=task)
    assert [result[f"train/share/{label}"] for label in range(3)] == pytest.approx([1 / 3] * 3, abs=0.05)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data.sample_weights=balanced", "one class number a sample"),
        ("data.sample_weights=balance", "must be balanced"),
        ("data.sample_weights._target_=builtins.len", "one weight for each of the 40"),
        ("data.sample_weights={_target_:research.by_index,power:.nan}", "must be finite"),
        ("data=stream data.sample_weights=balanced", "not a stream"),
    ],
)
def test_weights_that_cannot_work_are_refused(keys, message):
    with pytest.raises(UsageError, match=message):
        fit("run", *keys.replace(".nan", "nan").split())


def test_a_resume_refuses_other_weights(monkeypatch):
    fit("run", "data.sample_weights._target_=research.by_index")
    monkeypatch.setattr(research, "by_index", lambda dataset: range(len(dataset)))
    with pytest.raises(UsageError, match=r"data\.sample_weights have changed"):
        trainer.fit(["resume=run", "train.max_steps=13"])
