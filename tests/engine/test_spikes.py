"""`train.skip_spikes`, against a plain loop."""

import statistics

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, checkpoint, column, command, fit, hook, summary
from torch import nn
from torch.utils.data import TensorDataset

import trainer
from trainer.loading.order import Order

RUN = ["data=points", "model=small", "task=classification", "optimizer=sgd", "optimizer.lr=0.001", "scheduler=noop"]
RUN += ["train.skip_spikes=1", "train.max_steps=220", "eval.every=null", "checkpoint.every=null"]


def test_the_updates_that_are_skipped_are_those_of_the_rule(capsys):
    torch.manual_seed(0)
    x, y = torch.randn(4000, 5), torch.randn(4000, 1)
    y[::101] *= 30
    model, plain = nn.Linear(5, 1), nn.Linear(5, 1)
    plain.load_state_dict(model.state_dict())
    keys = ["task=regression", "train.clip_grad_norm=0.5", "train.skip_spikes=2"]
    fit("run", *(key for key in RUN[3:] if "spikes" not in key), *keys, model=model, train_data=TensorDataset(x, y))

    optimizer, order = torch.optim.SGD(plain.parameters(), 0.001, 0.9), Order(4000, 8, True, 0)
    made, position = [], 0
    while len(made) < 220:
        rows, position = order.batch(position)[0], position + 1
        optimizer.zero_grad()
        (loss := F.mse_loss(plain(x[rows]), y[rows])).backward()
        now = loss.item(), nn.utils.clip_grad_norm_(plain.parameters(), 0.5).item()
        pairs = zip(now, zip(*made[-128:], strict=True), strict=True) if len(made) >= 63 else ()
        if not any(value > statistics.mean(past) + 2 * statistics.stdev(past) for value, past in pairs):
            optimizer.step()
            made.append(now)
    assert summary("run")["skipped_updates"] == position - 220 == capsys.readouterr().out.count("was a spike") > 3
    assert column("run", "train/loss") == pytest.approx([loss for loss, _ in made], rel=1e-4)
    torch.testing.assert_close(checkpoint("run")["model"], plain.state_dict())


def test_the_window_is_resumed():
    fit("unbroken", *RUN)
    command("hydra.run.dir=broken", *RUN, hook("stop", "At", step=150, action="SIGTERM"))
    assert 0 < summary("broken")["skipped_updates"] < trainer.fit(["resume=broken"])["skipped_updates"]
    assert_same_run("unbroken", "broken")


def test_a_part_that_starts_late_is_no_spike():
    model, data = (
        nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)),
        TensorDataset(9 * torch.randn(8, 5), torch.arange(8) % 5),
    )
    keys = ["train.skip_spikes=6", "train.max_steps=90", "param_groups.rules=[{match:'*weight',start_step:70}]"]
    result = fit("run", *RUN[2:], *keys, "eval.every=null", "checkpoint.every=null", model=model, train_data=data)
    assert (result["step"], result["skipped_updates"]) == (90, 0)
