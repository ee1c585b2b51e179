"""Situations in which a trainer easily gives a wrong number without a word."""

import copy
import itertools
import logging
import math
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import research
import torch
import torch.nn.functional as F
import toys
from helpers import POINTS, assert_same_run, checkpoint, column, command, fit, summary
from torch import nn
from torch.utils.data import TensorDataset

import trainer
from trainer import UsageError
from trainer.config.compose import Composer
from trainer.config.direction import direction
from trainer.config.resolve import resolve
from trainer.errors import RunError

ON_POINTS = ["data=points", "task=classification"]


def with_task(monkeypatch, task):
    monkeypatch.setattr(research, "denoising", task)
    return [*POINTS, "task=denoising"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("auroc top1 top_5 miou mIoU precision ssim psnr f1 r2 mAP50 iou/3 rougeL exact_match loss/auc", "max"),
        ("loss fid lpips top1_error rmse l1 wer perplexity accuracy/loss", "min"),
        ("acceleration score neg_log_likelihood accuracy_drop loss_scale win_loss", None),
    ],
)
def test_the_usual_names_go_the_right_way(names, expected):
    assert {name: direction(f"val/{name}", {}) for name in names.split()} == dict.fromkeys(names.split(), expected)


@pytest.mark.parametrize("name", ["score", "neg_log_likelihood"])
def test_the_best_checkpoint_follows_a_known_name_and_any_other_needs_a_direction(name, monkeypatch):
    task = with_task(monkeypatch, lambda m, b: (x := toys.plain_task(m, b)[0], len(b[0]), {name: x, "auroc": -x}))
    assert fit("known", *task, "eval.metric=val/auroc")["best"]["val/auroc"] == max(column("known", "val/auroc"))
    with pytest.raises(UsageError, match=r"Add eval\.mode=min or eval\.mode=max"):
        fit("run", *task, f"eval.metric=val/{name}")
    best = fit("run", *task, f"eval.metric=val/{name}", "eval.mode=min")["best"]
    assert best[f"val/{name}"] == min(column("run", f"val/{name}"))


def test_a_metric_of_some_batches_is_the_mean_over_those_and_a_vector_is_logged_by_parts(monkeypatch):
    calls = itertools.count()

    def task(model, batch):
        size = len(batch[0])
        is_due = next(calls) % 5 == 1 if model.training else size != 8
        rare = {"rare": torch.tensor(1.75 * size)} if is_due else {}
        return toys.plain_task(model, batch)[0], size, {"pair": np.array([size, 2 * size]), **rare}

    result = fit("run", *with_task(monkeypatch, task), "log.every=10", "train.max_steps=10")
    for kind in ("train", "val"):
        assert [result[f"{kind}/{name}"] for name in ("rare", "pair/0", "pair/1")] == [1.75, 1, 2]


class Backboned(nn.Module):
    def __init__(self, use_gradients=True):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.BatchNorm1d(6, affine=False))
        self.norm, self.head, self.use_gradients = nn.BatchNorm1d(6), nn.Linear(6, 3), use_gradients

    def forward(self, x):
        with torch.set_grad_enabled(self.use_gradients and torch.is_grad_enabled()):
            x = self.backbone(x)
        return self.head(self.norm(x))


@pytest.mark.parametrize(
    ("freeze", "rule"),
    [
        (lambda model: model.eval().backbone.requires_grad_(False), None),
        (lambda model: model.backbone.requires_grad_(False), None),
        (lambda model: None, "frozen:true"),
        (lambda model: None, "lr:0"),
        (lambda model: [layer.eval() for layer in model.backbone[1:]], None),
        (lambda model: setattr(model, "use_gradients", False) or model.backbone.eval(), None),
    ],
)
def test_a_frozen_part_keeps_its_statistics_however_it_was_frozen(freeze, rule, capsys):
    freeze(model := Backboned())
    fit("run", *ON_POINTS, *([f"param_groups.rules=[{{match:'backbone.*',{rule}}}]"] if rule else []), model=model)
    assert [int(layer.num_batches_tracked) for layer in (*model.backbone[1:], model.norm)] == [0, 0, 12]
    assert "2 frozen norm layer(s)" in capsys.readouterr().out


def test_a_pretrained_part_that_comes_in_eval_mode_and_is_trained_does_move():
    (model := Backboned()).backbone.eval()
    fit("run", *ON_POINTS, model=model)
    assert model.backbone[1].num_batches_tracked == 12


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


class ActNorm(nn.Module):
    """Sets itself up from its first batch, and keeps traces of every call in every way."""

    def __init__(self, flag_is_buffer):
        super().__init__()
        self.scale, self.head = nn.Parameter(torch.ones(5)), nn.LazyLinear(3)
        self.register_buffer("ready", torch.tensor(False)) if flag_is_buffer else setattr(self, "ready", False)
        self.sizes, self.generator, self.numbers = [], torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.helper = SimpleNamespace(deep=[{"calls": SimpleNamespace(sizes=[])}], log=logging.getLogger())

    def forward(self, x):
        self.helper.deep[0]["calls"].sizes.append(len(x))
        if not self.ready:
            self.scale.data.copy_(1 / x.std(0))
            self.ready = self.ready | True
            self.first = x, torch.rand((), generator=self.generator).item(), self.numbers.random()
        self.sizes.append(len(x))
        return self.head(x * self.scale)


@pytest.mark.parametrize("flag_is_buffer", [True, False])
def test_the_first_look_at_the_model_leaves_no_trace(flag_is_buffer):
    fit("run", *ON_POINTS, "train.max_steps=1", "optimizer.lr=1e-9", model=(model := ActNorm(flag_is_buffer)))
    batch, *draws = model.first
    assert len(batch) == 8 and model.sizes == model.helper.deep[0]["calls"].sizes == [8, 8, 8, 5, 16]
    torch.testing.assert_close(model.scale.detach(), 1 / batch.std(0))
    assert draws == [torch.rand((), generator=torch.Generator().manual_seed(1)), np.random.default_rng(1).random()]


def test_a_model_may_collect_features_with_a_forward_hook():
    class Tapped(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + self.features["hidden"]

    model = Tapped(nn.Linear(5, 3), nn.Linear(3, 3))
    features = model.features = {}
    model[0].register_forward_hook(lambda _, __, output: features.update(hidden=output))
    assert fit("run", *ON_POINTS, "train.max_steps=2", model=model)["step"] == 2


def test_a_rank_whose_loss_reaches_no_parameter_still_joins_the_all_reduce():
    fit(
        "run",
        *ON_POINTS,
        "model=small",
        "task._target_=toys.constant_on_rank_1",
        "~task.label_smoothing",
        "hardware=ddp_cpu",
    )
    assert len(column("run", "grad_norm")) == 12 and min(column("run", "grad_norm")) > 0


def test_ranks_agree_on_a_layer_that_sets_itself_up():
    class Telling(ActNorm):
        def forward(self, x):
            Path(f"scale.{toys.rank()}").write_text(str(self.scale.tolist()))
            return super().forward(x)

    (model := Telling(True)).head = nn.Linear(5, 3)
    fit("run", *ON_POINTS, "hardware=ddp_cpu", "train.max_steps=2", model=model)
    assert Path("scale.0").read_text() == Path("scale.1").read_text() != str([1.0] * 5)


def pixels(height):
    x = torch.randn(16, 2, height, 8, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(x, (x > 0).sum(1))
    return {"model": nn.Conv2d(2, 8, 1), "train_data": data, "val_data": data}


@pytest.mark.parametrize("task", ["classification", "language_model"])
def test_the_class_axis_is_the_one_that_fits_and_is_asked_for_when_both_do(task):
    with pytest.raises(UsageError, match=r"\+task.class_axis=1"):
        fit("run", f"task={task}", **pixels(8))
    for height, keys in ((8, ["+task.class_axis=1"]), (6, [])):
        given = pixels(height)
        result, (x, y) = fit(f"run{height}", f"task={task}", *keys, **given), given["val_data"].tensors
        assert result["val/loss"] == pytest.approx(F.cross_entropy(given["model"](x), y).item(), rel=1e-5)


@pytest.mark.parametrize("cause", ["overflow", "nothing to count"])
def test_a_skipped_update_changes_nothing(cause):
    data, model = toys.Points(8), Backboned()
    if cause == "overflow":
        data.x[0] = 1e6
    else:
        data.y[:] = -100
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(Exception, match="50 updates in a row"):
        fit("run", f"hardware.precision={'fp16' if cause == 'overflow' else 'fp32'}", model=model, train_data=data)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("data", [toys.Points(36), research.PointStream(size=36)])
def test_a_short_last_batch_takes_the_fewest_passes(data):
    model, sizes = Backboned(), []
    model.register_forward_pre_hook(lambda model, inputs: sizes.append(len(inputs[0])) if model.training else None)
    split = ["train.effective_batch_size=32", "train.batch_size=8", "train.drop_last=false", "train.max_steps=2"]
    fit("run", *split, model=model, train_data=data)
    assert sizes == [8, 8, 8, 8, 4]


class Sam(torch.optim.SGD):
    def step(self, closure=None):
        assert closure is not None
        return super().step(closure)


def test_an_optimizer_that_only_seems_to_do_without_a_closure_is_refused_up_front(capsys):
    assert command("optimizer=rmsprop", f"optimizer._target_={__name__}.Sam") == 2
    assert "Sam needs a closure" in capsys.readouterr().err and not list(Path().iterdir())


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


def unfreezing(model, batch, context):
    model[0].requires_grad_(context.step >= 2)
    return toys.plain_task(model, batch)


def freezing(model, batch, context):
    model[2].requires_grad_(context.step < 2)
    return toys.plain_task(model, batch)


def pausing(model, batch, context):
    model[0].requires_grad_(context.step >= 2)
    result = toys.plain_task(model, batch)
    model[0].requires_grad_(True)
    return result


class Freezing:
    def after_update(self, run):
        run.model[0].requires_grad_(run.step < 2 or not run.is_first_rank)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ([f"task._target_={__name__}.unfreezing"], "True on 0.weight in mid-run, but no optimizer"),
        ([f"task._target_={__name__}.freezing"], "False on 2.weight"),
        ([f"task._target_={__name__}.freezing", "hardware=fsdp_cpu"], "False on 2.weight"),
        ([f"hooks.a._target_={__name__}.Freezing", "hardware=ddp_cpu"], "hooks.a.after_update.*False on 0.weight"),
        ([f"hooks.a._target_={__name__}.Freezing", "hardware=fsdp_cpu"], "hooks.a.after_update.*False on 0.weight"),
    ],
)
def test_a_change_of_requires_grad_stops_the_run_with_the_cause(overrides, cause):
    with pytest.raises(RunError, match=cause):
        fit("run", "data=points", "model=small", "task=denoising", *overrides)
    assert summary("run")["step"] == 2


def test_a_layer_that_a_task_freezes_only_during_its_call_is_trained_as_asked():
    fit(
        "run", "data=points", "model=small", "task=denoising", f"task._target_={__name__}.pausing", "checkpoint.every=1"
    )
    first, second, third = (checkpoint("run", f"step_*0{step}.pt")["model"]["0.weight"] for step in (1, 2, 3))
    assert torch.equal(first, second) and not torch.equal(second, third)


@pytest.mark.parametrize("typed", ["train.batch_size=3", "train.grad_accum=7"])
@pytest.mark.parametrize("file", ["experiment/mine", "recipe/mine", "data/mine", "config"])
def test_an_effective_batch_that_any_file_states_stays(file, typed):
    start = "defaults: [trainer_defaults, _self_]" if file == "config" else "# @package _global_"
    data = "data: {train: {_target_: toys.Tokens}}" if file == "data/mine" else ""
    (path := Path(f"conf/{file}.yaml")).parent.mkdir(parents=True)
    path.write_text(f"{start}\ntrain: {{effective_batch_size: 21}}\n{data}")
    words = [*([] if file == "config" else [file.replace("/", "=")]), typed]
    composer = Composer("conf")
    assert resolve(composer.request(words))[0].train.effective_batch_size == 21
    assert resolve(Composer().request([typed]))[0].train.effective_batch_size is None


def test_a_binary_metric_on_two_outputs_is_refused_at_once_and_they_get_no_top_five():
    two = {"model": nn.Linear(5, 2), "train_data": [(torch.randn(5), n % 2) for n in range(16)]}
    two["val_data"] = two["train_data"]
    with pytest.raises(UsageError, match="task: multiclass, num_classes: 2"):
        fit("run", "task=classification", "eval.metrics.a={_target_:torchmetrics.AUROC,task:binary}", **two)
    assert [name for name in fit("run", "task=classification", **two) if "accuracy" in name] == ["val/accuracy"]


@pytest.mark.parametrize("model", [["model=gpt", "model.n_layer=100000000"], ["model=mlp", "model.depth=100000000"]])
def test_an_absurd_depth_is_refused(model):
    with pytest.raises(UsageError, match="to 4096"):
        fit("run", *model, "dry_run=true")
