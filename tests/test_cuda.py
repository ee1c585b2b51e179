"""The engine on CUDA GPUs."""

import warnings

import pytest
import torch
from helpers import GAN, POINTS, assert_close_runs, assert_same_run, checkpoint, column, fit, lines
from test_same_run import COMMON, FEATURES

import trainer
from trainer.engine import build_phases
from trainer.hardware.parallel import Replicated

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def synchronisations(folder, *overrides):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(folder, *overrides)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "gmuon"])
def test_a_gpu_gives_the_cpus_run(optimizer):
    fit("cpu", "hardware=cpu", f"optimizer={optimizer}")
    fit("gpu", "hardware=gpu", f"optimizer={optimizer}")
    assert_close_runs("cpu", "gpu")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("compiled", [False, True])
def test_resume_is_exact(precision, compiled):
    common = [
        "hardware=gpu",
        f"hardware.precision={precision}",
        f"hardware.compile={compiled}",
        "optimizer=gmuon",
    ]
    common += ["hardware.deterministic=true", "model.dropout=0.2", "train.ema_decay=0.9"]
    fit("unbroken", *common)
    fit("broken", *common, "train.time_limit=1e-6")
    trainer.fit(["resume=broken"])
    assert_same_run("unbroken", "broken")


@pytest.mark.parametrize("optimizer", ["adamw", "gmuon"])
def test_more_updates_need_no_more_synchronisation(optimizer):
    quiet = ["hardware=gpu", f"optimizer={optimizer}", "log.every=null", "eval.every=null", "checkpoint.every=null"]
    quiet += ["hardware.precision=bf16", "model.batchnorm=true", "train.ema_decay=0.9"]
    # The first run also starts CUDA's libraries.
    counts = [synchronisations(f"run{steps}", *quiet, f"train.max_steps={steps}") for steps in (3, 4, 24)]
    assert 0 < counts[1] == counts[2]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl_gives_one_gpus_run():
    common = ["optimizer=gmuon", "model.batchnorm=true", "log.diagnostics=true"]
    fit("one", "hardware=gpu", *common)
    fit("two", "hardware=ddp", "hardware.processes=2", "hardware.sync_batchnorm=true", *common)
    assert column("two", "train/loss") == pytest.approx(column("one", "train/loss"), rel=1e-3)


@pytest.mark.parametrize("feature", FEATURES)
def test_every_feature_gives_the_cpus_run(feature):
    for hardware in ("cpu", "gpu"):
        # That hook draws from the device's own generator.
        overrides = [line for line in FEATURES[feature] if "sampler" not in line and "spread" not in line]
        fit(hardware, *overrides, *COMMON, f"hardware={hardware}")
    for part in ("model", "task", "ema"):
        torch.testing.assert_close(checkpoint("gpu")[part], checkpoint("cpu")[part], rtol=0, atol=1e-5)
    torch.testing.assert_close(lines("gpu"), lines("cpu"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("task", [GAN, [*POINTS, "task=denoising"]], ids=["phases", "noise"])
def test_a_compiled_task_with_a_context_gives_the_same_run(task):
    fit("eager", *task, "hardware=gpu")
    fit("compiled", *task, "hardware=gpu", "hardware.compile=true")
    assert_close_runs("eager", "compiled")


@pytest.mark.parametrize("grad_dtype", ["null", "fp32"])
def test_ddp_over_nccl_gives_the_same_run_and_never_waits(grad_dtype, monkeypatch):
    """With a group of one rank, so that one GPU is enough."""
    common = [*GAN, "hardware=gpu", "optimizer=gmuon", "train.effective_batch_size=8", "train.batch_size=4"]
    common += ["log.every=null", "eval.every=null", "checkpoint.every=null", f"hardware.grad_dtype={grad_dtype}"]
    fit("plain", *common)
    monkeypatch.setattr(build_phases, "parallelise", Replicated)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        counts = [synchronisations(f"run{steps}", *common, f"train.max_steps={steps}") for steps in (3, 4, 12)]
    finally:
        torch.distributed.destroy_process_group()
    assert_close_runs("plain", "run12")
    assert 0 < counts[1] == counts[2]
