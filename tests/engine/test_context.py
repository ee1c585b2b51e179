"""A task's context: what it is told, and its noise."""

import math

import numpy as np
import pytest
import research
import torch
import toys
from helpers import POINTS, column, fit
from scipy import stats

from trainer import UsageError
from trainer.engine.context import Context
from trainer.parallel.device import Device

CPU = Device(torch.device("cpu"), "fp32", 1)


def context(sample_ids, seed=0, phase="main", training=True):
    return Context(0, 10, training, phase, seed, np.asarray(sample_ids), CPU)


def with_task(monkeypatch, task):
    monkeypatch.setattr(research, "denoising", task)
    return [*POINTS, "task=denoising"]


def test_the_bits_are_splitmix64s():
    def reference(state):  # in Python's exact integers
        x = state * 0x9E3779B97F4A7C15 % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    own = context([3, 10**12])
    expected = [[reference(key + i) for i in range(5)] for key in own._sample_keys().tolist()]
    assert [[bits % 2**64 for bits in row] for row in own._bits(5).tolist()] == expected


def test_a_row_depends_on_its_place_the_seed_the_phase_and_the_order_of_draws_alone():
    def draws(own):
        return own.randn(3, 11), own.rand(), own.randint(7, 2), own.randn(torch.Size([3, 11]))

    whole = draws(context(range(40)))
    assert [tuple(draw.shape) for draw in whole] == [(40, 3, 11), (40,), (40, 2), (40, 3, 11)]
    for sample_ids in ([7], [39, 2, 5], range(3, 20)):
        torch.testing.assert_close(
            draws(context(sample_ids)), tuple(d[list(sample_ids)] for d in whole), rtol=0, atol=0
        )
    others = [
        context(range(40), **change).randn(3, 11) for change in ({"seed": 1}, {"phase": "x"}, {"training": False})
    ]
    assert not any((other == whole[0]).any() for other in (*others, whole[3]))


def test_the_noise_passes_statistical_tests():
    own = context(range(1000))
    normal, again, uniform, dice = own.randn(500), own.randn(500), own.rand(500), own.randint(6, 500)
    assert stats.kstest(normal.flatten(), "norm").pvalue > 1e-3 < stats.kstest(uniform.flatten(), "uniform").pvalue
    assert stats.chisquare(dice.flatten().bincount()).pvalue > 1e-3 and (dice.min(), dice.max()) == (0, 5)
    assert uniform.min() >= 0 and uniform.max() < 1 and 4 < normal.abs().max() < 5.5
    assert stats.kurtosis(normal.flatten()) == pytest.approx(0, abs=4 * math.sqrt(24 / normal.numel()))
    neighbours = [(normal[1:], normal[:-1]), (normal[:, 1:], normal[:, :-1]), (normal[1:, :-1], normal[:-1, 1:])]
    for a, b in [*neighbours, (normal, again)]:
        cells = (a.flatten().erf() * 4 + 4).long() * 8 + (b.flatten().erf() * 4 + 4).long()
        assert stats.chi2_contingency(cells.bincount()[:64].view(8, 8)).pvalue > 1e-3


def test_training_noise_is_new_at_every_visit_and_evaluation_noise_is_always_the_same(monkeypatch):
    calls = []

    def task(model, batch, context):
        calls.append((context.training, context.step, context.max_steps, context.phase, context.rand().tolist()))
        return model(batch[0]).square().sum(), len(batch[0]), {}

    fit("run", *with_task(monkeypatch, task), "eval.batch_size=21")
    training, evaluation = [call for call in calls if call[0]], [call for call in calls if call[1] and not call[0]]
    assert [call[1:4] for call in training] == [(step, 12, "main") for step in range(12)]
    assert len({value for call in training for value in call[4]}) == 12 * 8
    assert [call[1] for call in evaluation] == [4, 8, 12] and len({tuple(call[4]) for call in evaluation}) == 1


def test_a_third_parameter_with_a_default_is_a_setting_as_before(monkeypatch):
    def task(model, batch, scale=3.0):
        return model(batch[0]).sum() * 0 + scale, 1, {}

    assert fit("default", *with_task(monkeypatch, task))["val/loss"] == 3
    assert fit("typed", *with_task(monkeypatch, task), "+task.scale=5")["val/loss"] == 5


@pytest.mark.parametrize("when", ["always", "never"])
def test_noise_from_the_global_generator_is_in_the_plan(when, monkeypatch, capsys):
    def task(model, batch):
        draws = when == "always"
        return (model(batch[0]) - (torch.randn(5) if draws else 0)).square().sum(), len(batch[0]), {}

    fit("run", *with_task(monkeypatch, task))
    assert capsys.readouterr().out.count("(noise from a global generator)") == (when != "never")


def test_dropout_and_lazy_layers_get_no_such_note(capsys):
    fit("dropout", "model.dropout=0.3", "data.train.noisy=true")
    fit("lazy", "data=points", model=torch.nn.LazyLinear(3))
    assert "context.randn" not in capsys.readouterr().out and column("lazy", "val/loss")


def test_collecting_needs_rows(monkeypatch):
    def task(model, batch, context):
        context.collect(preds=batch[0].sum())
        return toys.plain_task(model, batch)

    with pytest.raises(UsageError, match="preds has no dimension"):
        fit("run", *with_task(monkeypatch, task), "eval.predictions=true")
