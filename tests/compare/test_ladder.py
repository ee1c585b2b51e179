"""The ladder and its forecast, repeats over a key, and verdicts that must not mislead."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from helpers import TOY, command, summary
from scipy import stats

import trainer
from trainer.cli import train
from trainer.cli.report import main as report
from trainer.report import forecast, speedup

GPT = [
    "model=gpt",
    "model.n_layer=1",
    "model.n_embd=8",
    "model.n_head=1",
    "log.sample_tokens=0",
    "train.max_tokens=384",
]
LADDER = "hydra.sweeper.ladder=['model.n_embd=16 train.max_tokens=576','model.n_embd=24 train.max_tokens=768']"


def compare(*words):
    status = command(
        "-m", "hydra/sweeper=compare", "hydra.sweep.dir=out", "checkpoint.every=null", "eval.every=null", *words
    )
    return status, json.loads(path.read_text()) if (path := Path("out/verdict.json")).exists() else None


@pytest.mark.slow
def test_a_ladder_carries_each_candidate_forecasts_and_gives_the_command(capsys):
    words = [*GPT, "optimizer=adamw,gmuon", "hydra.sweeper.seeds=2", "hydra.sweeper.max_runs=18", LADDER]
    words.append("hydra.sweeper.forecast='model.n_embd=48 train.max_tokens=1536'")
    status, verdict = compare(*words)
    assert status == 0 and "with size: it goes from" in " ".join((out := capsys.readouterr().out).split())
    assert "To start the forecast run" in out and "ladder-chart" in Path("out/report.html").read_text()
    assert verdict["candidates"]["optimizer=gmuon"]["forecast"]["mean"] is None  # its loss falls ever faster
    candidate = verdict["candidates"]["optimizer=adamw"]
    rungs, target = candidate["rungs"], candidate["forecast"]
    assert [rung["overrides"][:1] for rung in rungs] == [[], ["model.n_embd=16"], ["model.n_embd=24"]]
    assert [rung["parameters"] for rung in rungs] == [12 * c * c + 25 * c for c in (8, 16, 24)]

    base = ["lr_scaling.base.model.n_embd=8", "lr_scaling.base.train.max_tokens=384", "optimizer=adamw", "seed=2"]
    keys = [*GPT[:-1], *rungs[2]["overrides"], *base, f"optimizer.lr={candidate['tuned']['optimizer.lr']}"]
    alone = trainer.fit([*TOY, *keys, "hydra.run.dir=alone"])
    assert (alone["val/loss"], alone["flops"]) == (rungs[2]["values"][1], rungs[2]["flops"])

    assert train([*TOY[:2], *target["overrides"], "hydra.run.dir=target"]) == 0
    line = np.polyfit(*np.log([(rung["flops"], rung["mean"]) for rung in rungs]).T, 1)
    assert target["mean"] == pytest.approx(np.exp(np.polyval(line, np.log(summary("target")["flops"]))))
    assert target["ci95"][0] < target["mean"] < target["ci95"][1]

    before = {path: path.stat().st_mtime_ns for path in Path("out").glob("*/metrics.jsonl")}
    assert compare(*words) == (0, verdict)
    assert before == {path: path.stat().st_mtime_ns for path in Path("out").glob("*/metrics.jsonl")}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["hydra.sweeper.ladder=['model.n_embd=16']", "hydra.sweeper.forecast='model.n_embd=32'"], "two or more rungs"),
        (["hydra.sweeper.ladder=['model.n_embd=16 data.val.size=5']"], "it changes data.val.size"),
        (["hydra.sweeper.ladder=['log.every=3']"], "no larger"),
        (["hydra.sweeper.ladder=['model.n_embd=17']"], "must be a multiple"),
        (["hydra.sweeper.ladder=['model.n_embd=16']", "optimizer=sgd"], "no rule for the width"),
        (["hydra.sweeper.ladder=['model.n_embd=16,32']"], "several values"),
        (["hydra.sweeper.ladder=['model.n_embd=32','model.n_embd=16']"], "from the smallest to the largest"),
        (["hydra.sweeper.ladder=['model.n_embd=16']", "hydra.sweeper.tune=[model.n_embd]"], "which is tuned"),
        (["data.train.seed=0,1"], "has other data than"),
        (["hydra.sweeper.over=data.train.seed"], "needs the values"),
    ],
)
def test_a_comparison_that_can_give_no_answer_is_refused_before_the_first_run(words, message, capsys):
    assert compare(*GPT, *words) == (2, None)
    assert message in capsys.readouterr().err and not list(Path().glob("out/*/config.yaml"))


@pytest.mark.parametrize("rungs", [3, 4, 6])
def test_the_interval_holds_a_real_run_nineteen_times_in_twenty(rungs):
    """Over laws with and without a floor, rungs that lie off them, and seeds."""
    generator, flops, hits, widths = np.random.default_rng(rungs), 1e12 * 3.0 ** np.arange(rungs), [], []
    for _ in range(100):
        floor, exponent, misfit = generator.uniform([0, 0.05, 0], [0.7, 0.3, 0.01])
        along = np.append(flops, 16 * flops[-1])
        means = (floor + (1 - floor) * (along / 1e12) ** -exponent) * (1 + misfit * generator.normal(size=rungs + 1))
        seeds = means[:, None] * (1 + 0.005 * generator.normal(size=(rungs + 1, 3)))
        low, high = forecast.interval(flops, seeds[:-1], along[-1])
        hits.append(low <= seeds[-1, 0] <= high)
        widths.append(high / low - 1)
    assert np.mean(hits) >= 0.92 and np.median(widths) < 0.3


def test_five_rungs_find_the_floor():
    flops = 1e12 * 4.0 ** np.arange(5)
    law = forecast.fit_law(flops, 1.2 + 300 * flops**-0.2)
    assert (law.floor, law.exponent, law(1e18)) == pytest.approx((1.2, 0.2, 1.2 + 300 * 1e18**-0.2), rel=1e-3)


def test_a_speed_ups_interval_is_that_of_the_paired_gap_on_the_baselines_curve():
    def setting(updates, values):
        return SimpleNamespace(updates=updates, seeds=dict(enumerate(values)), mean=np.mean(values))

    offsets, gains = np.array([0.0, 0.3, -0.2]), np.array([0.01, 0.03, 0.02])
    baseline = [setting(updates, 3 - 0.2 * np.log(updates) + offsets) for updates in (50, 100, 200)]
    own = setting(100, 3 - 0.2 * np.log(100) + offsets - gains)
    expected = np.exp(np.array(stats.ttest_1samp(gains, 0).confidence_interval()) / 0.2)
    assert speedup.interval(baseline, [own], own, 1) == pytest.approx(expected, rel=2e-3)
    noisy = setting(100, 3 - 0.2 * np.log(100) + offsets - 5 * gains)
    low, high = speedup.interval(baseline, [noisy], noisy, 1)
    assert low < 1 and np.isnan(high)


def test_a_momentum_moves_by_factors_of_its_distance_from_one():
    compare(
        "optimizer=gmuon",
        "hydra.sweeper.tune=[optimizer.momentum]",
        "hydra.sweeper.seeds=1",
        "hydra.sweeper.max_runs=4",
    )
    tried = {yaml.safe_load(path.read_text())["optimizer"]["momentum"] for path in Path("out").glob("*/config.yaml")}
    assert tried == {0.9, 0.95, 0.975}


@pytest.mark.slow
def test_more_data_wins_only_on_request():
    words = ["train.effective_batch_size=2,16", "hydra.sweeper.tune=[]", "optimizer.lr=0.02"]
    verdict = compare(*words)[1]
    assert verdict["winner"] is None and "8 times as much data" in verdict["headline"]
    assert any(caution.startswith("Unequal data") for caution in verdict["cautions"])
    assert compare(*words, "hydra.sweeper.allow_unequal_data=true")[1]["winner"] == "train.effective_batch_size=16"


@pytest.mark.slow
def test_folds_are_repeats_that_are_paired_between_candidates(capsys):
    words = ["optimizer.lr=0.001,0.03", "data.train.seed=3,4,5"]
    verdict = compare(*words, "hydra.sweeper.tune=[]", "hydra.sweeper.seeds=1", "hydra.sweeper.over=data.train.seed")[1]
    slow, fast = (candidate["values"] for candidate in verdict["candidates"].values())
    assert slow[1] == trainer.fit([*TOY, "optimizer.lr=0.001", "data.train.seed=4", "seed=1"])["val/loss"]
    interval = stats.ttest_rel(slow, fast).confidence_interval()
    assert verdict["candidates"]["optimizer.lr=0.001"]["gap_ci95"] == pytest.approx(interval)
    assert verdict["winner"] == "optimizer.lr=0.03" and verdict["cautions"] == []

    assert command("-m", *words, "seed=1", "hydra.sweep.dir=grid") == 0
    capsys.readouterr()
    assert report(["grid", "--over", "data.train.seed"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert f"{np.mean(fast):.4f}" in out and "over 3 values of data.train.seed" in out and "not comparable" not in out


def test_a_rung_with_a_larger_batch_names_the_bases_length():
    words = [word for word in GPT if not word.startswith("train.max_")]
    rung = "hydra.sweeper.ladder=['train.effective_batch_size=32']"
    assert compare(*words, "hydra.sweeper.tune=[]", "hydra.sweeper.seeds=1", "optimizer.lr=0.01", rung)[0] == 0
    (folder,) = Path("out").glob("*rung*")
    assert summary(folder)["lr"] == pytest.approx(0.01 * 4**0.5 * 4**-0.3)
