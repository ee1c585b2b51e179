"""The engine on CUDA GPUs."""

import re
import warnings

import pytest
import torch
from features import COMMON, FEATURES, GPT
from helpers import GAN, POINTS, assert_close_runs, assert_same_run, checkpoint, command, fit, hook, lines, summary

import trainer
from trainer.parallel.ddp import DDP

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


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.batchnorm=true"],
        ["model.batchnorm=true", "optimizer=gmuon", "train.batch_size=4"],
        [*GPT, "model.vocab_size=4096"],
        FEATURES["ramps and a late layer"],
        FEATURES["token shards, masked documents, grouped queries and z-loss"],
    ],
    ids=["adamw", "gmuon", "a large vocabulary", "a whole batch with ramps", "masked documents"],
)
def test_more_updates_need_no_more_synchronisation(overrides):
    quiet = [*overrides, "hardware=gpu", "log.every=null", "eval.every=null", "checkpoint.every=null"]
    quiet += ["hardware.precision=bf16", "train.ema_decay=0.9", "log.sample_tokens=0"]
    # The first run also starts CUDA's libraries. The other two repeat the checks equally often, last after update 16.
    counts = [synchronisations(f"run{steps}", *quiet, f"train.max_steps={steps}") for steps in (8, 17, 32)]
    assert 0 < counts[1] == counts[2]


@pytest.mark.parametrize("feature", FEATURES)
def test_every_feature_resumes_exactly(feature):
    common = [*COMMON, *FEATURES[feature], "hardware=gpu", "hardware.deterministic=true"]
    fit("unbroken", *common)
    command("hydra.run.dir=broken", *common, hook("stop", "At", step=4, action="SIGTERM"))
    assert summary("broken")["step"] <= 5 < trainer.fit(["resume=broken"])["step"]
    assert_same_run("unbroken", "broken")


# Dropout's masks come from the device's own generator.
@pytest.mark.parametrize("feature", [name for name in FEATURES if not re.search("dropout|same from a stream", name)])
def test_every_feature_gives_the_cpus_run(feature):
    # That hook, and what is turned off here, draw from the device's own generator too.
    overrides = [line for line in FEATURES[feature] if "sampler" not in line and "spread" not in line]
    overrides += ["+task.global_noise=0"] * ("task=matching" in overrides)
    overrides += ["model.dropout=0"] * ("model=two_towers" in overrides)
    for hardware in ("cpu", "gpu"):
        fit(hardware, *COMMON, *overrides, f"hardware={hardware}")
    for part in ("model", "task", "ema"):
        torch.testing.assert_close(checkpoint("gpu")[part], checkpoint("cpu")[part], rtol=0, atol=1e-5)
    torch.testing.assert_close(lines("gpu"), lines("cpu"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("task", [GAN, [*POINTS, "task=denoising"]], ids=["phases", "noise"])
def test_compiled_blocks_under_a_task_with_a_context_give_the_same_run(task):
    fit("eager", *task, "hardware=gpu")
    fit("compiled", *task, "hardware=gpu", "hardware.compile=true")
    assert_close_runs("eager", "compiled")


@pytest.mark.parametrize(
    "overrides",
    [
        [*FEATURES["token shards, masked documents, grouped queries and z-loss"], "data.vocab_size=4096"],
        FEATURES["chat"],
        [*GPT, "model.dropout=0.2"],
    ],
    ids=["FlexAttention and the chunked loss", "packed rows", "dropout"],
)
def test_a_compiled_gpt_gives_the_same_run_with_and_without_a_graph(overrides):
    common = [*overrides, "model.n_layer=2", "model.n_embd=32", "hardware=gpu", "hardware.precision=bf16"]
    common += ["hardware.deterministic=true"]
    fit("eager", *common)
    fit("compiled", *common, "hardware.compile=true")
    fit("unreplayed", *common, "hardware.compile=true", "hardware.cuda_graph=false")
    torch.testing.assert_close(lines("compiled"), lines("eager"), rtol=0.05, atol=0.02)
    assert_same_run("compiled", "unreplayed")


@pytest.mark.parametrize("grad_dtype", ["null", "fp32"])
def test_ddp_over_nccl_gives_the_same_run_and_never_waits(grad_dtype, monkeypatch):
    """With a group of one rank, so that one GPU is enough."""
    common = [*GAN, "hardware=gpu", "optimizer=gmuon", "train.effective_batch_size=8", "train.batch_size=4"]
    common += ["log.every=null", "eval.every=null", "checkpoint.every=null", f"hardware.grad_dtype={grad_dtype}"]
    fit("plain", *common)
    monkeypatch.setattr("trainer.launch.rank.choose_strategy", DDP)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        counts = [synchronisations(f"run{steps}", *common, f"train.max_steps={steps}") for steps in (3, 4, 12)]
    finally:
        torch.distributed.destroy_process_group()
    assert_close_runs("plain", "run12")
    assert 0 < counts[1] == counts[2]


@pytest.mark.parametrize("optimizer", ["adamw", "gmuon"])
def test_a_gpu_that_runs_out_of_memory_gives_the_same_run(optimizer):
    """With torch's allocator held to 1 GiB. A pass of all samples needs about three."""
    common = ["hardware=gpu", "model=gpt", "model.n_embd=256", "data.train.size=8192", "train.max_steps=3"]
    common += ["hardware.deterministic=true"]
    common += ["train.effective_batch_size=8192", f"optimizer={optimizer}", "eval.batch_size=8"]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
    try:
        size = fit("auto", *common, "train.batch_size=auto")["micro_batch_size"]
        recomputed = fit("recomputed", *common, "train.batch_size=auto", "hardware.recompute=true")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 1 < size < min(8192, recomputed["micro_batch_size"])
    # In the micro-batches that were found, as Muon magnifies the rounding of another split of these low-rank gradients.
    for folder in ("auto", "recomputed"):
        fit(f"roomy_{folder}", *common, f"train.batch_size={summary(folder)['micro_batch_size']}")
        torch.testing.assert_close(lines(folder), lines(f"roomy_{folder}"), rtol=1e-4, atol=1e-5)
