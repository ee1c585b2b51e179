"""W&B through the whole engine."""

# ruff: noqa: F811
import json
from pathlib import Path

import pytest
from helpers import POINTS, command, fit, hook, launch, lines, summary
from wandb_standin import KEY, forked_clients, read_offline, server  # noqa: F401

import trainer

pytestmark = pytest.mark.usefixtures("server", "forked_clients")

SHORT = ["train.max_steps=8"]


def test_a_failed_run_resumes_as_the_same_run_and_branches_as_a_new_one(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_RUN_ID", "first")
    monkeypatch.setattr("sys.argv", ["train.py", "+model.token=not-for-upload-1"])
    fails_once = ["task=scripted", "task.at=7", "task.action=raise", f"task.once={Path.cwd()}/failed"]
    with pytest.raises(Exception, match="my task is broken"):
        fit("run", *SHORT, *fails_once, "wandb.mode=auto", "optimizer=gmuon", f"wandb.name={KEY}")
    run = server.runs["first"]
    assert run.exit_code == 1 and "my task is broken" in run.summary["error"]
    assert run.config["choices"]["optimizer"] == "gmuon"

    result = trainer.fit(["resume=run"])
    assert list(server.runs) == ["first"] and run.exit_code == 0
    assert [step for step, _ in run.series("train/loss")] == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8]
    for name in ("train/loss", "lr", "grad_norm", "val/loss"):
        assert dict(run.series(name)) == {line["step"]: line[name] for line in lines("run", name)}
    assert run.series("samples_per_s") and run.series("memory_mb")
    assert run.summary["best/val/loss"] == result["best"]["val/loss"]
    assert all(run.config[name] == result[name] for name in ("lr", "effective_batch_size"))
    assert not any(b"not-for-upload" in body for _, body in server.requests)
    assert not any(KEY.encode() in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())

    trainer.fit(["resume=run/checkpoints/step_00000004.pt", "hydra.run.dir=branch"])
    _, branch = server.runs.values()
    assert [step for step, _ in branch.series("train/loss")] == [5, 6, 7, 8]


def test_a_sweeps_jobs_share_a_group_and_are_named_by_what_differs(capsys):
    assert command("-m", "hydra.sweep.dir=sweep", *SHORT, "wandb.mode=auto", "seed=0,1") == 0
    (one,), (other,) = (read_offline(Path("sweep", job)) for job in "01")
    assert (one.fields["display_name"], other.fields["display_name"]) == ("seed=0", "seed=1")
    assert one.fields["run_group"] == other.fields["run_group"]
    assert one.fields["run_id"] != other.fields["run_id"]
    assert "".join(capsys.readouterr()).count("wandb sync") == 2


def test_two_ranks_make_one_run_with_a_table_of_predictions():
    data = ["data=points", "model=mlp", "task=classification"]
    fit("run", *SHORT, *data, "wandb.mode=offline", "wandb.upload_samples=true", "hardware=ddp_cpu")
    (run,) = read_offline(Path("run"))
    assert run.config["world_size"] == 2 and run.summary["val/loss"] == summary("run")["val/loss"]
    (table,) = Path("run").glob("wandb/offline-run-*/files/media/table/samples/*.json")
    assert "prediction" in json.loads(table.read_text())["columns"]


def test_a_name_that_wandb_refuses_leaves_no_folder(capsys):
    assert command("hydra.run.dir=run", "wandb.mode=offline", f"wandb.tags=[{'t' * 65}]") == 2
    assert "64 characters" in capsys.readouterr().err and not Path("run").exists()


def test_disabled_imports_no_wandb():
    process = launch("hydra.run.dir=run", "wandb.mode=disabled", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in process.communicate()[0].splitlines()}
    assert process.returncode == 0 and "torch" in imported and "wandb" not in imported
    assert not Path("run/wandb").exists()


def test_samples_of_the_data_stay_in_the_run_folder_unless_asked_and_a_hooks_media_does_not():
    Path("a.txt").write_text("confidential " * 200)
    text = ["model=gpt", "model.n_layer=1", "data=text", "data.path=a.txt", "log.sample_tokens=2"]
    fit("text", *SHORT, *text, "wandb.mode=offline")
    fit("table", *SHORT, *POINTS, "task=classification", hook("a", "Sampler"), "wandb.mode=offline")
    assert "confidential" in next(Path("text/media").iterdir()).read_text()
    assert len(json.loads(next(Path("table/media").glob("samples_predictions*")).read_text())) == 16
    assert not any(b"confidential" in path.read_bytes() for path in Path("text/wandb").rglob("*") if path.is_file())
    assert {path.name for path in Path("table").glob("wandb/offline-run-*/files/media/*")} == {"html", "images"}


def test_two_runs_in_one_trial_of_an_agent_are_two_runs(monkeypatch):
    for name, value in {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial", "TRAINER_USED_WANDB_RUN_ID": ""}.items():
        monkeypatch.setenv(name, value)
    for folder in "ab":
        fit(folder, "train.max_steps=1", "wandb.mode=offline")
    first, second = (json.loads(Path(folder, "wandb/run.json").read_text())["id"] for folder in "ab")
    assert first == "trial" != second
