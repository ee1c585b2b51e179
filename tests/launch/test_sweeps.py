import contextlib
import gc
import os
import shlex
import signal
import sqlite3
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import toys
import yaml
from forked import launch
from helpers import assert_same_run, column, command, fit, summary, wait_for

from trainer.cli import train
from trainer.cli.report import main as report

SWEEP = ["-m", "hydra.sweep.dir=sweep"]
DIVERGING = ["optimizer=sgd", "train.clip_grad_norm=null"]


def statuses():
    return [summary(folder)["status"] for folder in sorted(Path("sweep").glob("[0-9]*"))]


@pytest.mark.slow
def test_each_job_gives_what_it_gives_alone_and_the_report_reads_them(capsys):
    common = ["model.dropout=0.2", "data.train.noisy=true"]
    assert command(*SWEEP, "hardware=cpu,ddp_cpu", "optimizer=adamw,gmuon", *common) == 0
    shown = capsys.readouterr().out
    assert shown.count("finished") == 4 and "hardware=ddp_cpu optimizer=gmuon" in shown
    for job, hardware in ((1, "cpu"), (3, "ddp_cpu")):
        fit(hardware, f"hardware={hardware}", "optimizer=gmuon", *common)
        assert_same_run(hardware, f"sweep/{job}")
    assert report(["sweep", "--out", "report.html"]) == 0
    assert f"{summary('sweep/1')['val/loss']:.3f}"[:4] in capsys.readouterr().out


@pytest.mark.slow
def test_nothing_is_left_of_a_job():
    def census():
        gc.collect()
        models = sum(type(item) is toys.Net for item in gc.get_objects())
        return models, threading.active_count(), torch.get_num_threads(), len(os.listdir("/dev/fd"))  # noqa: PTH208

    fit("first")
    before = census()
    script = ["task=scripted", "task.action=raise", "task.at=0,2"]
    assert command(*SWEEP, "seed=0,1,2", "hardware.threads=2", "train.max_steps=2", *script) == 1
    assert all(now <= then for now, then in zip(census(), before, strict=True))


@pytest.mark.slow
def test_failed_jobs_keep_their_errors_and_the_rest_go_on(capsys):
    assert command(*SWEEP, *DIVERGING, "train.effective_batch_size=99,8", "optimizer.lr=1e30,0.1") == 1
    assert statuses() == ["failed", "failed", "failed", "finished"]
    assert "fewer than one batch" in summary("sweep/0")["error"]
    assert "diverged" in Path("sweep/2/error.txt").read_text()
    assert "diverged" in capsys.readouterr().err


def test_fail_fast():
    assert command(*SWEEP, *DIVERGING, "optimizer.lr=0.1,1e30,0.2", "sweep.fail_fast=true") == 1
    assert statuses() == ["finished", "failed"]


def test_a_sweep_in_which_nothing_can_run_leaves_nothing():
    assert command("-m", "seed=0,1", "data=text", "data.path=nowhere.txt") == 2
    assert command("-m", "seed=0,1", "dry_run=true") == 0
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_stopped_sweep_continues_by_the_command_that_it_prints(capsys):
    jobs = ["task=scripted", "task.once=signalled", "task.at=0,6,99", "model.dropout=0.2"]
    assert command(*SWEEP, *jobs) == 128 + signal.SIGTERM
    assert statuses() == ["finished", "stopped"]
    first = Path("sweep/0/summary.json").stat().st_mtime_ns
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert train(words[words.index("--config-dir") :]) == 0
    assert statuses() == ["finished"] * 3 and Path("sweep/0/summary.json").stat().st_mtime_ns == first
    assert_same_run("sweep/0", "sweep/1")


def test_another_jobs_folder_is_never_taken(capsys):
    command(*SWEEP, "seed=0,1")
    before = summary("sweep/0")
    assert command(*SWEEP, "seed=0,1") == 2
    assert command(*SWEEP, "seed=2,1", "resume=auto") == 1
    assert "holds another job" in capsys.readouterr().err and summary("sweep/0") == before


def test_jobs_may_not_share_one_run_folder():
    fit("base")
    assert command("-m", "resume=base", "train.max_steps=14,16") == 2
    assert summary("base")["step"] == 12


def test_hydras_own_values_can_be_interpolated():
    assert command(*SWEEP, "task=scripted", "task.record=${hydra:runtime.cwd}/seen${hydra:job.num}", "seed=0,1") == 0
    assert sorted(path.name for path in Path().glob("seen*")) == ["seen0.0", "seen1.0"]


def test_a_sweep_of_cooldowns():
    fit("base", "scheduler=constant", "optimizer.lr=0.01")
    branch = ["resume=base/checkpoints/step_00000008.pt", "scheduler=linear", "train.max_steps=10,12"]
    assert command(*SWEEP, *branch) == 0
    assert column("sweep/0", "lr") == [0.01, 0.005] and len(column("sweep/1", "lr")) == 4


def test_a_search_keeps_its_study_in_a_database():
    search = ["hydra/sweeper=lr_search", "hydra.sweeper.n_trials=2", "hydra.sweeper.storage=sqlite:///study.db"]
    assert command(*SWEEP, *search, "train.max_steps=1") == 0
    with contextlib.closing(sqlite3.connect("study.db")) as study:
        assert study.execute("select count(*) from trials").fetchone() == (2,)


@pytest.mark.slow
def test_a_search_takes_a_diverged_trial_as_bad_and_goes_on():
    search = ["hydra/sweeper=lr_search", "hydra.sweeper.n_trials=8", "optimizer.lr=choice(1e30,0.3)"]
    assert command(*SWEEP, *search, *DIVERGING, "eval.metric=val/accuracy") == 0
    assert set(statuses()) == {"failed", "finished"} and len(statuses()) == 8
    found = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert found["best_value"] == max(summary(f"sweep/{job}").get("val/accuracy") or 0 for job in range(8))
    assert command("-m", "hydra/sweeper=lr_search", "hydra.sweeper.n_trials=2", "optimizer.lr=1e30", *DIVERGING) == 1


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["cpu", "ddp_cpu"])
def test_parallel_jobs_stop_on_a_signal_and_give_what_they_give_alone(hardware):
    common = [
        f"hardware={hardware}",
        "train.max_steps=60",
        "eval.every=50",
        "checkpoint.every=50",
        "task=scripted",
    ]
    words = [*SWEEP, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "seed=0,1,2", *common]
    process = launch(*words, env={"TOY_PAUSE": "0.2"})
    wait_for(Path("sweep/0/metrics.jsonl").exists)
    process.terminate()
    shown = process.communicate(timeout=90)[0]
    assert process.returncode == 143 and statuses()[0] == "stopped" and len(statuses()) < 3, shown
    assert command(*[word for word in words if "launcher" not in word], "resume=auto") == 0
    fit("alone", *common)
    assert_same_run("alone", "sweep/0")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_a_sweep_that_is_stopped_or_killed_and_a_running_job_saves(number):
    words = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "task=scripted", "train.max_steps=2,1000"]
    process = launch(*SWEEP, *words, env={"TOY_PAUSE": "0.2"})
    wait_for(lambda: "Run folder" in process.shown() and Path("sweep/1/metrics.jsonl").exists())
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    wait_for(lambda: not [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE], seconds=20)
    assert len(family) >= 2 and statuses() == ["finished", "stopped"]


@pytest.mark.slow
def test_a_signal_to_the_group_lets_a_job_save_beside_an_idle_worker():
    words = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "task=scripted", "train.max_steps=8,1000"]
    process = launch(*SWEEP, *words, env={"TOY_PAUSE": "0.2"})
    wait_for(lambda: "Run folder" in process.shown() and Path("sweep/1/metrics.jsonl").exists())
    time.sleep(1)  # for the first worker to leave its job
    os.killpg(process.pid, signal.SIGTERM)
    assert process.wait(timeout=60) == 143 and statuses() == ["finished", "stopped"], process.shown()


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [[], ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]], ids=["basic", "joblib"]
)
def test_a_signal_ends_a_sweep_whose_job_is_still_preparing_its_data(launcher):
    process = launch(*SWEEP, *launcher, "seed=0,1,2", "data.train={_target_:hydra_parts.slow_data,flag:preparing}")
    wait_for(Path("preparing").exists)
    process.terminate()
    assert process.wait(timeout=30) == 143 and not Path("sweep").exists(), process.shown()


def test_a_job_that_is_refused_under_submitit_shows_why_and_keeps_its_logs():
    process = launch(*SWEEP, "hydra/launcher=submitit_local", "data=text", "data.path=nowhere.txt")
    assert process.wait(timeout=90) == 2
    assert "Error in job 0:" in process.shown() and "nowhere.txt" in process.shown()
    assert "nowhere.txt" in next(Path("sweep").glob(".submitit/*/*.err")).read_text()


@pytest.mark.slow
def test_submitted_jobs_go_on_when_the_shell_hangs_up():
    process = launch(*SWEEP, "hydra/launcher=submitit_local", "task=scripted", env={"TOY_PAUSE": "0.1"})
    wait_for(Path("sweep/.submitit").exists)
    process.send_signal(signal.SIGHUP)
    assert process.wait(timeout=90) == 0 and statuses() == ["finished"], process.shown()


def test_a_launcher_that_cannot_submit_is_one_line(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert command("hardware=slurm") == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "srun" in line and not list(Path().iterdir())


def test_options_and_keys_of_the_users_own_can_be_swept():
    words = [
        "+size=4,5",
        "model.width=${size}",
        "train.max_steps=1",
        "hydra.sweep.subdir=${hydra.job.override_dirname}",
    ]
    names = "+hydra.job.config.override_dirname.exclude_keys=[experiment,model.width,train.max_steps]"
    assert command(*SWEEP, *words, names, "scheduler=glob(no*)", "hydra.sweeper.max_batch_size=1") == 0
    for size in (4, 5):
        assert (
            yaml.safe_load(Path(f"sweep/+size={size},scheduler=noop/config.yaml").read_text())["model"]["width"] == size
        )
