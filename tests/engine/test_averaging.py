"""Optimizers with train() and eval(), against a plain loop."""

import math
from pathlib import Path

import pytest
import research
import torch
import torch.nn.functional as F
import toys
from helpers import GAN, POINTS, assert_same_run, checkpoint, column, command, fit, summary
from hydra.utils import get_class
from research import Backboned
from safetensors.torch import load_file
from torch import nn
from toys import Points

import trainer
from trainer.export.safetensors import export

TEST = "data.test={_target_:toys.Points,size:21,seed:1}"  # the validation set again
WHOLE_BATCH = ["data.train.size=8", "train.clip_grad_norm=null", "scheduler=noop", "optimizer.lr=0.05"]
RUN = [*POINTS, "task=classification", "model.outputs=3", "optimizer=schedule_free", *WHOLE_BATCH]
SEEN = []


class Watch:
    def after_update(self, run):
        SEEN.append(run.model[0].weight.clone())


class Clip:
    def after_update(self, run):
        run.model[0].weight.clamp_(-0.2, 0.2)


def tensors(points):
    return [torch.stack([torch.as_tensor(sample[part]) for sample in points]) for part in (0, 1)]


def plain_loop(target, clips=False):
    """The averaged weights after each update, and their validation loss."""
    torch.manual_seed(0)
    model, weights, losses = research.mlp(5, 3), [], []
    optimizer = get_class(target)(model.parameters(), lr=0.05, weight_decay=0.0)
    (x, y), (val_x, val_y) = (tensors([p[i] for i in range(len(p))]) for p in (Points(8), Points(21, seed=1)))
    for _ in range(12):
        optimizer.train()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.eval()
        with torch.no_grad():
            if clips:
                model[0].weight.clamp_(-0.2, 0.2)
            weights.append({name: value.clone() for name, value in model.state_dict().items()})
            losses.append(F.cross_entropy(model(val_x), val_y).item())
    return weights, losses


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("target", ["schedulefree.AdamWScheduleFree", "pytorch_optimizer.ScheduleFreeAdamW"])
def test_everything_sees_the_averaged_weights(target):
    weights, losses = plain_loop(target)
    SEEN.clear()
    own = [f"optimizer._target_={target}", "optimizer.weight_decay=0", f"hooks.watch._target_={__name__}.Watch"]
    fit("run", *RUN, *own, TEST)
    close(column("run", "val/loss"), losses[3::4])
    close(SEEN, [state["0.weight"] for state in weights])
    close(summary("run")["test/loss"], min(losses[3::4]))
    close(dict(torch.load("run/checkpoints/best.pt")["model"]), weights[summary("run")["best"]["step"] - 1])
    close(dict(trainer.load("run").state_dict()), weights[-1])
    export(Path("run"), Path("weights.safetensors"), ema=False)
    close(load_file("weights.safetensors"), weights[-1])
    assert (
        trainer.fit(["resume=run", "eval.only=true", "hydra.run.dir=again"])["val/loss"]
        == column("run", "val/loss")[-1]
    )


def test_a_given_model_ends_with_the_averaged_weights():
    model = research.mlp(5, 3)
    fit("run", *(word for word in RUN if not word.startswith("model")), model=model)
    torch.testing.assert_close(model.state_dict(), checkpoint("run")["model"], rtol=0, atol=0)


def test_evaluating_saving_and_hooks_change_no_bit():
    fit(
        "often", *RUN, "train.ema_decay=0.5", "eval.every=1", "checkpoint.every=1", f"hooks.w._target_={__name__}.Watch"
    )
    fit("never", *RUN, "train.ema_decay=0.5", "eval.every=null", "checkpoint.every=null")
    for part in ("model", "training_weights", "ema"):
        torch.testing.assert_close(checkpoint("often")[part], checkpoint("never")[part], rtol=0, atol=0)


def test_a_hook_that_edits_the_weights_is_obeyed():
    fit("run", *RUN, "optimizer.weight_decay=0", f"hooks.clip._target_={__name__}.Clip")
    close(dict(checkpoint("run")["model"]), plain_loop("schedulefree.AdamWScheduleFree", clips=True)[0][-1])


@pytest.mark.parametrize(
    ("overrides", "scheduler"),
    [
        (["optimizer=schedule_free"], "constant"),
        (["optimizer=schedule_free", "scheduler=linear"], "linear"),
        ([*GAN, "optimizer@phases.critic.optimizer=schedule_free"], "cosine"),
        ([*GAN, "optimizer@phases.critic.optimizer=schedule_free", "optimizer=schedule_free"], "constant"),
    ],
)
def test_schedule_free_picks_a_constant_rate_for_its_own_phase_only(overrides, scheduler, capsys):
    assert command(*overrides, "--cfg", "job", "--package", "scheduler") == 0
    assert f"trainer.schedules.{scheduler}\n" in capsys.readouterr().out


ON_POINTS = ["data=points", "task=classification"]


def test_the_ema_averages_buffers_and_is_evaluated_with_them():
    model = Backboned()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    expected = {name: value.double() for name, value in model.state_dict().items()}
    result = fit("run", *ON_POINTS, "train.ema_decay=0.8", "checkpoint.every=1", model=model)
    for path in sorted(Path("run/checkpoints").glob("step_*")):
        expected = {name: 0.8 * expected[name] + 0.2 * value for name, value in torch.load(path)["model"].items()}
    expected |= {name: value for name, value in model.state_dict().items() if "num_batches" in name}
    torch.testing.assert_close(checkpoint("run")["ema"], expected, check_dtype=False, rtol=0, atol=1e-6)
    model.eval().load_state_dict(expected)
    val = toys.Points(21, seed=1)
    assert result["val_ema/loss"] == pytest.approx(F.cross_entropy(model(val.x), val.y).item(), rel=1e-5)


class Growing(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("centre", torch.empty(0))

    def forward(self, x):
        if self.training:
            self.centre = x.mean(0) if not len(self.centre) else 0.5 * (self.centre + x.mean(0))
        return super().forward(x - self.centre if len(self.centre) else x)


def test_a_buffer_that_takes_its_shape_in_training_is_averaged_and_resumed():
    common = ["data=points", "model=small", f"model._target_={__name__}.Growing", "~model.inputs", "~model.outputs"]
    fit("unbroken", *common, "train.ema_decay=0.5")
    fit("broken", *common, "train.ema_decay=0.5", "train.time_limit=1e-6")
    trainer.fit(["resume=broken"])
    assert_same_run("unbroken", "broken")


def test_a_part_that_starts_late_takes_steps_of_the_usual_size():
    keys = ["optimizer=schedule_free", "optimizer.lr=1e-3", "scheduler=noop", "train.max_steps=104", "log.every=null"]
    keys += ["task=classification", "param_groups.rules=[{match:'1.*',start_step:100}]", "checkpoint.every=null"]
    model = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Linear(4, 3))
    first = model[1].weight.detach().clone()
    fit("run", *keys, model=model, train_data=toys.Points())
    (moved,) = (s["z"] - first for s in checkpoint("run")["optimizer"]["state"].values() if s["z"].shape == first.shape)
    assert 2e-3 < moved.abs().max() < 5e-3
