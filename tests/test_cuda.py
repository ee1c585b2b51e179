"""The engine on CUDA GPUs."""

import warnings

import pytest
import torch
from helpers import assert_close_runs, assert_same_run, column, fit

import trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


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
    counts = []
    quiet = [
        "hardware=gpu",
        f"optimizer={optimizer}",
        "log.every=null",
        "eval.every=null",
        "checkpoint.every=null",
    ]
    for steps in (3, 4, 24):  # the first run also starts CUDA's libraries
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                fit(f"run{steps}", *quiet, "hardware.precision=bf16", f"train.max_steps={steps}")
        finally:
            torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("synchroniz" in str(warning.message) for warning in caught))
    assert 0 < counts[1] == counts[2]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl_gives_one_gpus_run():
    common = ["optimizer=gmuon", "model.batchnorm=true", "log.diagnostics=true"]
    fit("one", "hardware=gpu", *common)
    fit("two", "hardware=ddp", "hardware.processes=2", "hardware.sync_batchnorm=true", *common)
    assert column("two", "train/loss") == pytest.approx(column("one", "train/loss"), rel=1e-3)
