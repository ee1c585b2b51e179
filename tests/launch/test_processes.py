"""The command in processes of its own: launchers, signals from outside, and kills."""

import os
import shutil
import signal
import time
from pathlib import Path

import helpers
import psutil
import pytest
import torch
from forked import Forked, launch
from helpers import (
    LOOPBACK,
    ROOT,
    TESTS,
    TORCHRUN,
    assert_close_runs,
    assert_same_run,
    checkpoint,
    command,
    fit,
    free_port,
    lines,
    summary,
    wait_for,
)

import trainer
from trainer.loading.workers import worker_options
from trainer.torch_internals import stop_loader_workers

SLOW = {"TOY_PAUSE": "0.1"}
ENDLESS = ["hydra.run.dir=run", "task=scripted", "train.max_steps=10000"]


def ended(process, status=0):
    shown = process.communicate(timeout=300)[0]
    assert process.returncode == status, shown
    return shown


def is_training(folder="run"):
    metrics = Path(folder) / "metrics.jsonl"
    return lambda: metrics.exists() and metrics.stat().st_size


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def ranks_of(process):
    return psutil.Process(process.pid).children()


def launch_as_ranks(*overrides, each=((), ()), env=None):
    """Two commands with the variables that a launcher sets."""
    meeting = LOOPBACK | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [launch(*overrides, *own, env=meeting | {"RANK": str(r)} | (env or {})) for r, own in enumerate(each)]


@pytest.mark.slow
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


@pytest.mark.slow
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
    process = launch(*ENDLESS, "hardware=ddp_cpu", "hardware.workers=1", env=SLOW)
    wait_for(is_training())
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, number)
    if number == signal.SIGTERM:  # as Slurm sends it, and then as a wrapper passes it on
        for member in family:
            member.send_signal(number)
        time.sleep(0.05)
        process.send_signal(number)
    shown = ended(process, 128 + number)
    assert shown.count("resume=") == 1 and "Traceback" not in shown
    assert checkpoint("run")["step"] == summary("run")["step"] < 100
    wait_for(lambda: not alive(family), seconds=3)


@pytest.mark.parametrize("how", ["kill", "two interrupts", "two terminations"])
def test_ranks_do_not_outlive_their_parent(how):
    process = launch("hydra.run.dir=run", "hardware=ddp_cpu", "task=scripted", "task.at=6", "task.action=hang")
    wait_for(lambda: is_training()() and Path("run/metrics.jsonl").read_text().count("train/loss") == 5)
    family = psutil.Process(process.pid).children(recursive=True)
    if how == "kill":
        process.kill()
        ended(process, -signal.SIGKILL)
    else:
        number, pause = (signal.SIGINT, 0.3) if how == "two interrupts" else (signal.SIGTERM, 1.3)
        process.send_signal(number)
        time.sleep(pause)
        ranks_of(process)[1].suspend()
        process.send_signal(number)
        assert "Quit without saving" in ended(process, 128 + number)
    wait_for(lambda: not alive(family), seconds=10)


def test_a_second_sigterm_ends_a_launchers_rank_that_waits_for_a_stopped_one():
    first, second = launch_as_ranks(*ENDLESS, env=SLOW)
    wait_for(is_training())
    second.send_signal(signal.SIGSTOP)
    time.sleep(0.3)
    first.send_signal(signal.SIGTERM)
    time.sleep(1.3)
    assert first.poll() is None
    first.send_signal(signal.SIGTERM)
    assert first.wait(timeout=10) == 143


def test_a_launchers_rank_says_in_one_line_that_another_has_died():
    first, _ = launch_as_ranks(*ENDLESS, "task.at=3", "task.action=SIGKILL", "task.on_rank=1")
    shown = ended(first, 1)
    assert "Rank 0 lost another rank" in shown and "Traceback" not in shown, shown


def test_ctrl_z_suspends_all_ranks_fg_continues_them_and_sigterm_wakes_one_to_save():
    process = launch(*ENDLESS, "hardware=ddp_cpu", "hardware.workers=1", env=SLOW, new_session=False)
    wait_for(is_training())
    ranks = ranks_of(process)
    everyone = [psutil.Process(process.pid), *ranks, *(worker for rank in ranks for worker in rank.children())]
    assert len(everyone) >= 5
    for _ in range(2):
        os.killpg(process.pid, signal.SIGTSTP)
        wait_for(lambda: all(member.status() == psutil.STATUS_STOPPED for member in everyone), seconds=10)
        written = len(lines("run"))
        os.killpg(process.pid, signal.SIGCONT)
        wait_for(lambda written=written: len(lines("run")) > written, seconds=10)
    ranks[1].suspend()
    process.send_signal(signal.SIGTERM)
    ended(process, 143)
    assert checkpoint("run")["step"] == summary("run")["step"]


def test_suspended_ranks_do_not_outlive_their_parent():
    process = launch(*ENDLESS, "hardware=ddp_cpu", env=SLOW)
    wait_for(is_training())
    family = psutil.Process(process.pid).children(recursive=True)
    for rank in ranks_of(process):
        rank.suspend()
        wait_for(lambda rank=rank: rank.status() == psutil.STATUS_STOPPED)
    process.kill()
    wait_for(lambda: not alive(family), seconds=10)


@pytest.mark.slow
def test_ranks_that_are_started_as_for_a_user_find_the_users_code_and_write_to_our_output():
    """All other tests fork their ranks."""
    shutil.copy(TESTS / "toys.py", ".")
    shown = ended(helpers.launch("hardware=ddp_cpu", "hydra.run.dir=two", env={"PYTHONPATH": ""}))
    assert shown.count("Finished 12 updates") == 1 and "Warning" not in shown, shown
    fit("one")
    assert_close_runs("one", "two")


@pytest.mark.slow
def test_nothing_is_printed_as_the_interpreter_ends():
    """Triton reports each of its objects that is never collected as a leak."""
    shown = ended(helpers.launch("hydra.run.dir=run"))
    assert shown.splitlines()[-1].startswith("Run folder"), shown


def test_ranks_that_disagree_are_refused_in_one_line():
    ranks = launch_as_ranks(each=[["hardware.precision=fp32"], ["hardware.precision=bf16"]])
    shown = "".join(ended(rank, 2) for rank in ranks)
    assert len(shown.splitlines()) == 1 and "cpu in fp32, but rank 1" in shown


def test_a_rank_whose_peers_never_start_gives_up_in_one_line(monkeypatch, capfd):
    for name, value in {"RANK": 0, "WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}.items():
        monkeypatch.setenv(name, str(value))
    assert command("hardware.timeout=0.2") == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert "Only 1 of 3 ranks had started" in line


@pytest.mark.slow
@pytest.mark.parametrize("at", [3, -1])  # in the backward pass, and in an exchange of our own
def test_a_rank_that_hangs_fails_the_run_in_one_line_after_the_timeout(at, capfd):
    hang = ["task=scripted", f"task.at={at}", "task.action=hang", "task.on_rank=1"]
    assert command("hydra.run.dir=run", "hardware=ddp_cpu", "hardware.timeout=3", *hang) == 1
    shown = capfd.readouterr().err
    assert shown.count("longer than hardware.timeout=3 seconds") == shown.count("Error") == 1, shown
    assert "Traceback" not in shown and summary("run")["status"] == "failed"


@pytest.mark.slow
def test_an_exchange_of_tensors_has_a_shorter_timeout_of_its_own(capfd):
    hang = ["task=scripted", "task.at=3", "task.action=hang", "task.on_rank=1", "hardware.collective_timeout=3"]
    assert command("hydra.run.dir=run", "hardware=ddp_cpu", *hang) == 1
    shown = capfd.readouterr().err
    assert shown.count("longer than hardware.collective_timeout=3 seconds") == shown.count("Error") == 1, shown


@pytest.mark.parametrize("more", [["hardware=cpu"], ["hardware=ddp_cpu"], ["hardware=cpu", "data=stream"]], ids=str)
def test_a_killed_loader_worker_gives_one_line(more):
    process = launch(*ENDLESS, "hardware.workers=1", "eval.every=10000", *more, env=SLOW)
    wait_for(is_training())
    reader = ranks_of(process)[-1] if "hardware=ddp_cpu" in more else psutil.Process(process.pid)
    reader.children()[0].kill()
    shown = ended(process, 1)
    assert shown.count("A loader worker") == 1 and "Traceback" not in shown, shown
    assert "A loader worker" in summary("run")["error"]


@pytest.mark.parametrize(
    "data", ["data.collate._target_=toys.dying_collate", "data=stream data.train._target_=toys.DyingStream"]
)
def test_so_does_one_that_dies_while_it_hands_over_a_batch(data):
    shown = ended(launch(*data.split(), "hardware.workers=1"), 1)
    assert shown.count("A loader worker") == 1 and "Traceback" not in shown, shown


def test_a_worker_copies_expanded_tensors_so_that_they_can_be_pinned_and_ends_when_told():
    batch = [({"mask": torch.arange(3).expand(4, 3)}, torch.ones(2, 3).T)]
    options = worker_options(1, pin=True) | {"pin_memory": False}  # pinning itself needs a GPU
    batches = iter(torch.utils.data.DataLoader([batch, batch], **options))
    ((named, transposed),) = loaded = next(batches)
    torch.testing.assert_close(loaded, batch)
    assert (named["mask"].stride(), transposed.stride()) == ((3, 1), (1, 3))
    (worker,) = batches._workers  # fails when torch moves what stop_loader_workers relies on
    stop_loader_workers(batches)
    assert not worker.is_alive()


def test_runs_of_the_same_second_get_different_folders():
    folders = {fit("outputs/${now:%Y}", "train.max_steps=1")["folder"] for _ in range(2)}
    assert len(folders) == 2


@pytest.mark.slow
def test_compile_works_with_ranks_accumulation_and_resume():
    common = ["hardware=ddp_cpu", "train.effective_batch_size=8", "train.batch_size=2", "train.max_steps=4"]
    fit("eager", *common)
    fit("compiled", *common, "hardware.compile=true")
    assert_close_runs("eager", "compiled")
    fit("broken", *common, "hardware.compile=true", "train.time_limit=1e-6")
    trainer.fit(["resume=broken"])
    assert_same_run("compiled", "broken")


@pytest.mark.slow
def test_the_fault_drill():
    shown = ended(
        Forked([ROOT / "scripts" / "fault_drill.py", "--kills", "2", "--steps-per-kill", "10", "--seed", "0"])
    )
    assert shown.count("2 kills") == 5, shown
