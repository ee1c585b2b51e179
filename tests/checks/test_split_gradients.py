"""Couplings that only the gradient, the training branch or a later update shows."""

import pytest
import torch
import torch.nn.functional as F
from helpers import checkpoint, fit, summary
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from trainer import UsageError

SPLIT = "train.batch_size=2"


def points(seed=0):
    x = torch.randn(64, 5, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] > 0.8).long() + (x[:, 1] > 1).long())


def train(folder, task, *overrides, data=None, **objects):
    torch.manual_seed(0)
    objects = {"model": nn.Linear(5, 3), "train_data": data or points()} | objects
    return fit(folder, *overrides, task=task, **objects)


def normalised_advantages(model, batch):
    """Its loss is 0 on any split, for any weights."""
    scores, advantages = model(batch[0])[:, 0], batch[0][:, 1]
    return ((scores - scores.detach()).exp() * (advantages - advantages.mean())).sum(), len(scores), {}


def mean_in_training(model, batch, context):
    return model(batch[0]).square().mean() if context.training else torch.zeros(()), len(batch[0]), {}


def class_weights(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], torch.tensor([1.0, 3.0, 10.0])) * len(batch[1]), len(batch[1]), {}


class WithAMean(nn.Module):
    def __init__(self, beta=0.0, from_step=0):
        super().__init__()
        self.beta, self.from_step = beta, from_step

    def forward(self, model, batch, context):
        logits, beta = model(batch[0]), self.beta * (context.step >= self.from_step)
        return F.cross_entropy(logits, batch[1], reduction="sum") + beta * logits.square().mean(), len(logits), {}


@pytest.mark.parametrize(
    ("task", "more", "seed"),
    [
        (normalised_advantages, [], 0),
        (mean_in_training, [], 0),
        (WithAMean(), ["ramps.beta={key:task.beta,to:5}"], 0),
        *((class_weights, [], seed) for seed in range(4)),
    ],
)
def test_it_is_refused_before_the_run(task, more, seed, tmp_path):
    with pytest.raises(UsageError, match=r"couples the samples|a mean, not a sum"):
        train(tmp_path / "run", task, SPLIT, *more, data=points(seed))
    assert not (tmp_path / "run").exists()


def test_a_mean_over_tokens_is_refused_times_the_rows_and_right_times_the_tokens():
    rows = [torch.randn(1 + index % 7, 5) for index in range(32)]

    def pad(samples):
        return pad_sequence(samples, batch_first=True)

    def times(count):
        def task(model, batch):
            is_real = batch.any(-1)
            return model(batch)[is_real].square().mean() * count(is_real), count(is_real), {}

        return task

    with pytest.raises(UsageError, match="couples the samples"):
        train("rows", times(len), SPLIT, data=rows, collate_fn=pad)
    for folder, more in (("whole", []), ("split", [SPLIT])):
        train(folder, times(torch.sum), *more, data=rows, collate_fn=pad)
    torch.testing.assert_close(checkpoint("split")["model"], checkpoint("whole")["model"], rtol=0, atol=1e-6)


def test_a_coupling_that_begins_later_saves_and_stops_the_run():
    with pytest.raises(UsageError, match=r"couples the samples.*The run is saved"):
        train("run", WithAMean(beta=5.0, from_step=3), SPLIT)
    assert checkpoint("run")["step"] == summary("run")["step"] == 4


def test_the_repeated_checks_change_no_bit(monkeypatch):
    def run(folder):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
        train(folder, WithAMean(), "train.batch_size=4", model=model)
        return model.state_dict()

    checked = run("checked")
    monkeypatch.setattr("trainer.checks.split.check_training", lambda *_, **__: None)
    torch.testing.assert_close(checked, run("unchecked"), rtol=0, atol=0)


def test_nothing_is_written_to_what_a_pass_has_not_changed():
    class Frozen(dict):
        def refuse(self, *_, **__):
            raise AssertionError("written to")

        clear = update = __setitem__ = __delitem__ = refuse

    model = nn.Linear(5, 3)
    model.config = Frozen(width=3)  # as diffusers keeps one
    assert train("run", WithAMean(), SPLIT, model=model)["status"] == "finished"
