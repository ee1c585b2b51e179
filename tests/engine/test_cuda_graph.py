"""Replayed updates give the plain run bit for bit, and what a replay would freeze is found."""

import itertools
import random

import numpy as np
import pytest
import torch
from features import COMMON, FEATURES, GPT
from helpers import POINTS, assert_same_run, checkpoint, command, fit, hook, summary
from torch import nn
from torch.utils.data import TensorDataset

import trainer
import trainer.tasks
from trainer.engine.update import Updater

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = ["hardware=gpu", "hardware.deterministic=true", "train.max_steps=14", "train.ema_decay=0.8"]
DROPOUT_GPT = [*GPT, "model.dropout=0.2", "hardware.precision=bf16"]
PICTURES = [*POINTS[:1], "task=classification", "model=convnet", "model.channels=[4]", "model.dropout=0.2"]
PICTURES += ["data.train._target_=data_parts.Pictures", "data.val._target_=data_parts.Pictures"]


@pytest.fixture
def graphs(monkeypatch):
    """For each replay, the number of its graph."""
    replays, numbers = [], itertools.count()

    class Counted(torch.cuda.CUDAGraph):
        number = None

        def replay(self):
            self.number = next(numbers) if self.number is None else self.number
            replays.append(self.number)
            super().replay()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Counted)
    return replays


def assert_replays_the_plain_run(graphs, *overrides, setting="auto"):
    fit("plain", *GPU, *overrides, "hardware.cuda_graph=false")
    assert graphs == []
    fit("replayed", *GPU, *overrides, f"hardware.cuda_graph={setting}")
    assert_same_run("plain", "replayed")


class Shrink:
    def after_update(self, run):
        run.model.head.weight.mul_(0.99)


class Rebind:
    def after_update(self, run):
        if run.step == 6:
            run.model.head.weight.data = run.model.head.weight * 0.5


class Retune:
    def __init__(self, last=6):
        self.last = last

    def after_update(self, run):
        if 6 <= run.step <= self.last:
            run.task.label_smoothing = run.step / 100
            run.model.blocks[0].dropout.p = 0.4


CASES = {
    **{name: [*DROPOUT_GPT, f"optimizer={name}"] for name in ("adamw", "sgd", "gmuon", "normuon", "muon")},
    "cautious decay": [*GPT, "optimizer=gmuon", "optimizer.cautious_decay=true", "optimizer.weight_decay=0.1"],
    "16-bit momentum": [*GPT, "optimizer.momentum_dtype=bf16"],
    "a scheduler of torch": [*GPT, "scheduler=onecycle"],
    "plateau": [*GPT, "scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.9"],
    "BatchNorm": PICTURES,
    "mixed images": [*PICTURES, "data.mix_images={mixup_alpha:0.8}"],
    "a large vocabulary": [
        *FEATURES["token shards, masked documents, grouped queries and z-loss"],
        "data.vocab_size=4096",
        "task.label_smoothing=0.1",
    ],
    "ramps of the task and the EMA": [
        *DROPOUT_GPT,
        "ramps.z={key:task.z_loss,to:0.1}",
        "ramps.smooth={key:task.label_smoothing,to:0.3}",
        "ramps.ema={key:train.ema_decay,to:1}",
    ],
    "a hook that changes weights": [*DROPOUT_GPT, f"hooks.shrink._target_={__name__}.Shrink"],
}


@pytest.mark.parametrize("case", CASES)
def test_shipped_parts_replay_whole_updates_by_default(case, graphs, monkeypatch):
    steps, step = [], Updater.step
    monkeypatch.setattr(Updater, "step", lambda *arguments: steps.extend(graphs[-1:]) or step(*arguments))
    assert_replays_the_plain_run(graphs, *CASES[case])
    assert graphs == [0] * 11
    assert steps == []


@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer=schedule_free"],
        ["optimizer=soap"],
        ["optimizer=rmsprop"],
        ["+optimizer.fused=false"],
        ["ramps.decay={key:optimizer.weight_decay,to:0.5}"],
        ["scheduler=onecycle", "scheduler.cycle_momentum=true"],
        ["hardware.precision=fp16", "hardware.loss_scale=8"],
        ["train.skip_spikes=1"],
        ["log.diagnostics=true", "optimizer=gmuon"],
    ],
    ids=" ".join,
)
def test_a_step_that_needs_the_host_follows_the_replayed_passes(overrides, graphs):
    if overrides[0] in ("optimizer=schedule_free", "optimizer=soap"):
        pytest.importorskip("schedulefree" if "free" in overrides[0] else "pytorch_optimizer")
    assert_replays_the_plain_run(graphs, *DROPOUT_GPT, *overrides)
    assert graphs == [0] * 11


@pytest.mark.parametrize(
    "overrides",
    [
        [f"hooks.h._target_={__name__}.Rebind"],
        [f"hooks.h._target_={__name__}.Retune"],
        ["param_groups.rules=[{match:'head.*',start_step:6}]"],
        ["ramps.beta={key:optimizer.betas.0,to:0.5,start_step:6}"],
    ],
    ids=["a new tensor", "new numbers", "a late layer", "a late ramp"],
)
def test_a_change_between_updates_is_captured_anew(overrides, graphs):
    assert_replays_the_plain_run(graphs, *DROPOUT_GPT, *overrides)
    assert set(graphs) == {0, 1}


def test_a_number_that_a_hook_keeps_changing_is_named(graphs, capsys):
    assert_replays_the_plain_run(graphs, *DROPOUT_GPT, f"hooks.h={{_target_:{__name__}.Retune,last:99}}")
    assert graphs == [0] * 3
    assert capsys.readouterr().out.count("while task.label_smoothing changes in every update") == 1


def test_a_batch_of_another_shape_is_run_plainly(graphs):
    assert_replays_the_plain_run(graphs, *PICTURES, "data.train.size=20", "train.drop_last=false")
    assert graphs == [0] * 7  # of ten whole batches


def test_a_resumed_run_replays_to_the_same_weights(graphs):
    fit("plain", *GPU, *DROPOUT_GPT, "optimizer=muon", "hardware.cuda_graph=false")
    command("hydra.run.dir=broken", *GPU, *DROPOUT_GPT, "optimizer=muon", hook("stop", "At", step=5, action="SIGTERM"))
    trainer.fit(["resume=broken"])
    assert_same_run("plain", "broken")
    assert graphs == [0] * 3 + [1] * 5


REFUSED = {
    "muon and a task's own weights": "the host waits",
    "sample weights, and any number of rows a sample": "the host waits",
    "context noise and hooks": "reads context.step",
    "a stream with context noise": "reads context.step",
    "a loss over the whole batch": "draws from the GPU's generator",
}


@pytest.mark.parametrize("feature", FEATURES)
def test_every_feature_gives_the_plain_run_or_is_refused_by_name(feature, graphs):
    overrides = [*COMMON, *FEATURES[feature], "train.drop_last=true", "hardware=gpu", "hardware.deterministic=true"]
    fit("plain", *overrides, "hardware.cuda_graph=false")
    if feature in REFUSED:
        with pytest.raises(trainer.UsageError, match=REFUSED[feature]):
            fit("replayed", *overrides, "hardware.cuda_graph=true")
    else:
        fit("replayed", *overrides, "hardware.cuda_graph=true")
        assert_same_run("plain", "replayed")


class Net(nn.Module):
    def __init__(self, momentum=0.1):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, momentum=momentum), nn.Linear(8, 4))

    def forward(self, x):
        return self.layers(x)


def own_run(folder, task, *overrides, model=None):
    data = TensorDataset(*torch.randn(2, 64, 4, generator=torch.Generator().manual_seed(0)))
    words = ["hardware=gpu", "hardware.deterministic=true", "train.max_steps=10", "train.effective_batch_size=8"]
    words += ["wandb.mode=disabled", "log.every=1", f"hydra.run.dir={folder}"]
    trainer.fit([*words, *overrides], model=model or Net(), task=task, train_data=data, val_data=data)


def squares(model, batch):
    return (model(batch[0]) - batch[1]).square().sum()


def noisy(model, batch, context):
    return squares(model, [batch[0] + context.randn(4) + torch.randn_like(batch[0]), batch[1]]), len(batch[0]), {}


def masked(model, batch):
    """Some batches have nothing to count."""
    counted = batch[1][:, 0] > 1.2
    return ((model(batch[0]) - batch[1]).square().sum(1) * counted).sum(), counted.sum(), {}


@pytest.mark.parametrize("task", [noisy, masked])
def test_own_code_is_replayed_on_request(task, graphs, capsys):
    own_run("plain", task)
    assert graphs == []
    assert "set hardware.cuda_graph=true, as Net is not capturable" in capsys.readouterr().out
    own_run("replayed", task, "hardware.cuda_graph=true")
    assert_same_run("plain", "replayed")
    assert len(graphs) >= 3
    assert (summary("replayed")["skipped_updates"] > 0) == (task is masked)


class Contrastive(trainer.tasks.WholeBatch):
    capturable, temperature = True, 0.5

    def encode(self, model, batch, context):
        return {"a": nn.functional.dropout(model(batch[0] + context.randn(4)), 0.1), "b": batch[1]}

    def loss(self, model, rows, context):
        logits = (rows["a"] + context.randn(4)) @ rows["b"].T / (1 - self.temperature)
        return -logits.log_softmax(1).diagonal().sum(), len(logits), {}


def test_a_declared_loss_over_the_whole_batch_replays_with_its_ramp(graphs):
    for folder, setting in (("plain", "false"), ("replayed", "auto")):
        words = ["ramps.t={key:task.temperature,to:0.9}", f"hardware.cuda_graph={setting}"]
        own_run(folder, Contrastive(), *words, model=Promised())
    assert_same_run("plain", "replayed")
    assert graphs == [0] * 6


class Promised(Net):
    capturable = True


class Overridden(Promised):
    def forward(self, x):
        return super().forward(x).tanh()


def with_hook(model):
    model.layers[0].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "is_replayed"),
    [(Promised, True), (lambda: Net().layers, True), (Overridden, False), (lambda: with_hook(Promised()), False)],
    ids=["declared", "torch's layers", "a subclass", "a forward hook"],
)
def test_auto_takes_only_what_is_declared(make, is_replayed, graphs):
    own_run("run", trainer.tasks.Regression(), model=make())
    assert bool(graphs) == is_replayed


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        return squares(model, batch) * (self.calls < 1000), len(batch[0]), {}


class OwnGenerator:
    def __init__(self):
        self.draws = np.random.default_rng(0)

    def __call__(self, model, batch):
        return squares(model, batch) * (self.draws.random() < 2), len(batch[0]), {}


def scaled_by(factor):
    def task(model, batch, context):
        loss = squares(model, batch)
        return loss * (factor(loss, context) if context.training else 1), len(batch[0]), {}

    return task


def recording(seen):
    def task(model, batch):
        seen.append(len(batch[0]))
        return squares(model, batch), len(batch[0]), {}

    return task


CLOCK = itertools.count(1)
FROZEN = {
    r"waits for the GPU \(.*test_cuda_graph.py, line": scaled_by(lambda loss, _: loss.item() > -1),
    "draws from Python's random": scaled_by(lambda *_: random.random() < 2),
    "draws from NumPy's global": scaled_by(lambda *_: np.random.rand() < 2),
    "draws from torch's generator on the CPU": scaled_by(lambda *_: bool(torch.rand(()) < 2)),
    "reads context.step": scaled_by(lambda _, context: context.step < 1000),
    "gives other numbers to mul": scaled_by(lambda *_: 1 / next(CLOCK)),
    "task.calls changes": Counting(),
    "task.draws changes": OwnGenerator(),
    "seen changes": recording([]),
}


@pytest.mark.parametrize("cause", FROZEN)
def test_true_refuses_by_name_what_a_replay_would_freeze(cause, graphs):
    with pytest.raises(trainer.UsageError, match=cause):
        own_run("run", FROZEN[cause], "hardware.cuda_graph=true")
    assert graphs == []


def test_a_broken_promise_costs_only_speed(graphs, capsys):
    for folder, setting in (("plain", "false"), ("auto", "auto")):
        own_run(folder, trainer.tasks.Regression(), f"hardware.cuda_graph={setting}", model=Promised(momentum=None))
    assert_same_run("plain", "auto")
    assert graphs == []
    assert capsys.readouterr().out.count("not replayed as a CUDA graph, since the host waits") == 1


def test_the_readmes_command_replays_to_the_plain_weights(graphs):
    words = ["optimizer=gmuon", "scheduler=cosine", "train.max_steps=6", "train.effective_batch_size=4"]
    words += ["hardware.deterministic=true", "eval.max_samples=4", "log.sample_tokens=0", "wandb.mode=disabled"]
    trainer.fit([*words, "hydra.run.dir=replayed"])
    trainer.fit([*words, "hydra.run.dir=plain", "hardware.cuda_graph=false"])
    torch.testing.assert_close(checkpoint("replayed")["model"], checkpoint("plain")["model"], rtol=0, atol=0)
    assert graphs == [0] * 3
