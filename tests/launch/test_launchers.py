"""What a process makes of its launcher's variables and of its device, without starting another."""

import errno
import fcntl
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import checkpoint, command, fit, summary
from submitit.core.submission import process_job
from submitit.core.utils import DelayedSubmission, JobPaths

from trainer import UsageError
from trainer.launch import sweep_gpus as share
from trainer.parallel.device import Device, use_device
from trainer.parallel.launcher import RankInfo, launcher_rank
from trainer.parallel.ranks import Ranks
from trainer.parallel.stop import Stop, catch_signals

STEP = {"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_ID": 0, "SLURM_JOB_ID": 7}


@pytest.fixture
def setenv(monkeypatch):
    return lambda variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


def hardware(**keys):
    return SimpleNamespace(
        **{"device": "auto", "precision": "auto", "threads": 1} | keys, deterministic=0, cuda_graph=0
    )


def pretend_gpus(monkeypatch, count, name="NVIDIA A100"):
    answers = {"is_available": count > 0, "device_count": count, "get_device_capability": (8, 0)}
    answers |= {"get_device_name": name, "set_device": None, "reset_peak_memory_stats": None}
    for function, answer in answers.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)


def test_a_command_in_an_interactive_slurm_shell_runs_alone(setenv):
    setenv(STEP | {"SLURM_PTY_PORT": 40000})
    assert launcher_rank() is None
    assert fit("run", "train.max_steps=1")["world_size"] == 1


def test_the_process_group_tells_a_task_of_srun_from_a_command_of_its_shell(setenv, monkeypatch):
    setenv(STEP | {"SLURM_PTY_PORT": 40000, "SLURM_TASK_PID": os.getpid()})
    assert launcher_rank().world_size == 4
    monkeypatch.setattr(os, "getpgrp", lambda: os.getpgid(0) + 1)
    assert launcher_rank() is None
    setenv({"SLURM_PROCID": 1})  # only task 0 has the terminal
    assert launcher_rank().rank == 1


def test_a_batch_script_that_exports_an_address_is_no_launcher(setenv):
    setenv({"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "MASTER_ADDR": "127.0.0.1"})
    assert launcher_rank().world_size == 4
    setenv({"SLURM_TASK_PID": os.getppid()})
    assert launcher_rank() is None


@pytest.mark.parametrize("variable", ["JOB_GPUS=0", "STEP_GPUS=2,3", "GPUS_ON_NODE=1", "GPUS_PER_NODE=a100:2"])
def test_a_slurm_job_with_gpus_does_not_fall_back_to_the_cpu(variable, monkeypatch):
    pretend_gpus(monkeypatch, 0)
    monkeypatch.setenv(*f"SLURM_{variable}".split("="))
    with pytest.raises(UsageError, match=r"asked for GPUs.*hardware.device=cpu"), use_device(hardware(), RankInfo()):
        pass
    with use_device(hardware(device="cpu"), RankInfo()) as device:
        assert device.torch.type == "cpu"


def test_a_slurm_job_with_no_gpus_may_use_the_cpu(monkeypatch):
    pretend_gpus(monkeypatch, 0)
    monkeypatch.setenv("SLURM_GPUS_PER_NODE", "0")
    with use_device(hardware(), RankInfo(0, 2)) as device:
        assert device.torch.type == "cpu"


def test_a_launcher_may_show_each_rank_only_its_own_gpu(monkeypatch):
    for count, index in ((1, 0), (4, 3)):
        pretend_gpus(monkeypatch, count)
        with use_device(hardware(), RankInfo(3, 4, 3, 4)) as device:
            assert device.torch == torch.device("cuda", index)
    pretend_gpus(monkeypatch, 1)
    with pytest.raises(UsageError, match="need a GPU each"), use_device(hardware(), RankInfo(1, 2, 1, 2, "our own")):
        pass


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ([("cuda:0", "bf16"), ("cpu", "bf16")], "on cuda in bf16, but rank 1 on .* on cpu in bf16"),
        ([("cpu", "bf16"), ("cpu", "fp32")], "on cpu in bf16, but rank 1 on .* on cpu in fp32"),
        ([("cuda:0", "bf16"), ("cuda:0", "bf16")], "Ranks 0 and 1 have the same GPU"),
    ],
)
def test_every_rank_refuses_devices_that_do_not_go_together(devices, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=device.index))

    def join(rank):
        name, precision = devices[rank]
        with pytest.raises(UsageError, match=message):
            Ranks(RankInfo(rank, 2, rank, 2, "store")).join(Device(torch.device(name), precision, 1), 20)

    with ThreadPoolExecutor() as pool:
        list(pool.map(join, range(2)))


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA GB200", 2500),
        ("NVIDIA B200", 2250),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 312 * 3 / 7),
    ],
)
def test_a_gpus_peak_goes_by_its_whole_name(name, tflops, monkeypatch):
    pretend_gpus(monkeypatch, 1, name)
    assert Device(torch.device("cuda"), "bf16", 1).peak_flops() == (tflops and pytest.approx(tflops * 1e12))


OLD_FLAGS = ["backends.cuda.matmul.allow_tf32", "backends.cudnn.allow_tf32", "get_float32_matmul_precision()"]
NEW_FLAGS = [
    f"backends.{operation}.fp32_precision"
    for operation in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
]


def read_flags():
    values = []
    for flag in OLD_FLAGS + NEW_FLAGS:
        try:
            values.append(eval(f"torch.{flag}"))
        except RuntimeError:
            values.append("contradicted")
    return values


@pytest.mark.parametrize(
    "setting",
    [
        "backends.fp32_precision = 'none'",
        "backends.fp32_precision = 'tf32'",
        "backends.fp32_precision = 'ieee'",
        "backends.cuda.matmul.fp32_precision = 'tf32'",
        "backends.cudnn.conv.fp32_precision = 'ieee'",
        "backends.cudnn.allow_tf32 = False",
        "set_float32_matmul_precision('high')",
        "set_float32_matmul_precision('medium')",
    ],
)
def test_torchs_precision_flags_are_set_without_contradiction_and_put_back(setting):
    expected = {
        "fp32": [False, False, "highest", *["ieee"] * 6],
        "auto": [True, True, "high", *["tf32"] * 3, *["ieee"] * 3],
    }
    try:
        exec(f"torch.{setting}")
        users = read_flags()
        for precision, flags in expected.items():
            with use_device(hardware(device="cpu", precision=precision), RankInfo()):
                assert read_flags() == flags
            assert read_flags() == users
    finally:
        torch.set_float32_matmul_precision("highest")
        for flag in ["backends.fp32_precision", *NEW_FLAGS]:
            exec(f"torch.{flag} = 'none'")
        torch.backends.cudnn.allow_tf32 = True


def test_parallel_jobs_get_different_gpus_on_a_file_system_without_locks(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    for function in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, function, refuse)
    monkeypatch.setattr(share.tempfile, "tempdir", str(tmp_path))
    locks, shares = [], []
    for _ in range(2):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
        locks.append(share.claim_gpus.__wrapped__(2, "sweep"))
        shares.append(os.environ["CUDA_VISIBLE_DEVICES"])
    assert shares == ["4,6", "5,7"]


def test_only_slurms_warnings_are_urgent(monkeypatch):
    interrupted, terminated = Stop(), Stop()
    interrupted.record(signal.SIGINT)
    terminated.record(signal.SIGTERM)
    assert not terminated.is_urgent
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert terminated.is_urgent and not interrupted.is_urgent


def test_the_sigterm_that_ends_slurms_grace_time_does_not_cut_the_save_short(monkeypatch):
    quits, heard = [], []
    monkeypatch.setattr("trainer.parallel.stop._ECHO_SECONDS", {signal.SIGTERM: 0.0})
    monkeypatch.setattr(os, "_exit", quits.append)
    monkeypatch.setattr(os, "isatty", lambda _: False)
    for expected in ([143], []):
        with catch_signals(heard.append):
            for _ in range(2):
                signal.raise_signal(signal.SIGTERM)
                time.sleep(0.01)
        assert quits == expected
        quits.clear()
        monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert heard == [signal.SIGTERM] * 4


@pytest.fixture
def as_slurm_job(setenv, tmp_path):
    """Runs the command as submitit does on a node, with an `scontrol` that shows `record` and notes its calls."""

    def run(record, *overrides):
        scontrol = tmp_path / "scontrol"
        sibling = "JobId=8 JobState=RUNNING Restarts=0 PreemptTime=None"
        scontrol.write_text(f'#!/bin/sh\necho "$@" >> calls\necho "{sibling}\n\nJobId=7 {record}\n"\n')
        scontrol.chmod(0o755)
        setenv({"PATH": f"{tmp_path}:{os.environ['PATH']}", "SUBMITIT_EXECUTOR": "slurm", "SUBMITIT_FOLDER": tmp_path})
        setenv({"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1})
        paths, job = JobPaths(tmp_path, "7", 0), DelayedSubmission(command, "hydra.run.dir=run", *overrides)
        job.set_timeout(240, 3)
        job.dump(paths.submitted_pickle)
        with pytest.raises(SystemExit):
            sys.exit(process_job(tmp_path))
        return "requeue 7" in Path("calls").read_text(), paths.result_pickle.exists()

    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("record", "is_requeued_by_us", "is_over"),
    [
        ("JobState=RUNNING Restarts=1 PreemptTime=2030-01-01T10:00:00", True, False),  # in its grace time
        ("JobState=COMPLETING Restarts=1 PreemptTime=2030-01-01T10:00:00", True, False),  # PreemptMode=CANCEL
        ("JobState=COMPLETING Restarts=2 PreemptTime=None", False, False),  # PreemptMode=REQUEUE
        ("JobState=COMPLETING Reason=TimeLimit Restarts=1 PreemptTime=None", True, False),
        ("JobState=COMPLETING Reason=None Restarts=1 PreemptTime=None", False, True),  # scancel
    ],
)
def test_slurms_sigterm_saves_and_requeues_unless_the_job_was_cancelled(
    record, is_requeued_by_us, is_over, as_slurm_job
):
    assert as_slurm_job(record, "task=scripted", "task.at=3", "task.action=SIGTERM") == (is_requeued_by_us, is_over)
    assert summary("run")["status"] == "stopped" and checkpoint("run")["step"] == 3
