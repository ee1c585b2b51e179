"""Nothing that release 0.1 (commit a7197d0) offered may break. Its own code wrote fixtures/release_0_1.

These tests use only what a user can: the public names, the commands, and the files of a run.
"""

import csv
import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import released_code
import torch
import yaml
from helpers import ROOT, TESTS
from hydra.utils import get_object
from safetensors.torch import load_file

import trainer
from trainer.cli import train
from trainer.cli.export import main as export
from trainer.cli.report import main as report

RELEASE = TESTS / "fixtures" / "release_0_1"
EXPECTED = RELEASE / "expected"
INTERFACE = yaml.safe_load((EXPECTED / "interface.yaml").read_text())
SMALL = ["--config-dir", str(RELEASE / "conf"), "experiment=small"]
STOPPED = ["ema_batchnorm", "own_metrics", "fp16", "stream", "text", "two_ranks"]
NEW_DEFAULTS = {
    "trainer.data.image_sets.cifar10": {"val_fraction": 0.1},  # see the changelog
    "trainer.data.image_sets.fashion_mnist": {"val_fraction": 0.1},
    "trainer.data.text.text": {"block_size": None},  # which is 64, or in a further set the run's
    "trainer.data.tokens.tokens": {"block_size": None},
}
NOT_REPEATABLE = ("samples_per_s", "tokens_per_s", "train_seconds", "mfu", "versions", "git_commit", "folder")


def flat(tree, prefix=""):
    found = {}
    for key, value in tree.items():
        found |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return found


def assert_holds(found, released, tolerance=0.0):
    """Keys may have been added since."""
    for key, value in released.items():
        if key.endswith("accuracy_top5") and value == 1:  # of five classes or fewer, for which it is logged no more
            continue
        assert key in found
        items = value if isinstance(value, list) else [value]
        is_inexact = tolerance and all(isinstance(item, float) for item in items)
        assert found[key] == (pytest.approx(value, rel=tolerance, abs=tolerance / 100) if is_inexact else value), key


def test_a_users_script_gives_what_it_gave():
    assert_holds(released_code.script(), yaml.safe_load((EXPECTED / "script.yaml").read_text()), 1e-3)


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_released_calls_are_accepted_with_the_same_defaults(name):
    released, signature = INTERFACE["signatures"][name], inspect.signature(get_object(name))
    signature.bind(**dict.fromkeys(released["required"]))
    by_position = signature.bind_partial(*released["positional"]).arguments
    assert by_position == {argument: argument for argument in released["positional"]}
    defaults = {key: signature.parameters[key].default for key in released["defaults"]}
    changed = {key: value for key, value in NEW_DEFAULTS.get(name, {}).items() if key in defaults}
    assert json.loads(json.dumps(defaults)) == released["defaults"] | changed


@pytest.mark.parametrize("name", INTERFACE["targets"])
def test_released_targets_resolve_and_take_their_keys(name, monkeypatch):
    for example in ("own_model_and_data", "own_task"):
        monkeypatch.syspath_prepend(ROOT / "examples" / example)
    target, keys = get_object(name), INTERFACE["targets"][name]
    inspect.signature(target).bind_partial(**keys)
    if name.startswith("trainer.schedules."):  # their signatures take any key
        given = {key: None if value is None else yaml.safe_load(str(value)) for key, value in keys.items()}
        assert 0 < target(**given | {"peak_lr": 0.1, "total_steps": 10_000})(5_000) <= 0.1


def shown(command, capsys):
    assert train(command.split()) == 0
    return flat(yaml.safe_load(capsys.readouterr().out))


@pytest.mark.parametrize("command", INTERFACE["configs"])
def test_released_options_keep_their_keys_and_defaults(command, capsys):
    default, released = INTERFACE["configs"]["--cfg job"]["values"], INTERFACE["configs"][command]
    inherited = {key: value for key, value in default.items() if key not in released["lacks"]}
    values = inherited | released["values"]
    values |= {f"hardware.{key}": "auto" for key in ("sync_batchnorm", "compile", "workers")}
    if "image_sets" in values.get("data._target_", ""):
        values["data.val_fraction"] = 0.1
    if not re.search("recipe=(elf|swin)|experiment=", command):  # the default is no longer a blr
        values["optimizer.blr"] = None
    if "recipe=dcp" in command:
        values["param_groups.rules"] = [rule | {"start_step": 0} for rule in values["param_groups.rules"]]
    if "experiment=fashion_mnist" in command:
        values |= {"eval.every": 421, "checkpoint.every": 421}  # still an epoch
    assert_holds(shown(command, capsys), values)


@pytest.mark.parametrize("command", INTERFACE["hydra"])
def test_released_launcher_and_sweeper_keep_their_defaults(command, capsys):
    raised = {"max_num_timeout": 1000} if "slurm_requeue" in command else {}  # as the changelog says
    assert_holds(shown(command, capsys), INTERFACE["hydra"][command] | raised)


BROKEN = "task=tempered task._target_=released_code.broken_task"


@pytest.mark.parametrize(
    ("overrides", "exit_status", "status"),
    [
        ("train.max_steps=2", 0, "finished"),
        ("train.max_steps=1000000 train.time_limit=0.01", 0, "stopped"),
        ("dry_run=true", 0, None),
        (BROKEN, 1, "failed"),
        ("optimizer.rl=0.1", 2, None),
        ("optimizer=adam_w", 2, None),
        ("resume=nowhere", 2, None),
    ],
)
def test_exit_statuses(overrides, exit_status, status):
    assert train([*SMALL, *overrides.split(), "hydra.run.dir=run"]) == exit_status
    assert (summary("run")["status"] if Path("run").exists() else None) == status


def test_exit_statuses_of_a_signal_a_failed_sweep_and_the_other_commands():
    assert train(["-m", *SMALL, *BROKEN.split()]) == 1
    assert export(["nowhere", "weights.safetensors"]) == 2
    assert report(["nowhere"]) == 2
    Path("interrupt").touch()
    assert train([*SMALL, "hydra.run.dir=run"]) == 143
    assert summary("run")["status"] == "stopped"


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def lines(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def copy_of(name):
    return shutil.copytree(RELEASE / "runs" / name, Path(name))


def assert_ends_as_the_unbroken_run(folder, name, but=()):
    tolerance = 2e-2 if name == "fp16" else 1e-3
    # The release paired the averaged weights with BatchNorm's live statistics, which was wrong.
    loose = (*NOT_REPEATABLE, *but, *(("val_ema/", "best.val_ema/") if name == "ema_batchnorm" else ()))
    pairs = [*zip(lines(folder), lines(EXPECTED / name), strict=True), (summary(folder), summary(EXPECTED / name))]
    for found, released in pairs:
        assert_holds(flat(found), {k: v for k, v in flat(released).items() if not k.startswith(loose)}, tolerance)
    for file in (EXPECTED / name).glob("*.safetensors"):
        is_ema = file.stem == "ema"
        assert export([str(folder), file.name, *(["--ema"] if is_ema else [])]) == 0
        found, released = load_file(file.name), load_file(file)
        assert found.keys() == released.keys()
        keys = [key for key in released if not (is_ema and key.startswith(("norm.running_", "norm.num_")))]
        torch.testing.assert_close([found[k] for k in keys], [released[k] for k in keys], rtol=0, atol=tolerance / 10)


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_resumes_to_the_end_of_the_unbroken_one(name):
    folder = copy_of(name)
    assert summary(folder)["status"] == "stopped" and summary(folder)["step"] % 4  # in the middle of a log window
    moved = [f"data.path={RELEASE / 'lines.txt'}"] if name == "text" else []
    assert train([f"resume={folder}", *moved]) == 0
    assert_ends_as_the_unbroken_run(folder, name)


def test_a_run_stopped_on_two_ranks_resumes_on_one():
    folder = copy_of("two_ranks")
    assert trainer.fit([f"resume={folder}", "hardware=cpu"])["world_size"] == 1
    assert_ends_as_the_unbroken_run(folder, "two_ranks", but=["world_size"])


def test_a_sweep_skips_its_finished_job_and_resumes_the_stopped_one():
    folder = copy_of("sweep")
    assert train(["-m", *SMALL, "optimizer=sgd,adamw", "hydra.sweep.dir=sweep", "resume=auto"]) == 0
    assert lines(folder / "0") == lines(RELEASE / "runs" / "sweep" / "0")
    for job in "01":
        assert_ends_as_the_unbroken_run(folder / job, f"sweep/{job}")


def test_a_finished_run_is_left_alone_evaluated_and_extended():
    folder = copy_of("finished")
    before = lines(folder)
    assert train([*SMALL, "train.ema_decay=0.8", "resume=auto", f"hydra.run.dir={folder}"]) == 0
    assert lines(folder) == before
    assert_ends_as_the_unbroken_run(folder, "finished")
    best = trainer.fit([*SMALL, f"train.init_from={folder}/checkpoints/best.pt", "eval.only=true"])
    assert best["val/loss"] == pytest.approx(summary(folder)["best"]["val/loss"], rel=1e-4)
    assert trainer.fit([f"resume={folder}", "train.max_steps=16"])["step"] == 16
    assert lines(folder)[: len(before)] == before


def test_a_checkpoint_branches_into_a_new_folder():
    [checkpoint] = copy_of("own_metrics").glob("checkpoints/step_*.pt")
    branch = trainer.fit([f"resume={checkpoint}", "hydra.run.dir=branch"])
    assert branch["val/loss"] == pytest.approx(summary(EXPECTED / "own_metrics")["val/loss"], rel=1e-3)
    assert summary("own_metrics")["status"] == "stopped"


@pytest.mark.parametrize("name", ["finished", *STOPPED, "sweep/0", "sweep/1"])
def test_a_run_exports_the_weights_of_its_checkpoint(name):
    folder = copy_of(name)
    saved = torch.load(max(folder.glob("checkpoints/step_*.pt")), weights_only=True)
    assert export([str(folder), "model.safetensors"]) == 0
    torch.testing.assert_close(load_file("model.safetensors"), dict(saved["model"]), rtol=0, atol=0)
    assert export([str(folder), "ema.safetensors", "--ema"]) == (2 if saved["ema"] is None else 0)
    if saved["ema"] is not None:
        torch.testing.assert_close(load_file("ema.safetensors"), dict(saved["ema"]), rtol=0, atol=0)


def test_the_runs_are_reported():
    assert report([str(copy_of("sweep")), str(copy_of("finished"))]) == 0
    rows = list(csv.DictReader(Path("report.csv").read_text(encoding="utf-8-sig").splitlines()))
    standings = [(row["runs"], row["standing"]) for row in rows]
    assert standings == [("finished", "best"), ("sweep/0", "needs seeds"), ("sweep/1", "unfinished")]
    assert [float(row["mean"]) for row in rows] == [summary(row["runs"])["val/loss"] for row in rows]
    assert report([str(RELEASE / "runs"), "--out", "all.html"]) == 0
    assert all(name in Path("all.html").read_text() for name in STOPPED)
