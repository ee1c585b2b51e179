"""What a resume may change. The policy needs no training, so most cases only plan the resumed run."""

import shutil
from pathlib import Path

import pytest
import yaml
from helpers import TESTS, checkpoint, fit, lines, summary

import trainer
from trainer import UsageError
from trainer.config.layers import flatten

PHASE = [
    "phases.head.match=head.*",
    "optimizer@phases.head.optimizer=sgd",
    "scheduler@phases.head.scheduler=constant",
    "phases.head.optimizer.lr=0.1",
]
EVERYTHING = [
    *PHASE,
    "data.val_sets.other={_target_: toys.Tokens, size: 9, seed: 3}",
    "hooks.score={_target_: test_changes.Score, value: 1}",
]
ONE_UPDATE = "train.time_limit=1e-6"


class Score:
    def __init__(self, value):
        self.value = value

    def after_evaluation(self, run):
        return {"score": self.value}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Runs of one update, by their objective."""
    folder = tmp_path_factory.mktemp("runs")
    for name in ("loss", "other/loss", "score"):
        fit(folder / name, *EVERYTHING, f"eval.metric=val/{name}", "eval.mode=min", "train.max_steps=1")
    return folder


def stored(folder="run"):
    return dict(flatten(yaml.safe_load(Path(folder, "config.yaml").read_text())))


def write(name, values):
    path = Path("conf", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(values)


@pytest.mark.parametrize(
    ("objective", "change", "resets"),
    [
        ("loss", "eval.patience=3", False),
        ("loss", "eval.predictions=true", False),
        ("loss", "tracker=tensorboard", False),
        ("loss", "+paths.root=elsewhere", False),
        ("loss", "data.test={_target_: toys.Tokens}", False),
        ("loss", "hooks.score.value=2", False),
        ("loss", "data.val_sets.other.size=5", False),
        ("loss", "phases.head.optimizer.weight_decay=0.5", False),
        ("loss", "scheduler@phases.head.scheduler=linear", False),
        ("loss", "+task.class_axis=-1", False),
        ("loss", "eval.mode=max", True),
        ("loss", "eval.metric=val/other/loss", True),
        ("other/loss", "data.val_sets.other.size=5", True),
        ("score", "hooks.score.value=2", True),
    ],
)
def test_a_change_is_shown_and_resets_only_a_score_that_it_makes_incomparable(objective, change, resets, runs, capsys):
    trainer.fit([f"resume={runs / objective}", change, "train.max_steps=4", "dry_run=true"])
    plan = capsys.readouterr().out
    assert f"changed {change.partition('=')[0].lstrip('+')}" in plan
    assert ("best score is reset" in plan) == resets


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("phases.head.match=up.*", "phases.head.match"),
        ("phases.head.start_step=3", "phases.head.start_step"),
        ("phases.head.every=2", "phases.head.every"),
        ("phases.head=null", "phases.head"),
        ("optimizer@phases.head.optimizer=adamw", "phases.head.optimizer"),
        ("phases.head.optimizer.nesterov=true", "phases.head.optimizer.nesterov"),
        ("scheduler@phases.head.scheduler=step", "phases.head.scheduler.*keep their own state"),
        ("phases.up={match: up.*, optimizer: {_target_: torch.optim.SGD, lr: 0.1}}", "phases.up"),
    ],
)
def test_what_a_phase_is_cannot_change(change, named, runs):
    with pytest.raises(UsageError, match=f"Cannot resume with a changed {named}"):
        trainer.fit([f"resume={runs / 'loss'}", change])


def test_a_phases_rate_settings_and_schedule_take_effect(runs):
    shutil.copytree(runs / "loss", "run")
    keys = ["phases.head.optimizer.lr=0.5", "phases.head.optimizer.momentum=0.25", "train.max_steps=4"]
    trainer.fit(["resume=run", *keys, "scheduler@phases.head.scheduler=linear"])
    [group, *_] = checkpoint("run")["phases"]["head"]["optimizer"]["param_groups"]
    assert (group["initial_lr"], group["momentum"], group["lr"]) == (0.5, 0.25, 0)


def test_a_finished_run_is_tested_or_evaluated_anew_and_trains_no_further():
    same = ["resume=auto", "train.max_steps=2", "data=points", "model=mlp", "task=classification"]
    fit("run", *same)
    metric = "eval.metrics.hit={_target_: torchmetrics.Accuracy, task: multiclass, num_classes: 3}"
    with pytest.raises(UsageError, match=r"eval\.metrics\.hit.* has no effect.*eval\.only=true"):
        trainer.fit(["resume=run", metric])
    more = [metric, "data.test={_target_: toys.Points, seed: 2}", "eval.predictions=true"]
    other = "data.val_sets.other={_target_: toys.Points, seed: 3}"
    evaluated = trainer.fit(["resume=run", "eval.only=true", *more, other, "hydra.run.dir=again"])
    assert {"val/hit", "val/other/loss", "test/hit"} <= evaluated.keys()
    assert fit("run", *same, *more)["test/hit"] == evaluated["test/hit"]
    assert len(lines("run", "train/loss")) == 2


def test_a_run_that_finished_early_is_finished_for_auto_and_goes_on_when_asked():
    same = ["resume=auto", "eval.every=1", "eval.mode=max", "eval.patience=1", "optimizer.lr=0.01"]
    step = fit("run", *same)["step"]
    assert step < 12 and fit("run", *same)["step"] == step
    assert trainer.fit(["resume=run", "eval.patience=null"])["step"] == 12


@pytest.mark.parametrize("first", ["cpu", "mine"])
def test_a_hardware_file_is_applied_and_what_it_does_not_state_is_kept(first):
    write("hardware/mine.yaml", "device: cpu\n")
    fit("run", ONE_UPDATE, "hardware.deterministic=true", "hardware.grad_dtype=fp32", "train.max_steps=2")
    if first == "mine":
        trainer.fit(["--config-dir", "conf", "resume=run", "hardware=mine", "train.max_steps=3", ONE_UPDATE])
    write("hardware/mine.yaml", "device: cpu\nprecision: bf16\nworkers: 3\ndeterministic: false\n")
    trainer.fit(["--config-dir", "conf", "resume=run", "hardware=mine", "hardware.workers=0"])
    keys = ("precision", "workers", "deterministic", "grad_dtype")
    assert [stored()[f"hardware.{key}"] for key in keys] == ["bf16", 0, False, "fp32"]
    assert summary("run")["precision"] == "bf16"

    write("hardware/mine.yaml", "# @package _global_\nhardware: {device: cpu}\nseed: 5\n")
    with pytest.raises(UsageError, match="changed seed: 0 → 5"):
        trainer.fit(["--config-dir", "conf", "resume=run", "hardware=mine"])


def test_the_same_command_again_keeps_an_experiments_value_over_its_hardware_file(capsys):
    shutil.copytree(TESTS / "conf", "conf")
    write("hardware/mine.yaml", "device: cpu\nprecision: bf16\n")
    for _ in range(2):
        same = ["experiment=toy", "hardware=mine", "resume=auto", "hydra.run.dir=run", ONE_UPDATE]
        assert trainer.fit(["--config-dir", "conf", *same])["precision"] == "fp32"
    assert "changed" not in capsys.readouterr().out.replace(str(Path.cwd()), "")


def test_values_follow_the_own_key_that_they_were_interpolated_from():
    shutil.copytree(TESTS / "conf", "conf")
    Path("here").mkdir()
    Path("here/a.txt").write_text("to be or not to be " * 20)
    write("paths/there.yaml", "root: there\n")
    text = ["data=text", "data.path=${paths.root}/a.txt", "data.block_size=8", "model=mlp", "model.width=${size}"]
    run = ["--config-dir", "conf", "experiment=toy", "hydra.run.dir=run", "+paths.root=here", "+size=4", ONE_UPDATE]
    trainer.fit([*run, *text])
    Path("here").rename("there")
    with pytest.raises(UsageError, match=r"changed model\.width: 4 → 8"):
        trainer.fit(["--config-dir", "conf", "resume=run", "size=8"])
    for change in ("paths.root=there", "+paths=there"):
        shutil.copytree("run", change[:6])
        assert trainer.fit(["--config-dir", "conf", f"resume={change[:6]}", change, ONE_UPDATE])["step"] == 2
        assert stored(change[:6])["data.path"] == str(Path("there/a.txt").absolute())
