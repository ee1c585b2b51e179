"""Run folders that commit 7943b0c wrote resume, export and are reported, through public names alone."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import TESTS
from test_release import NOT_REPEATABLE, assert_holds, flat, lines, summary
from test_release_02b9973 import assert_exports

from trainer.cli import train
from trainer.cli.report import main as report

RELEASE = TESTS / "fixtures" / "release_7943b0c"
EXPECTED = RELEASE / "expected"
RUNS = ["base", "ramps", "whole_batch", "shards", "branch", "mirrored", "image_folder", "chat", "text"]


@pytest.fixture(autouse=True)
def _stored_files(_in_an_empty_directory):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


def assert_ends_as_the_unbroken_run(folder, expected):
    for found, released in [*zip(lines(folder), lines(expected), strict=True), (summary(folder), summary(expected))]:
        repeatable = {k: v for k, v in flat(released).items() if not k.startswith((*NOT_REPEATABLE, "stretches"))}
        assert_holds(flat(found), repeatable, 1e-3)
    assert_exports(folder, expected, 1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_resumes_to_the_end_of_the_unbroken_one_and_keeps_its_settings(name):
    folder = Path("runs", name)
    stored = flat(yaml.safe_load((folder / "config.yaml").read_text()))
    assert summary(folder)["status"] == "stopped"
    assert train([f"resume={folder}"]) == 0
    assert_ends_as_the_unbroken_run(folder, EXPECTED / name)
    del stored["resume"]
    assert_holds(flat(yaml.safe_load((folder / "config.yaml").read_text())), stored)


def test_a_lost_run_comes_back_from_its_mirror():
    shutil.rmtree("runs/mirrored")
    assert train([f"resume=file://{Path('runs/mirrored_mirror').absolute()}", "hydra.run.dir=again"]) == 0
    assert_ends_as_the_unbroken_run(Path("again"), EXPECTED / "mirrored")
    assert_exports("runs/mirrored_mirror", EXPECTED / "mirrored", 1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_exports_what_the_release_exported(name):
    assert_exports(f"runs/{name}", EXPECTED / name / "stopped", 0)


def test_a_ladder_keeps_its_runs_and_comes_to_the_same_forecast():
    from fixtures.release_7943b0c.record import LADDER

    done = Path("runs/ladder/lr_0.04_rung_13b385e5_seed_2/metrics.jsonl")
    before = done.read_bytes()
    assert train([*LADDER, "hydra.sweep.dir=runs/ladder"]) == 0
    assert done.read_bytes() == before
    (found,), (released,) = (
        json.loads((folder / "verdict.json").read_text())["candidates"].values()
        for folder in (done.parents[1], EXPECTED)
    )
    assert found["tuned"] == released["tuned"]
    for rung, released_rung in zip(found["rungs"], released["rungs"], strict=True):
        assert rung["values"] == pytest.approx(released_rung["values"], rel=1e-3)
    assert found["forecast"]["mean"] == pytest.approx(released["forecast"]["mean"], rel=1e-3)


def test_the_runs_are_reported():
    assert report([f"runs/{name}" for name in RUNS]) == 0
    rows = list(csv.DictReader(Path("report.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert {row["runs"]: float(row["updates"]) for row in rows} == {n: summary(f"runs/{n}")["step"] for n in RUNS}
    assert report(["runs/ladder", "--out", "ladder.html"]) == 0
    assert "lr_0.04_seed_1" in Path("ladder.html").read_text()
