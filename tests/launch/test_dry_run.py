"""A dry run starts nothing, and its figures are those of the real thing."""

import re
import subprocess
from pathlib import Path

import pytest
from helpers import command, fit

from trainer.models.gpt import GPT

LARGE = ["model=gpt", "model.n_layer=32", "model.n_embd=4096", "model.n_head=32", "model.vocab_size=50304"]
LARGE += ["data=python_source", "data.block_size=2048", "train.effective_batch_size=512", "train.batch_size=2"]
LARGE += ["train.max_tokens=1e11", "hardware.precision=bf16", "hardware=fsdp", "hardware.processes=64"]
UNITS = {"kB": 1e3, "MB": 1e6, "GB": 1e9}


@pytest.fixture
def plan(monkeypatch, capsys):
    def run(*overrides):
        with monkeypatch.context() as patch:
            patch.delattr("trainer.launch.spawn.start_rank")
            patch.delattr(subprocess, "Popen")
            assert command(*overrides, "dry_run=true") == 0
        assert not list(Path().iterdir())
        return capsys.readouterr().out

    return run


def size(pattern, text):
    number, unit = re.search(pattern.replace("SIZE", r"([\d.]+) (.B)"), text).groups()
    return float(number) * UNITS[unit]


@pytest.mark.parametrize("hardware", ["ddp", "fsdp", "fsdp_cpu", "multinode", "slurm"])
def test_any_hardware_is_planned_in_this_process(plan, hardware):
    nodes = ["hydra.launcher.nodes=8", "hardware.processes=8"] if hardware == "slurm" else ["hardware.processes=64"]
    shown = plan(f"hardware={hardware}", *nodes, "train.effective_batch_size=128", "data.train.size=200")
    assert "2 per micro-batch × 64 ranks" in shown


def test_a_large_plan_has_the_textbooks_figures(plan):
    shown, weights = plan(*LARGE), 12 * 32 * 4096**2 + 50304 * 4096
    flops = 1e11 * (6 * weights + 12 * 32 * 4096 * 2048)
    assert float(re.search(r"([\d.e+]+) FLOPs", shown)[1]) == pytest.approx(flops, rel=0.01)
    days = float(re.search(r"([\d.]+) days on 64 × H100 at 40% MFU", shown)[1])
    assert days == pytest.approx(flops / (64 * 989e12 * 0.4) / 86400, abs=0.06)
    assert size("memory +SIZE a rank", shown) == pytest.approx(16 * (weights + 50304 * 4096) / 64, rel=0.01)
    # 34 bytes for each token, channel and layer with fused attention (arXiv 2205.05198). Autocast keeps some in fp32.
    activations = size("about SIZE of activations", shown)
    assert 1 < activations / (34 * 2 * 2048 * 4096 * 32) < 1.4
    assert size("about SIZE of activations", plan(*LARGE, "hardware.recompute=true")) < activations / 5


def test_the_checkpoints_size_is_that_of_the_file(plan):
    words = ["model=gpt", "optimizer=gmuon", "train.ema_decay=0.9", "train.max_steps=1", "log.sample_tokens=0"]
    planned = size("checkpoint +SIZE each", plan(*words))
    fit("run", *words)
    assert planned == pytest.approx(Path("run/checkpoints/step_00000001.pt").stat().st_size, rel=0.02)


def test_long_windows_are_planned_without_passes_over_them(plan, monkeypatch):
    lengths, forward = [], GPT.hidden_states

    def noting(self, tokens, *rest):
        lengths.extend([] if tokens.is_meta else tokens.shape[1:])
        return forward(self, tokens, *rest)

    monkeypatch.setattr(GPT, "hidden_states", noting)
    sizes = ["model.n_layer=2", "model.n_embd=512", "model.n_head=32", "data.block_size=4096"]
    base = ["lr_scaling.base.model.n_embd=16", "lr_scaling.base.model.n_head=1"]
    assert "Coordinate check, 3 updates" in plan("model=gpt", "data=python_source", *sizes, *base)
    assert max(lengths) == 64
