"""Ramps, and parameters that start late."""

import math
import re

import pytest
import research
import torch
import torch.nn.functional as F
import toys
from helpers import GAN, POINTS, checkpoint, column, fit
from torch import nn

from trainer import UsageError
from trainer.loading.order import Order

DATA = toys.Points(40)


def scaled(model, batch, beta=1.0):
    return beta * F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]), {}


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6)), nn.Linear(6, 6), nn.Linear(6, 3))


def test_ramps_and_a_late_layer_give_a_plain_loops_run():
    keys = [
        *("optimizer.lr=0.05", "optimizer.weight_decay=0", "optimizer.betas=[0.9,0.99]", "scheduler=noop"),
        *("train.max_steps=10", "train.ema_decay=0.5", "train.clip_grad_norm=0.5", "log.diagnostics=true"),
        *(f"task._target_={__name__}.scaled", "~task.label_smoothing", "~task.shift_labels"),
        "ramps.decay={key:optimizer.weight_decay,to:0.8,curve:cosine}",
        "ramps.beta1={key:optimizer.betas.0,to:0.5,start_step:2,end_step:6}",
        "ramps.ema={key:train.ema_decay,to:1}",
        "ramps.beta={key:task.beta,to:3}",
        "param_groups.rules=[{match:'0.*',start_step:4},{match:2.weight,weight_decay:0.1}]",
    ]
    fit("run", *keys, model=(model := net()), train_data=DATA)

    plain, order = net(), Order(40, 8, True, 0)
    following, own = [plain[0][0].weight, plain[1].weight], [plain[2].weight]
    groups = [{"params": following}, {"params": own, "weight_decay": 0.1}]
    optimizer = torch.optim.AdamW(
        [*groups, {"params": [p for p in plain.parameters() if p.ndim == 1]}], 0.05, eps=1e-3, weight_decay=0
    )
    ema = plain[1].weight.detach().clone()
    for step in range(10):
        optimizer.param_groups[0]["weight_decay"] = 0.4 * (1 - math.cos(math.pi * step / 10))
        for group in optimizer.param_groups:
            group["betas"] = (0.9 - 0.1 * min(max(step - 2, 0), 4), 0.99)
        plain[0].requires_grad_(step >= 4).train(step >= 4)
        rows = order.batch(step)[0]
        optimizer.zero_grad()
        ((1 + step / 5) * F.cross_entropy(plain(DATA.x[rows]), DATA.y[rows])).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        ema.lerp_(plain[1].weight.detach(), 0.5 - step / 20)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)
    torch.testing.assert_close(checkpoint("run")["ema"]["1.weight"], ema, rtol=0, atol=1e-5)
    assert column("run", "ramp/beta") == pytest.approx([1 + step / 5 for step in range(10)])


def test_a_ramp_moves_the_optimizer_of_a_phase_alone():
    fit("run", *GAN, "ramps.a={key:phases.critic.optimizer.betas.1,to:0.5}")
    state = checkpoint("run")
    assert {group["betas"][1] for group in state["phases"]["critic"]["optimizer"]["param_groups"]} == {0.5}
    assert {group["betas"][1] for group in state["optimizer"]["param_groups"]} == {0.999}


def test_a_dry_run_draws_them(capsys):
    fit(
        "run",
        "dry_run=true",
        "ramps.a={key:optimizer.weight_decay,to:0.4}",
        "param_groups.rules=[{match:'head.*',start_step:6}]",
    )
    out = capsys.readouterr().out
    assert "a: optimizer.weight_decay from 0.01 to 0.4, linear from step 0 to 12" in out
    assert re.search(r"ramps.a: optimizer.weight_decay\n +0.3675 │ +[▁-█]+\n", out)
    assert re.search(r"head.\* is trained from step 6\n +1 │ {30}█{30}\n", out)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("ramps.a={key:optimizer.lr,to:1}", "follows the scheduler"),
        ("ramps.a={key:optimizer.momentun,to:0.5} optimizer=sgd", "Did you mean momentum"),
        ("ramps.a={key:optimizer.betas,to:0.5}", "optimizer.betas.0"),
        ("ramps.a={key:optimizer.normuon_beta,to:2} optimizer=normuon", "from 0 to below 1"),
        ("ramps.a={key:optimizer.precondition_frequency,to:2} optimizer=soap", "is a count"),
        ("ramps.a={key:optimizer.betas.2,to:0.5}", "no number"),
        ("ramps.a={key:optimizer.betas.0,to:1.5}", "from 0 to below 1"),
        ("ramps.a={key:train.ema_decay,to:0.9}", "no number to start from"),
        ("ramps.a={key:task.label_smothing,to:0.1}", "Did you mean label_smoothing"),
        ("ramps.a={key:model.width,to:3}", "cannot be moved"),
        ("ramps.a={key:optimizer.eps,to:0.1,start_step:12}", "Lower its start_step"),
        ("ramps.a={key:optimizer.eps,to:0.1} ramps.b={key:optimizer.eps,to:0.2}", "ramps.a moves"),
        ("ramps.a={key:optimizer.eps,too:0.1,to:1}", "Unknown key ramps.a.too"),
        ("param_groups.rules=[{match:'*',start_step:2}]", "nothing to train at step 0"),
        ("param_groups.rules=[{match:'head.*',start_step:2,frozen:true}]", "frozen for good"),
    ],
)
def test_a_ramp_that_cannot_work_is_refused(keys, message):
    with pytest.raises(UsageError, match=message):
        fit("run", *keys.split())


def test_a_critic_gets_five_fresh_batches_for_each_step_of_the_generator(tmp_path):
    """As docs/phases.md says."""
    keys = ["optimizer@phases.generator.optimizer=adamw", "phases.generator.match='[0-9]*'", "phases.generator.every=5"]
    task = research.Gan(record=(record := tmp_path / "calls"))
    fit("run", *POINTS, *keys, "phases.generator.start_step=4", "train.max_steps=10", task=task)
    calls = [eval(line) for line in record.read_text().splitlines()]
    assert [call[1] for call in calls] == (["main"] * 5 + ["generator"]) * 2
    assert len({str(call[2]) for call in calls if call[1] == "main"}) == 10
