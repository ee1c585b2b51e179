"""WandbTracker with the real client: offline by its files, online against the stand-in."""

# ruff: noqa: F811
import gc
import io
import json
import math
import os
import random
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import ROOT
from PIL import Image
from wandb_standin import KEY, ForkedHere, forked_clients, read_offline, run_info, server, wait_until  # noqa: F401

from trainer.config.secrets import redact
from trainer.errors import UsageError
from trainer.tracking.wandb import WandbTracker

pytestmark = pytest.mark.usefixtures("server", "forked_clients")

SETTINGS = dict.fromkeys(["project", "entity", "group", "name"]) | {
    "mode": "auto",
    "tags": [],
    "upload_best": False,
    "upload_samples": False,
}
CONFIG = {"choices": {"optimizer": "gmuon"}, "optimizer": {"blr": 0.01}}
FINISHED = {"status": "finished"}
torch.save({"config": CONFIG, "overrides": [], "model": {"weight": torch.ones(2)}}, _saved := io.BytesIO())
WEIGHTS = _saved.getvalue()


def children():
    """Less the fork server and its tracker, which earlier tests of ranks leave running."""
    everyone = psutil.Process().children(recursive=True)
    return [p for p in everyone if p.status() == psutil.STATUS_ZOMBIE or "multiprocessing" not in str(p.cmdline())]


def open_run(folder, said, *, resumed=False, group=None, config=CONFIG, name="seed=0", **settings):
    tracker = WandbTracker(SETTINGS | settings)
    tracker.start(run_info(folder, config=config, name=name, group=group, resumed=resumed, say=said.append))
    return tracker


def train(run, steps):
    for step in steps:
        run.advance(step)
        run.log(step, {"train/loss": 1 / step})


def record(folder, steps=(1,), summary=FINISHED, **options):
    said = []
    run = open_run(folder, said, **options)
    train(run, steps)
    run.finish(summary, None, hurry=False)
    return said


def steps_of(run):
    return [step for step, _ in run.series("train/loss")]


def sync_as_told(said):
    program, *arguments = shlex.split(said[-1].removeprefix("To upload this run to W&B: "))
    assert (
        ForkedHere([sys.executable, "-m", program, *arguments], env={**os.environ, "WANDB_API_KEY": KEY}).wait(120) == 0
    )


@pytest.fixture
def online(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "1")
    return server


def test_auto_without_a_login_records_everything_offline(tmp_path, server, capfd):
    folder, said = tmp_path / "run", []
    pixels = np.arange(4 * 5 * 3, dtype=np.uint8).reshape(3, 4, 5).transpose(1, 2, 0)
    (tmp_path / "best.pt").write_bytes(WEIGHTS)
    run = open_run(folder, said, group="sweep", tags=["a", 7], upload_best=True)
    run.log(1, {"train/loss": np.float32(2.5), "lr/muon": 0.02})
    assert not children()
    run.advance(1)
    run.log(1, {"val/loss": 2.0})
    run.log(2, {"val/loss": math.nan})
    run.log_text(2, "samples/text", "<script>é</script>")
    odd_names = ["../../../up", "/root", "é: a*b?", "step", "_step"]
    for name in odd_names:
        run.log_image(2, name, pixels)
    run.log_table(2, "samples/predictions", ["image", "label"], [[pixels, "cat"], [pixels[..., :1], 3]])
    best = {"val/perplexity": math.inf, "step": 1, "val/loss": 2.0, **{f"val/iou/{i}": 0.5 for i in range(150)}}
    run.finish({"status": "finished", "step": 2, "val/loss": None, "best": best}, tmp_path / "best.pt", hurry=False)

    (saved,) = read_offline(folder)
    assert [saved.fields[key] for key in ("project", "run_group", "display_name", "tags")] == [
        "hydra-trainer",
        "sweep",
        "seed=0",
        ["a", "7"],
    ]
    assert saved.config.items() >= {**CONFIG, "effective_batch_size": 512, "lr": 0.02}.items()
    assert saved.axes["*"] == "step"
    assert saved.series("train/loss") == [(1, 2.5)] and saved.series("lr/muon") == [(1, 0.02)]
    assert math.isnan(saved.series("val/loss")[1][1]) and saved.summary["val/loss"] is None
    assert (saved.summary["best/step"], saved.summary["best/val/loss"], saved.exit_code) == (1, 2.0, 0)
    (page,) = folder.glob("wandb/offline-run-*/files/media/html/samples/*.html")
    assert "&lt;script&gt;é&lt;/script&gt;" in page.read_text()
    drawn = list(folder.glob("wandb/offline-run-*/files/media/images/**/*.png"))
    assert [np.asarray(Image.open(file)).tolist() for file in drawn] == [pixels.tolist()] * len(odd_names)
    assert all(
        saved.series(f"{name}._type") == [(2, "image-file")] for name in [*odd_names[:3], "media/step", "media/_step"]
    )
    assert saved.series("memory_mb")[0][1] > 10 and len(saved.series("memory_mb")) == 1
    table, model = ({entry.path: entry.local_path for entry in a.manifest.contents} for a in saved.artifacts)
    images = [np.asarray(Image.open(path)).tolist() for name, path in table.items() if name.endswith(".png")]
    assert pixels.tolist() in images and pixels[..., 0].tolist() in images
    assert Path(model["best.pt"]).read_bytes() == WEIGHTS and '"val/loss"' in saved.artifacts[1].metadata
    assert len(said) == 1 and "wandb sync" in said[0]
    assert server.requests == [] and capfd.readouterr() == ("", "")


def test_offline_resume_syncs_into_one_run_with_the_redone_steps(tmp_path, server):
    folder = tmp_path / "it's $HOME; a [run]"
    record(folder, [1, 2, 3], {"status": "stopped"}, group="sweep", name="first")
    sync_as_told(record(folder, [3, 4], resumed=True, name="second"))
    (run,) = server.runs.values()
    assert steps_of(run) == [1, 2, 3, 3, 4]
    assert [row["_step"] for row in run.history] == [0, 1, 2, 3, 4]
    assert (run.fields["displayName"], run.fields["groupName"]) == ("first", "sweep")


def test_online_failure_and_resume(tmp_path, online, monkeypatch):
    folder = tmp_path / "run"
    monkeypatch.setattr(sys, "argv", ["train.py", "seed=17", f"+note={KEY}"])
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "remote", "add", "origin", f"https://{KEY}:x-oauth-basic@example.invalid/a"], check=True)
    said = record(folder, [1, 2, 3], {"status": "failed", "error": f"bad {KEY}"}, config={"note": KEY})
    ((run_id, run),) = online.runs.items()
    assert said == [f"W&B run: {online.url}/team/hydra-trainer/runs/{run_id}"]
    assert (run.exit_code, run.summary["error"]) == (1, "bad REDACTED")

    (folder / "best.pt").write_bytes(WEIGHTS)
    resumed = open_run(folder, said, resumed=True, upload_best=True)
    train(resumed, [3, 4])
    resumed.log(4, {"val/loss": 1.5})
    wait_until(lambda: run.summary.get("val/loss") == 1.5)
    assert run.summary["status"] == "running" and "best/step" not in run.summary
    resumed.log(5, {"val/loss": 0.5})
    resumed.log_text(5, "hook", KEY)
    resumed.update_summary({"status": "running", "best": {"step": 5, "val/loss": 0.5}})
    wait_until(lambda: run.summary.get("best/step") == 5)
    resumed.finish(FINISHED, folder / "best.pt", hurry=False)

    assert list(online.runs) == [run_id] and steps_of(run) == [1, 2, 3, 3, 4]
    assert run.exit_code == 0 and not run.summary.get("error")
    assert online.uploads["best.pt"] == WEIGHTS and online.committed == [f"best-{run_id}"]
    assert json.loads(online.uploads["wandb-metadata.json"])["args"] == ["seed=17", "+note=REDACTED"]
    assert run.fields["repo"] == "https://example.invalid/a"
    written = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]
    assert not any(KEY.encode() in data for data in written + [body for _, body in online.requests])


def test_typed_values_beat_variables_which_beat_defaults(tmp_path, online, monkeypatch):
    variables = {"PROJECT": "env", "RUN_GROUP": "env", "NAME": "env", "TAGS": "x,y", "RUN_ID": "mine"}
    for name, value in {**variables, "MODE": "offline", "ENTITY": ""}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    record(tmp_path / "a")
    fields = read_offline(tmp_path / "a")[0].fields
    found = [fields[key] for key in ("project", "run_group", "display_name", "tags", "run_id")]
    assert found == ["env", "env", "env", ["x", "y"], "mine"] and not online.requests

    branch = {**CONFIG, "resume": "a/checkpoints/best.pt"}
    record(tmp_path / "b", config=branch, mode="online", project="typed", entity="us", tags=["z"])
    ((run_id, run),) = online.runs.items()
    assert [run.fields[key] for key in ("project", "entity", "tags")] == ["typed", "us", ["z"]]
    assert run_id != "mine"


def test_sweep_jobs_are_separate_runs_and_leak_nothing(tmp_path, monkeypatch):
    def state():
        me = psutil.Process()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        generators = random.getstate(), np.random.get_state()[1].tolist()
        return children(), me.num_fds(), threading.enumerate(), dict(os.environ), handlers, generators

    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    monkeypatch.setattr("trainer.tracking.wandb.subprocess", subprocess)  # not forked: the real way must not leak
    gc.collect()
    before = state()
    for job in "01":
        open_run(tmp_path / job, [], group="sweep").finish(FINISHED, None, hurry=False)  # never started
    assert state() == before
    assert len({"mine", *(read_offline(tmp_path / job)[0].fields["run_id"] for job in "01")}) == 3
    assert not list(tmp_path.glob("*/wandb/tmp*"))


def test_joins_an_agents_sweep(tmp_path, online, monkeypatch):
    (tmp_path / "trial.yaml").write_text("wandb_version: 1\noptimizer: {value: gmuon}\n")
    variables = {
        "SWEEP_ID": "sweep1",
        "RUN_ID": "trial1",
        "PROJECT": "agents",
        "SWEEP_PARAM_PATH": "trial.yaml",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    record(tmp_path / "run", project="other")
    run = online.runs["trial1"]
    assert (run.fields["sweep"], run.fields["project"]) == ("sweep1", "agents")
    assert (run.config["optimizer"], run.config["optimizer_config"]) == ("gmuon", {"blr": 0.01})


@pytest.mark.slow
@pytest.mark.parametrize("fault", [401, "hang"])
def test_a_server_that_fails_at_the_start_leaves_an_offline_run(tmp_path, online, monkeypatch, fault):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "0.5")
    monkeypatch.setenv("WANDB_X_DISABLE_VIEWER", "true")  # or the client first waits 5 s for the user's name
    online.fault = fault
    warning, command = record(tmp_path / "run", [1, 2])
    assert "could not start online" in warning and "wandb sync" in command
    assert steps_of(read_offline(tmp_path / "run")[0]) == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [403, "hang"])
def test_a_server_that_fails_in_mid_run_loses_nothing(tmp_path, online, monkeypatch, fault):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "0.5")
    run = open_run(tmp_path / "run", said := [])
    train(run, [1])
    wait_until(lambda: any(uploaded.history for uploaded in online.runs.values()))
    online.fault = fault
    train(run, [2, 3])
    run.finish(FINISHED, None, hurry=False)
    assert any("W&B has trouble" in line for line in said)
    online.fault = None
    sync_as_told(said)
    (uploaded,) = online.runs.values()
    assert steps_of(uploaded)[-3:] == [1, 2, 3]


def test_a_signal_to_every_process_of_the_job_loses_nothing(tmp_path):
    run = open_run(tmp_path / "run", said := [])
    train(run, [1, 2])
    wait_until((tmp_path / "run/wandb/run.json").exists)
    for process in children():
        process.terminate()
    train(run, [3])
    run.finish({"status": "stopped"}, None, hurry=False)
    (saved,) = read_offline(tmp_path / "run")
    assert steps_of(saved) == [1, 2, 3] and saved.summary["status"] == "stopped" and "wandb sync" in said[-1]


@pytest.mark.slow
@pytest.mark.parametrize("hangs_from", ["the start", "mid-run"])
def test_in_a_hurry_no_upload_is_waited_for_and_nothing_is_lost(tmp_path, online, monkeypatch, hangs_from):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "100")
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "100")
    (tmp_path / "best.pt").write_bytes(WEIGHTS)
    online.fault = "hang" if hangs_from == "the start" else None
    run = open_run(tmp_path / "run", said := [], upload_best=True)
    train(run, [1])
    wait_until(lambda: online.requests if online.fault else any(run.history for run in online.runs.values()))
    online.fault = "hang"
    train(run, [2, 3])
    started = time.monotonic()
    run.finish({"status": "stopped"}, tmp_path / "best.pt", hurry=True)
    assert time.monotonic() - started < 30 and not children()

    online.fault = None
    sync_as_told(said)
    (uploaded,) = online.runs.values()
    assert steps_of(uploaded)[-3:] == [1, 2, 3] and uploaded.summary["status"] == "stopped"
    assert "best.pt" not in online.uploads  # the requeued job sends it at its end


@pytest.mark.parametrize(("status", "exit_code"), [("stopped", 1), ("finished", 0), ("failed", 1)])
def test_a_stopped_run_is_marked_as_preempting_so_that_no_sweep_takes_its_score(tmp_path, status, exit_code):
    run = open_run(tmp_path / "run", [], mode="offline")
    run.finish({"status": status}, None, hurry=False)
    (saved,) = read_offline(tmp_path / "run")
    assert (saved.is_preempting, saved.exit_code) == (status == "stopped", exit_code)


def test_in_a_hurry_an_offline_run_is_recorded_once(tmp_path):
    run = open_run(tmp_path / "run", [], mode="offline")
    train(run, [1, 2])
    run.finish({"status": "stopped"}, None, hurry=True)
    assert [steps_of(saved) for saved in read_offline(tmp_path / "run")] == [[1, 2]]
    assert not (tmp_path / "run/wandb/replay.log").exists()


@pytest.mark.slow
def test_a_client_that_hangs_neither_blocks_training_nor_loses_the_run(tmp_path, monkeypatch):
    run = open_run(tmp_path / "run", said := [])
    train(run, [1])
    wait_until((tmp_path / "run/wandb/run.json").exists)
    (client,) = (process for process in children() if process.ppid() == os.getpid())
    client.suspend()
    run.log_text(1, "more than a pipe holds", "text " * 50_000)
    train(run, [2])
    monkeypatch.setattr(ForkedHere, "impatient_with", client.pid)
    run.finish(FINISHED, None, hurry=False)
    assert [steps_of(saved) for saved in read_offline(tmp_path / "run")] == [[1, 2]]
    assert "stopped early" in said[0] and "wandb sync" in said[-1]


TRAINER = f"""
import pathlib, signal, sys
from trainer.tracking.tracker import RunInfo
from trainer.tracking.wandb import WandbTracker
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
run = WandbTracker({SETTINGS})
run.start(RunInfo(pathlib.Path("run"), "run", None, {{}}, {{}}, False, 0, 0, 9, lambda line: None))
run.advance(1)
for line in sys.stdin:
    run.log(int(line), {{"train/loss": 1.0}})
    print(sorted({{"wandb", "torch", "hydra"}} & set(sys.modules)), flush=True)
"""


@pytest.mark.slow
def test_survives_ctrl_c_and_follows_a_killed_trainer_out(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", TRAINER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
    ) as trainer:
        wait_until((tmp_path / "run/wandb/run.json").exists)
        family = psutil.Process(trainer.pid).children(recursive=True)
        os.killpg(trainer.pid, signal.SIGINT)
        print(1, file=trainer.stdin, flush=True)
        assert [trainer.stdout.readline() for _ in range(2)] == ["interrupted\n", "[]\n"]
        trainer.kill()

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert len(family) >= 2
    wait_until(lambda: not any(map(alive, family)))
    (saved,) = read_offline(tmp_path / "run")
    assert (steps_of(saved), saved.exit_code) == ([1], 1)
    assert not list(tmp_path.glob("run/wandb/tmp*"))


@pytest.mark.parametrize(("mode", "variable"), [("disabled", "online"), ("auto", "disabled")])
def test_disabled_does_nothing(tmp_path, monkeypatch, mode, variable):
    monkeypatch.setenv("WANDB_MODE", variable)
    assert record(tmp_path / "run", mode=mode) == [] and not (tmp_path / "run").exists()


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "wandb").write_text("a file")
    (warning,) = record(tmp_path, [1, 2])
    assert "W&B is off" in warning


def test_a_setting_that_only_the_client_refuses_costs_a_warning_that_names_it(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "sometimes")
    said = record(tmp_path / "run")
    assert "sometimes" in said[0] and "wandb sync" in said[-1]


NAMES = ["a/b", "a\\b", "a#", "a?", "5%", "a:b", "a;b", "it's", "a b", " a", "é" * 64, "t" * 65, "p" * 128, "p" * 129]


@pytest.mark.parametrize("name", NAMES, ids=lambda name: f"{name[:4]}-{len(name)}")
def test_projects_and_tags_are_refused_up_front_just_if_the_client_would(name, monkeypatch):
    import wandb

    for key, field, value in (("project", "project", name), ("tags", "run_tags", ["fine", name])):
        try:
            wandb.Settings(**{field: value})
        except (ValueError, wandb.errors.UsageError):
            with pytest.raises(UsageError, match=f"in wandb.{key}") as refusal:
                WandbTracker(SETTINGS | {key: value})
            assert repr(name) in str(refusal.value)
            WandbTracker(SETTINGS | {key: value, "mode": "disabled"})
        else:
            WandbTracker(SETTINGS | {key: value})


@pytest.mark.parametrize(
    ("variable", "value"),
    [("PROJECT", "a/b"), ("TAGS", "a,,b"), ("RUN_GROUP", "g" * 129), ("JOB_TYPE", "j" * 65), ("RUN_ID", "a;b")],
)
def test_names_in_variables_are_refused_up_front(monkeypatch, variable, value):
    monkeypatch.setenv(f"WANDB_{variable}", value)
    with pytest.raises(UsageError, match=f"in WANDB_{variable}"):
        WandbTracker(SETTINGS)


def test_redact(tmp_path, monkeypatch):
    commit, saved_key, other = "c" * 40, "d" * 40, "e" * 40
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    Path(os.environ["NETRC"]).write_text(f"machine api.wandb.ai login user password {saved_key}\n")
    secrets = {
        "note": f"see {KEY}.",
        "pasted": [(saved_key, "wandb_v1_" + "Ab_9" * 19, f"local-{other}")],
        "env": {"WANDB_API_KEY": other},
        "wandb": {"api_key": other},
        "overrides": [f"+wandb.api_key={other}", f"WANDB_API_KEY='{other}'"],
    }
    assert redact(secrets) == {
        "note": "see REDACTED.",
        "pasted": [("REDACTED",) * 3],
        "env": {"WANDB_API_KEY": "REDACTED"},
        "wandb": {"api_key": "REDACTED"},
        "overrides": ["+wandb.api_key=REDACTED", "WANDB_API_KEY='REDACTED'"],
    }
    assert KEY in secrets["note"]
    monkeypatch.setenv("WANDB_API_KEY", "x")
    harmless = {"commit": commit, "mode": "max", "data": {"key": "text"}, "lr": 0.1, 3: None}
    assert redact(harmless) == harmless


def create_dashboard(*arguments):
    command = [sys.executable, ROOT / "scripts/create_dashboard.py", *arguments]
    with Path("out").open("w") as out, Path("err").open("w") as err, Path(os.devnull).open() as nothing:
        status = ForkedHere(command, stdin=nothing, stdout=out, stderr=err, env=dict(os.environ)).wait(120)
    return subprocess.CompletedProcess(command, status, Path("out").read_text(), Path("err").read_text())


def test_dashboard(online):
    pytest.importorskip("wandb_workspaces")
    done = create_dashboard("--project", "mine", "--metric", "val/accuracy")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"{online.url}/team/mine?nw=")
    (view,) = online.views
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    panels = [panel["config"] for section in sections for panel in section["panels"]]
    curves = {panel["metrics"][0]: panel for panel in panels if panel.get("metrics")}
    assert curves.keys() >= {"train/loss", "val/accuracy", "lr", "samples_per_s"}
    assert (curves["train/loss"]["xAxis"], curves["train/loss"]["groupBy"]) == (
        "step",
        "choices.value.optimizer",
    )
    (axes,) = ([column["accessor"] for column in panel["columns"]] for panel in panels if "columns" in panel)
    assert "config:lr.value" in axes and axes[-1] == "summary:val/accuracy"


def test_dashboard_without_a_login():
    done = create_dashboard()
    assert done.returncode == 2 and "wandb login" in done.stderr and "Traceback" not in done.stderr
