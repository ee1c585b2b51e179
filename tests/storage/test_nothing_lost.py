"""What a run has made is kept, and what it gives back is what it has scored."""

import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from helpers import POINTS, assert_same_run, checkpoint, column, command, fit, lines, summary
from language_parts import CHAT, save_model
from safetensors.torch import load_file

import trainer
from trainer import UsageError
from trainer.cli.export import main as export
from trainer.errors import RunError

CLASSES = [*POINTS, "task=classification"]


class Remembering(toys.Net):
    def __init__(self, note=Path("a/b"), **keys):
        super().__init__(**keys)
        self.note = object() if note == "an object" else note

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


class Keeping:
    """From step `spoils_at` on, its state has a part that cannot be saved."""

    def __init__(self, spoils_at=None):
        self.spoils_at, self.state = spoils_at, {"calls": 0, "files": {Path("a"): {Path("b")}}, "handle": None}

    def after_update(self, run):
        self.state["calls"] += 1
        self.state["handle"] = object() if run.step == self.spoils_at else self.state["handle"]
        run.log({"calls": self.state["calls"], "has_files": self.state["files"] == {Path("a"): {Path("b")}}})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Clamping:
    def __init__(self, event):
        setattr(self, event, self.clamp)

    def clamp(self, run):
        for p in run.model.parameters():
            p.clamp_(-0.1, 0.1)


class Flipped(toys.Points):
    def __init__(self, path, **keys):
        super().__init__(**keys)
        if Path(path).read_text() == "flipped":  # but not the four samples that are evenly spaced
            self.y[1:-1:3] = (self.y[1:-1:3] + 1) % 3


class FlippedStream(torch.utils.data.IterableDataset):
    def __init__(self, **keys):
        self.points = Flipped(**keys)

    def __iter__(self):
        return (self.points[i] for i in range(len(self.points)))


def names(folder="run"):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


def loss_on(data, model):
    return pytest.approx(F.cross_entropy(model(data.x), data.y).item())


@pytest.mark.parametrize("spoils_at", ["null", 1])
def test_paths_are_saved_and_what_appears_later_and_cannot_be_costs_nothing_else(spoils_at):
    own = [f"model._target_={__name__}.Remembering", f"hooks.a={{_target_:{__name__}.Keeping,spoils_at:{spoils_at}}}"]
    fit("unbroken", *own)
    fit("run", *own, "train.time_limit=1e-6")
    trainer.fit(["resume=run"])
    assert lines("run") == lines("unbroken") and column("run", "calls")[-1] == 12 and all(column("run", "has_files"))
    assert trainer.load("run").note == Path("a/b")


def test_a_state_that_cannot_be_saved_is_refused_before_the_first_update():
    with pytest.raises(UsageError, match=r"cannot hold model\._extra_state\.note \(a object\)"):
        fit("run", f"model._target_={__name__}.Remembering", "+model.note='an object'")
    assert not Path("run").exists()


@pytest.mark.parametrize("hardware", ["cpu", "fsdp_cpu"])
def test_a_best_by_another_measure_and_the_end_of_an_extended_run_are_kept(hardware):
    fit("run", "checkpoint.keep=1", f"hardware={hardware}")
    best, suffix = checkpoint("run", "best*"), ".pt" if hardware == "cpu" else ""
    trainer.fit(["resume=run", "eval.max_samples=5", "train.max_steps=24"])
    assert names() == [name + suffix for name in ("best", "best_of_step_00000012", "step_00000012", "step_00000024")]
    torch.testing.assert_close(trainer.load(f"run/checkpoints/{names()[1]}").state_dict(), best["model"])


def test_each_stretch_keeps_its_commit_and_a_change_is_shown(capsys):
    def commit():
        git = ["git", "-c", "user.name=a", "-c", "user.email=a@localhost"]
        subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "a"], check=True)
        return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    subprocess.run(["git", "init", "-q"], check=True)
    first = commit()
    fit("run", "train.time_limit=1e-6")
    trainer.fit(["resume=run", "train.time_limit=1e-6"])
    second = commit()
    result = trainer.fit(["resume=run"])
    assert [(part["from_step"], part["git_commit"]) for part in result["stretches"]] == [(0, first), (2, second)]
    assert result["git_commit"] == first and f"git_commit {first} → {second}" in capsys.readouterr().out


def test_a_url_is_no_folder_to_write_to(capsys):
    assert command("hydra.run.dir=s3://bucket/run") == command("-m", "hydra.sweep.dir=gs://bucket/a", "seed=0,1") == 2
    assert export(["run", "s3://bucket/a.safetensors"]) == 2
    assert capsys.readouterr().err.count("must be a local path") == 3 and not list(Path().iterdir())


@pytest.mark.parametrize("event", ["after_update", "after_evaluation"])
def test_the_best_checkpoint_has_the_weights_that_were_scored_although_a_hook_changes_them(event):
    best = fit("run", *CLASSES, "optimizer.lr=0.1", f"hooks.a={{_target_:{__name__}.Clamping,event:{event}}}")["best"]
    assert best["val/loss"] == loss_on(toys.Points(21, seed=1), trainer.load("run/checkpoints/best.pt"))


def test_a_run_folder_gives_the_weights_that_its_test_score_describes(capsys, caplog):
    result = fit("run", *CLASSES, "data.test={_target_:toys.Points,seed:6}", "optimizer.lr=0.01", "eval.mode=max")
    assert result["best"]["step"] == 4 and "those of step 4. Loading or exporting" in capsys.readouterr().out
    model = trainer.load("run")
    assert result["test/loss"] == loss_on(toys.Points(seed=6), model) and "best.pt, of step 4" in caplog.text
    assert export(["run", "a.safetensors"]) == 0 and "best.pt" in capsys.readouterr().out
    torch.testing.assert_close(load_file("a.safetensors"), model.state_dict())
    Path("run/checkpoints/best.pt").unlink(), Path("run/checkpoints/step_00000004.pt").unlink()
    with pytest.raises(UsageError, match="that of step 4, whose checkpoint is damaged or missing"):
        trainer.load("run")


def test_a_loss_that_is_not_finite_in_validation_saves_and_fails_the_run():
    with pytest.raises(RunError, match=r"val/odd/loss is not finite.*data\.val_sets\.odd"):
        fit(
            "run",
            *CLASSES,
            "data.val_sets.odd={_target_:toys.Points,nan_at:3}",
            "eval.patience=1",
            "checkpoint.every=null",
        )
    assert summary("run")["status"] == "failed" and names() == ["step_00000004.pt"]
    assert trainer.fit(["resume=run", "data.val_sets.odd.nan_at=null"])["best"]


@pytest.mark.parametrize(("key", "kind"), [("train", "Flipped"), ("val", "Flipped"), ("train", "FlippedStream")])
def test_a_resume_follows_data_that_has_moved_and_refuses_data_that_has_changed(key, kind):
    for name, content in (("first", "plain"), ("moved", "plain"), ("other", "flipped")):
        Path(name).write_text(content)
    node = f"data.{key}={{_target_:{__name__}.{kind},path:first,size:2998,regression:false,as_dict:false}}"
    own = [node, "train.time_limit=1e-6"]
    fit("run", *CLASSES, *own)
    with pytest.raises(UsageError, match=rf"the samples of data\.{key} have changed"):
        trainer.fit(["resume=run", f"data.{key}.path=other"])
    assert trainer.fit(["resume=run", f"data.{key}.path=moved", own[1]])["step"] == 2


def test_a_stream_is_replayed_for_another_reader_and_refused_where_that_gives_another_order():
    fit("unbroken", "data=stream")
    fit("run", "data=stream", "hooks.a={_target_:research.At,step:6,action:stop}")
    with pytest.raises(UsageError, match=r"Keep hardware\.workers=0"):
        trainer.fit(["resume=run", "hardware.workers=2"])
    trainer.fit(["resume=run", "hardware.workers=1", "hooks.a=null"])
    assert column("run", "train/loss") == column("unbroken", "train/loss")


def test_a_shard_from_another_step_is_damage():
    fit("run", "hardware=fsdp_cpu", "train.max_steps=8")
    shutil.copy("run/checkpoints/step_00000004/__1_0.distcp", "run/checkpoints/step_00000008")
    with pytest.raises(UsageError, match=r"damaged: __1_0\.distcp is not the file"):
        trainer.load("run/checkpoints/step_00000008")


@pytest.mark.parametrize("kept", [0.1, 0.5, 0.9, 0.99])
def test_a_config_that_is_cut_short_gives_way_to_the_checkpoints(kept):
    own = ["hooks.a={_target_:research.Sampler}", *POINTS, "task=denoising"]
    fit("unbroken", *own)
    fit("run", *own, "train.time_limit=1e-6")
    text = Path("run/config.yaml").read_text()
    Path("run/config.yaml").write_text(text[: int(len(text) * kept)])
    trainer.fit(["resume=run"])
    assert_same_run("unbroken", "run")


def test_the_advice_for_a_folder_that_cannot_be_written_works():
    fit("run", "train.time_limit=1e-6")
    Path("run/.lock").unlink()
    Path("run/.lock").symlink_to("absent/lock")  # no mode keeps root out
    with pytest.raises(UsageError, match="Cannot write to the run folder") as caught:
        trainer.fit(["resume=run"])
    assert trainer.fit([str(caught.value).split()[-1].rstrip(".")])["status"] == "finished"


def test_exported_files_follow_the_umask():
    hf = ["model=hf_causal_lm", f"model.name={save_model('base')}", "data=chat", f"data.path={CHAT}"]
    fit("run", *hf, "model.lora_rank=2", "optimizer.lr=1e-3", "train.max_steps=1", "log.sample_tokens=0")
    before = os.umask(0o027)
    try:
        assert export(["run", "out/a", "--hf"]) == export(["run", "out/b", "--adapter"]) == 0
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("out").glob("*/*")} == {0o640}
