"""DDP and FSDP on CUDA, over NCCL with a rank on each GPU.

With one GPU, two ranks share it over gloo for DDP. FSDP, which can crash over gloo there, gets an NCCL group of one.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ENV, GAN, checkpoint, fit, lines

import trainer
from trainer.launch import rank
from trainer.parallel import ranks
from trainer.parallel.fsdp.strategy import FSDP

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

COMMON = ["hardware.device=cuda", "hardware.deterministic=true", "optimizer=gmuon", "train.ema_decay=0.8"]
COMMON += ["train.max_steps=8", "train.effective_batch_size=8", "log.diagnostics=true"]
CASES = {
    "blocks": ["model=deep", "train.batch_size=2", "hardware.recompute=true", "hooks.meddler._target_=deep.Meddler"],
    "phases": GAN,
    "bf16": ["model=gpt", "model.n_embd=32", "hardware.precision=bf16"],
    "fp16": ["model=gpt", "model.n_embd=32", "hardware.precision=fp16"],
    "compiled": ["model=gpt", "model.n_embd=32", "model.n_layer=2", "hardware.compile=true", "optimizer=adamw"],
}
SPLITS = {"ddp": "hardware.shard_size=null", "fsdp": "hardware.shard_size=all"}


def sharding_over_one_rank(ranks, device, hardware):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    ranks._timeout_seconds = ranks.patience_seconds = 60
    return FSDP(ranks, device, hardware, shards=1)


def be_a_rank(split):
    if torch.cuda.device_count() == 1 and split == "fsdp":
        rank.choose_strategy = sharding_over_one_rank
    elif torch.cuda.device_count() == 1:  # which NCCL refuses
        start = torch.distributed.init_process_group
        torch.distributed.init_process_group = lambda backend, **options: start("gloo", **options)
        ranks._check_agreement = lambda introductions: None
    for case, overrides in CASES.items():
        fit(case, "hardware=multinode", *COMMON, *overrides, SPLITS[split])
        if case == "blocks":
            trainer.fit([f"resume={next(Path(case).glob('checkpoints/step_00000004*'))}", "hydra.run.dir=resumed"])


@pytest.mark.parametrize("split", SPLITS)
def test_ranks_give_one_gpus_run(split):
    size = max(1 if split == "fsdp" else 2, torch.cuda.device_count())
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={size}"]
    subprocess.run([sys.executable, *torchrun, __file__, split], env=ENV, check=True, timeout=240)
    for case, overrides in CASES.items():
        fit(f"one_{case}", "hardware=gpu", *COMMON, *overrides, "hardware.compile=false")
        tolerance = {"rtol": 0.05, "atol": 0.02} if case.endswith("16") else {"rtol": 1e-4, "atol": 1e-5}
        torch.testing.assert_close(lines(case), lines(f"one_{case}"), **tolerance)
        torch.testing.assert_close(checkpoint(case)["model"], checkpoint(f"one_{case}")["model"], **tolerance)
    torch.testing.assert_close(checkpoint("resumed")["model"], checkpoint("blocks")["model"], rtol=0, atol=0)


if __name__ == "__main__":
    be_a_rank(sys.argv[1])
