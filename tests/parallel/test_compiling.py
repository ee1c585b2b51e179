"""Compiled blocks give the plain run, cost the same at any depth, and never fall back in silence."""

import json
import random
from pathlib import Path

import pytest
import torch
import yaml
from features import GPT
from helpers import assert_close_runs, fit, summary
from torch import nn
from torch.utils.data import TensorDataset

import trainer
from trainer.models import gpt
from trainer.parallel.strategy import Strategy
from trainer.plan.speed import UpdateTime

ON = "hardware.compile=true"
SHORT = ["train.max_steps=3", "eval.every=null", "log.sample_tokens=0"]


class Backend:
    """Stands in for Inductor, and counts."""

    def __init__(self, change=lambda output: output):
        self.graphs, self.calls, self._change = [], 0, change

    def __call__(self, graph, inputs):
        self.graphs.append(graph)

        def call(*arguments):
            self.calls += 1
            return [self._change(output) for output in graph(*arguments)]

        return call

    def fit(self, *arguments, **objects):
        with torch.compiler.set_stance(force_backend=self):
            return fit(*arguments, **objects)


def stored_setting(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())["hardware"]["compile"]


@pytest.fixture
def as_on_cuda(monkeypatch):
    monkeypatch.setattr(Strategy, "is_on_cuda", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr("trainer.build.speed.graph_obstacle", lambda *_: "it is on a CPU")


def test_the_compiler_sees_as_many_operations_at_48_layers_as_at_2():
    operations = []
    for layers in (2, 48):
        (backend := Backend()).fit(f"run{layers}", *GPT, *SHORT, f"model.n_layer={layers}", ON)
        assert backend.calls == 4 * layers  # the check, and three updates
        operations.append(sum(len(graph.graph.nodes) for graph in backend.graphs))
    assert operations[0] == operations[1] > 0


def test_every_block_of_a_resnet_runs_compiled():
    images = TensorDataset(torch.randn(8, 3, 8, 8), torch.arange(8) % 3)
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(c, c + 1, 1), nn.BatchNorm2d(c + 1)) for c in range(3, 15)))
    model.extend([nn.Flatten(), nn.Linear(15 * 64, 3)])
    words = ["task=classification", "hardware.recompute=true", *SHORT, ON]
    (backend := Backend()).fit("run", *words, model=model, train_data=images)
    assert (len(backend.graphs), backend.calls) == (12, 2 * 4 * 12)
    assert "forward" not in vars(model[0])


@pytest.mark.parametrize("pack", ["false", "true"])
def test_rows_of_many_lengths_compile_a_few_times(pack):
    draws = random.Random(0)
    rows = ({"prompt": "q" * 10, "completion": "a" * draws.randint(20, 100)} for _ in range(100))
    Path("chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("book.txt").write_text("some plain words to read\n" * 100)
    words = ["data=mixture", *GPT, f"data.pack={pack}", "train.effective_batch_size=4", "log.sample_tokens=0", ON]
    for name, (option, path) in {"a": ("chat", "chat.jsonl"), "b": ("text", "book.txt")}.items():
        source = f"data.sources.{name}"
        words += [f"data@{source}.dataset={option}", f"{source}.dataset.path={path}", f"{source}.weight=1"]
    counts = []
    for steps in (30, 60):
        (backend := Backend()).fit(f"run{steps}", *words, f"train.max_steps={steps}")
        counts.append((len(backend.graphs), backend.calls / (steps + 1)))
    assert counts[0] == counts[1]
    assert counts[0][0] <= 2 * counts[0][1]  # each piece of the block, twice at most


class Restless(nn.Linear):
    """Each call has another constant."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) + self.calls % 1


def regression(model):
    return {"model": model, "train_data": TensorDataset(torch.randn(16, 4), torch.randn(16, 4))}


def test_the_limit_of_recompilations_is_said_once(capsys):
    Backend().fit("run", "task=regression", "train.max_steps=30", ON, **regression(Restless(4, 4)))
    assert capsys.readouterr().out.count("Some blocks now run uncompiled, since the limit of 20") == 1


def penalised(model, batch):
    with torch.enable_grad():
        outputs = model(inputs := batch[0].detach().requires_grad_())
        (slopes,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
        return outputs.square().sum() + (slopes - 1).square().sum(), len(inputs), {}


def two_layers():
    torch.manual_seed(0)
    return regression(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)))


def test_true_is_refused_before_a_folder_is_made_if_compiling_fails():
    with torch.compiler.set_stance(force_backend="aot_eager"), pytest.raises(trainer.UsageError, match="double back"):
        fit("run", ON, task=penalised, **two_layers())
    assert not Path("run").exists()


def wrong_gradient(output):
    return output * 1.2 - 0.2 * output.detach()


@pytest.mark.parametrize(("change", "what"), [(lambda output: output + 1, ""), (wrong_gradient, "the gradient of")])
def test_true_is_refused_if_the_compiled_code_differs(change, what):
    with pytest.raises(trainer.UsageError, match=f"compiled, {what}.* differs from the plain one"):
        Backend(change).fit("run", "task=regression", ON, **two_layers())


@pytest.mark.usefixtures("as_on_cuda")
def test_auto_goes_on_uncompiled_and_says_why(monkeypatch, capsys):
    monkeypatch.setattr(UpdateTime, "repays_compiling", lambda *_: True)
    Backend(wrong_gradient).fit("auto", "task=regression", **two_layers())
    assert "the model runs uncompiled, since compiled, the gradient of" in capsys.readouterr().out
    fit("plain", "task=regression", "hardware.compile=false", **two_layers())
    assert summary("auto")["train/loss"] == summary("plain")["train/loss"]
    assert stored_setting("auto") is False


@pytest.mark.usefixtures("as_on_cuda")
@pytest.mark.parametrize(("steps", "is_compiled"), [(1000, False), (1_000_000, True)])
def test_auto_follows_the_planned_length_and_the_run_keeps_the_choice(steps, is_compiled):
    (backend := Backend()).fit("run", *GPT, f"train.max_steps={steps}", "train.time_limit=1e-6")
    assert stored_setting("run") is is_compiled
    with torch.compiler.set_stance(force_backend=backend):
        trainer.fit(["resume=run", f"train.max_steps={1_001_000 - steps}", "train.time_limit=1e-6"])
    assert stored_setting("run") is is_compiled
    assert bool(backend.calls) == is_compiled


def test_auto_leaves_a_cpu_uncompiled_and_a_dry_run_plans_for_a_gpu(capsys):
    fit("run", *GPT, "train.max_steps=1000000", "train.time_limit=1e-6")
    assert stored_setting("run") is False
    assert "compiled" not in capsys.readouterr().out
    fit("plan", *GPT, "train.max_steps=1000000", "hardware=gpu", "dry_run=true")
    assert "compiled blocks.0, updates replayed as a CUDA graph" in capsys.readouterr().out


def test_three_minutes_repay_compiling():
    gpt_2 = UpdateTime.of(flops=65_536 * 8.5e8, flops_per_second=0.4 * 989e12, passes=4, tensors=75)  # 0.14 s
    assert (gpt_2.repays_compiling(1200), gpt_2.repays_compiling(1400)) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        [*GPT, "model.n_layer=2", "model.dropout=0.3", "hardware.recompute=true"],
        [*GPT, "model.vocab_size=4096", "task.label_smoothing=0.1", "ramps.z={key:task.z_loss,to:0.1}"],
        ["data=masks", "model=tiny_resnet", "task=segmentation", "optimizer=sgd", "optimizer.lr=0.02"],
    ],
    ids=["dropout", "the chunked loss", "BatchNorm"],
)
def test_inductor_gives_the_plain_run(overrides, capsys):
    fit("plain", *overrides)
    fit("compiled", *overrides, ON)
    assert_close_runs("plain", "compiled")
    assert "uncompiled" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_model_that_magnifies_rounding_is_not_refused():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(30)]
    data = TensorDataset(torch.randn(16, 32), torch.randn(16, 32))
    words = ["task=regression", "hardware.precision=bf16", *SHORT, ON]
    assert fit("run", *words, model=nn.Sequential(*blocks), train_data=data)["status"] == "finished"


def test_flex_attention_sees_what_the_dense_mask_shows():
    positions = torch.cat([torch.arange(length) for length in (3, 130, 67, 1, 199)]).view(2, 200)
    q, (k, v) = torch.randn(2, 4, 200, 16), torch.randn(2, 2, 2, 200, 16)
    with pytest.warns(UserWarning, match="without torch.compile"):
        found = gpt._attend(q, k, v, 0.3, gpt._block_mask(positions))
    torch.testing.assert_close(found, gpt._attend(q, k, v, 0.3, gpt._dense_mask(positions)))
