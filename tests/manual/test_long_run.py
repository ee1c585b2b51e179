"""docs/long-runs.md, followed at a tiny size, with CPU ranks in the place of srun's."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, checkpoint, hook, lines, summary
from safetensors.torch import load_file

from trainer.cli import train
from trainer.cli.export import main as export
from trainer.cli.runs import main as runs

SMALLER = {
    "block_size: 4096, vocab_size: 50304": "block_size: 8, vocab_size: 40",
    "end_token: 50256": "end_token: 0",
    "n_layer: 36, n_embd: 4096, n_head: 32, n_kv_head: 8": "n_layer: 2, n_embd: 16, n_head: 4, n_kv_head: 2",
    "n_embd: 512, n_head: 4": "n_embd: 8, n_head: 2",
    "warmup_steps: 2000": "warmup_steps: 2",
    "1.0e+12, effective_batch_size: 1024": "768, effective_batch_size: 8",
    "hardware: {": "hardware: {precision: fp32, ",
    "shard_size: 8": "shard_size: 2",
    "every: 500, keep_every: 10000": "every: 2, keep_every: 4",
    "step_00200000": "step_00000008",
    "effective_batch_size=2048": "effective_batch_size=16",
    "max_steps=210000": "max_steps=14",
    "hardware=multinode": "hardware.device=cpu",
}


@pytest.mark.slow
def test_the_page_does_what_it_says(store, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    page = (ROOT / "docs/long-runs.md").read_text().replace("my-bucket", store.bucket).replace("\\\n", "")
    for large, small in SMALLER.items():
        assert large in page
        page = page.replace(large, small)
    experiment, *commands = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    words = (re.search(r"trainer-\w+ ([^&\n]*)", block)[1] for block in commands)
    plan, start, watch, go_on, anneal, exporting = map(shlex.split, words)
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/big.yaml").write_text(experiment)
    for seed, folder in enumerate(["fineweb", "textbooks"]):
        Path(folder).mkdir()
        for name, ids in zip(
            ["val_0", "train_1", "train_2"], np.random.default_rng(seed).integers(1, 40, (3, 700)), strict=True
        ):
            np.where(ids % 7, ids, 0).astype(np.uint16).tofile(f"{folder}/{name}.bin")

    assert train(plan) == 0 and "64 ranks" in capfd.readouterr().out
    kill = hook("kill", "At", step=7, action="SIGKILL", rank=1, once=Path("killed").absolute())
    assert train([*start, "hardware.processes=4", kill]) == 1
    assert runs(watch) == 0 and re.search(r"runs/big +failed", capfd.readouterr().out)
    shutil.rmtree("runs")
    assert train([*go_on, "hardware.processes=2"]) == 0 and "resuming from" in capfd.readouterr().out
    alone = ["hardware.shard_size=null", "checkpoint.mirror=null", "hydra.run.dir=alone"]
    assert train([*start[:3], *alone]) == 0
    torch.testing.assert_close(lines("runs/big"), lines("alone"), rtol=1e-4, atol=1e-5)

    assert train(anneal) == 0 and summary("runs/annealed")["tokens"] == 8 * (8 * 8 + 6 * 16)
    assert export(exporting) == 0
    torch.testing.assert_close(load_file("big.safetensors"), checkpoint("runs/annealed")["model"], rtol=0, atol=0)


def test_the_batch_script_requeues_its_job_once_the_run_has_saved():
    script = re.search(r"#!/bin/bash.*?(?=```)", (ROOT / "docs/long-runs.md").read_text(), re.DOTALL)[0]
    slurm = """
        srun() { trap 'sleep 0.3; echo saved; exit 138' USR1; echo $BASHPID > step; kill -USR1 $$
            while :; do sleep 0.05; done; }
        scancel() { kill -USR1 "$(cat step)"; }
        scontrol() { echo "$@"; }
    """
    done = subprocess.run(
        ["bash", "-c", slurm + script], env=os.environ | {"SLURM_JOB_ID": "7"}, capture_output=True, timeout=60
    )
    assert done.stdout == b"saved\nrequeue 7\n"
