"""Run folders that commit 02b9973 wrote resume, export and are reported, through public names alone."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import TESTS
from safetensors.torch import load_file
from test_release import NOT_REPEATABLE, assert_holds, flat, lines, summary

import trainer
from trainer.cli import train
from trainer.cli.export import main as export
from trainer.cli.report import main as report

RELEASE = TESTS / "fixtures" / "release_02b9973"
EXPECTED = RELEASE / "expected"
RUNS = ["sharded", "phases_and_hook", "lora", "mixture", "stream", "images"]


@pytest.fixture(autouse=True)
def _stored_files(_in_an_empty_directory):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


def assert_exports(source, expected, tolerance):
    for file in expected.glob("*.safetensors"):
        assert export([str(source), file.name, *(["--ema"] if file.stem == "ema" else [])]) == 0
        torch.testing.assert_close(load_file(file.name), load_file(file), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("name", "overrides"), [*((name, []) for name in RUNS), ("sharded", ["hardware=cpu"])])
def test_a_stopped_run_resumes_to_the_end_of_the_unbroken_one(name, overrides):
    folder, expected = Path("runs", name), EXPECTED / name
    assert summary(folder)["status"] == "stopped"
    assert train([f"resume={folder}", *overrides]) == 0
    loose = (*NOT_REPEATABLE, *(["world_size"] if overrides else []))
    if name == "phases_and_hook":  # an evaluation now comes after its step's after_update, and so counts one norm more
        last = load_file(expected / "model.safetensors")["head.weight"].norm().item()
        assert summary(folder)["val/norms"] == pytest.approx(summary(expected)["val/norms"] + last, rel=1e-3)
        loose += ("val/norms", "best.val/norms")
    for found, released in [*zip(lines(folder), lines(expected), strict=True), (summary(folder), summary(expected))]:
        assert_holds(flat(found), {k: v for k, v in flat(released).items() if not k.startswith(loose)}, 1e-3)
    assert_exports(folder, expected, 1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_exports_and_loads_what_the_release_exported(name):
    assert_exports(f"runs/{name}", EXPECTED / name / "stopped", 0)
    loaded = dict(trainer.load(f"runs/{name}").state_dict())
    torch.testing.assert_close(loaded, load_file(EXPECTED / name / "stopped/model.safetensors"), rtol=0, atol=0)


def test_adapters_export_for_transformers():
    from transformers import AutoModelForCausalLM

    assert export(["runs/lora", "tuned", "--hf"]) == 0
    tokens = torch.arange(12)[None]
    merged, adapted = AutoModelForCausalLM.from_pretrained("tuned"), trainer.load("runs/lora")
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, rtol=0, atol=1e-4)


def test_a_comparison_keeps_its_runs_and_comes_to_the_same_verdict():
    done = Path("runs/comparison/sgd_lr_0.1_seed_0/metrics.jsonl")
    before = done.read_bytes()
    command = "--config-dir conf -m experiment=small hydra/sweeper=compare optimizer=sgd,adamw hydra.sweeper.seeds=2"
    command += " hydra.sweeper.max_runs=8 train.max_steps=4 hydra.sweep.dir=runs/comparison"
    assert train(command.split()) == 0
    assert done.read_bytes() == before
    found, released = (json.loads((folder / "verdict.json").read_text()) for folder in (done.parents[1], EXPECTED))
    assert found["winner"] == released["winner"]
    for name, candidate in released["candidates"].items():
        assert found["candidates"][name]["tuned"] == candidate["tuned"]
        assert found["candidates"][name]["values"] == pytest.approx(candidate["values"], rel=1e-3)


def test_the_runs_are_reported():
    assert report([f"runs/{name}" for name in RUNS]) == 0
    rows = list(csv.DictReader(Path("report.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert {row["runs"]: float(row["updates"]) for row in rows} == {n: summary(f"runs/{n}")["step"] for n in RUNS}
    assert report(["runs/comparison", "--out", "comparison.html"]) == 0
    assert "sgd_lr_0.05_seed_1" in Path("comparison.html").read_text()
