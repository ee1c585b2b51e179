"""The command in processes of its own: launchers, signals from outside, and kills."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import ENV, ROOT, assert_close_runs, assert_same_run, checkpoint, fit, launch, summary, wait_for

import trainer

TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
SLOW = {"TOY_PAUSE": "0.3"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def ended(process, status=0):
    shown = process.communicate(timeout=120)[0]
    assert process.returncode == status, shown
    return shown


def is_training(folder="run"):
    metrics = Path(folder) / "metrics.jsonl"
    return lambda: metrics.exists() and metrics.stat().st_size


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_two_nodes_under_torchrun_make_one_folder():
    meeting = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        launch(
            "hardware=multinode",
            "optimizer=gmuon",
            before=(*TORCHRUN, *meeting, f"--node-rank={rank}"),
            env=LOOPBACK,
        )
        for rank in range(2)
    ]
    shown = "".join(ended(node) for node in nodes)
    (folder,) = Path("outputs").glob("*/*")
    assert summary(folder)["world_size"] == 2 and shown.count("Run folder") == 1
    fit("one", "optimizer=gmuon")
    assert_close_runs("one", folder)


def test_a_sweep_under_sruns_variables_goes_on_after_one_rank_fails():
    slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    jobs = ["-m", "task=scripted", "task.action=raise", "task.on_rank=1", "task.at=3,0"]
    ranks = [launch(*jobs, env=LOOPBACK | slurm | {"SLURM_PROCID": r, "SLURM_LOCALID": r}) for r in "01"]
    shown = "".join(ended(rank, 1) for rank in ranks)
    assert shown.count("Traceback") == 1
    (sweep,) = Path("multirun").glob("*/*")
    assert "my task is broken" in summary(sweep / "0")["error"]
    assert (summary(sweep / "1")["status"], summary(sweep / "1")["world_size"]) == ("finished", 2)


def test_a_preempted_submitit_job_saves_is_requeued_and_ends_like_an_unbroken_one():
    common = ["task=scripted", "model.dropout=0.2", "hardware.processes=2"]
    script = ["task.at=6", "task.action=SIGUSR2", f"task.once={Path.cwd()}/preempted"]
    ended(
        launch(
            "hardware=slurm",
            "hydra/launcher=submitit_local",
            "hydra.sweep.dir=sweep",
            *common,
            *script,
            env=LOOPBACK,
        )
    )
    log = "".join(path.read_text() for path in Path("sweep/.submitit").glob("*/*_0_log.out"))
    assert "Requeued job" in log and "step_00000006.pt at step 6" in log
    fit("unbroken", *common)
    assert_same_run("unbroken", "sweep/0")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_saves_once_and_leaves_no_process(number):
    process = launch("hydra.run.dir=run", "hardware=ddp_cpu", "hardware.workers=1", "task=scripted", env=SLOW)
    wait_for(is_training())
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, number)
    if number == signal.SIGTERM:  # as Slurm sends it
        for member in family:
            member.send_signal(number)
    shown = ended(process, 128 + number)
    assert shown.count("resume=") == 1 and "Traceback" not in shown
    assert checkpoint("run")["step"] == summary("run")["step"] < 12
    wait_for(lambda: not alive(family), seconds=3)


@pytest.mark.parametrize("how", ["kill", "two interrupts"])
def test_ranks_do_not_outlive_their_parent(how):
    process = launch("hydra.run.dir=run", "hardware=ddp_cpu", "task=scripted", "task.at=6", "task.action=hang")
    wait_for(lambda: is_training()() and Path("run/metrics.jsonl").read_text().count("train/loss") == 5)
    family = psutil.Process(process.pid).children(recursive=True)
    if how == "kill":
        process.kill()
    else:
        for _ in range(2):
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
    ended(process, -signal.SIGKILL if how == "kill" else 130)
    wait_for(lambda: not alive(family), seconds=10)


def test_runs_of_the_same_second_get_different_folders():
    folders = {fit("outputs/${now:%Y}", "train.max_steps=1")["folder"] for _ in range(2)}
    assert len(folders) == 2


def test_compile_works_with_ranks_accumulation_and_resume():
    common = ["hardware=ddp_cpu", "train.effective_batch_size=8", "train.batch_size=2", "train.max_steps=4"]
    fit("eager", *common)
    fit("compiled", *common, "hardware.compile=true")
    assert_close_runs("eager", "compiled")
    fit("broken", *common, "hardware.compile=true", "train.time_limit=1e-6")
    trainer.fit(["resume=broken"])
    assert_same_run("compiled", "broken")


def test_the_fault_drill():
    drill = [sys.executable, ROOT / "scripts" / "fault_drill.py", "--kills", "3", "--seed", "0"]
    result = subprocess.run(drill, env=ENV, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and result.stdout.count("3 kills") == 2, result.stdout + result.stderr
