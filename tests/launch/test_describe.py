import itertools
import time

import pytest
import torch
import toys
from helpers import column, command, fit, summary
from torch import nn

import trainer


def test_the_plan_of_an_endless_run_draws_a_bounded_part(monkeypatch, capsys):
    steps = itertools.count()
    monkeypatch.setattr(torch.optim.lr_scheduler.StepLR, "step", lambda self: next(steps) < 50_000 or time.sleep(-1))
    assert command("train.max_steps=1e12", "scheduler=step", "dry_run=true") == 0
    assert "of 1,000,000,000,000 updates" in capsys.readouterr().out


def test_a_huge_perplexity_is_printed_briefly(capsys):
    model = toys.Net()
    model.head.weight.data *= 300
    assert fit("run", "train.max_steps=1", model=model)["val/perplexity"] > 1e50
    assert max(map(len, capsys.readouterr().out.split("val/perplexity ")[1].split()[:1])) < 12


def test_extending_a_finished_run_says_how_the_rate_jumps(capsys):
    fit("run", "scheduler=linear", "scheduler.warmup_steps=2", "optimizer.lr=0.01")
    assert "jumps" not in capsys.readouterr().out
    trainer.fit(["resume=run", "train.max_steps=22"])
    assert "jumps from 0 to 0.005" in capsys.readouterr().out and column("run", "lr")[12] == 0.005


def test_objects_given_to_fit_are_part_of_a_runs_identity():
    models = [nn.Sequential(nn.Linear(5, 3), last) for last in (nn.Tanh(), nn.Tanh(), nn.ReLU())]
    for index, model in enumerate(models):
        fit(index, "data=points", "train.max_steps=1", model=model)
    assert summary("0")["given"] == summary("1")["given"] != summary("2")["given"]


@pytest.mark.parametrize("more", [[], ["dry_run=true"]])
def test_the_plan_fits_into_a_hundred_columns(more, monkeypatch, capsys):
    monkeypatch.delenv("COLUMNS")
    monkeypatch.setattr("sys.__stdout__", None)  # which is asked for its width
    keys = [
        "model=gpt",
        "optimizer=gmuon",
        "train.max_steps=2",
        "train.effective_batch_size=null",
        "train.batch_size=4",
    ]
    fit("run", *keys, "model.dropout=0.1", "log.sample_tokens=0", *more)
    plan = capsys.readouterr().out.partition("\nstep ")[0].splitlines()
    assert len(plan) > 12 and max(map(len, plan)) <= 100
