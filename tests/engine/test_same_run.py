"""The promise: every feature gives one process's run under every split."""

import signal

import pytest
import torch
from features import COMMON, COMPILED, FEATURES
from helpers import assert_same_run, checkpoint, command, fit, hook, lines, outputs, summary

import trainer

THREE = ["hardware=ddp_cpu", "hardware.processes=3"]
HYBRID = ["hardware=fsdp_cpu", "hardware.processes=4", "hardware.shard_size=2"]
STOP = hook("stop", "At", step=4, action="SIGTERM")
# name: (the overrides of the first command, and of the resume if it is stopped)
SPLITS = {
    "accumulated": (["train.effective_batch_size=8", "train.batch_size=3"], None),
    "three ranks": (THREE, None),
    "FSDP": (["hardware=fsdp_cpu", "hardware.processes=3"], None),
    "HSDP and resumed on one process": ([STOP, *HYBRID], ["hardware=cpu"]),
    "stopped and resumed": ([STOP], []),
    "resumed on other ranks": ([STOP], ["hardware=ddp_cpu"]),
}
FEATURES = FEATURES | COMPILED
QUICK = {"accumulated", "three ranks", "stopped and resumed"}


def run(folder, feature, first, then):
    size = [] if {"model=gpt", "data=image_folder"} & {*FEATURES[feature]} else ["data.train.size=17"]
    overrides = [*size, *COMMON, *FEATURES[feature], *first]
    if then is None:
        fit(folder, *overrides)
    else:
        assert command(f"hydra.run.dir={folder}", *overrides) == 128 + signal.SIGTERM
        assert summary(folder)["step"] in (4, 5)
        trainer.fit([f"resume={folder}", *then])
    assert summary(folder)["status"] == "finished"


@pytest.mark.parametrize(
    "splits", [QUICK, pytest.param(SPLITS.keys() - QUICK, marks=pytest.mark.slow)], ids=["ddp", "shards"]
)
@pytest.mark.parametrize(
    "feature", [pytest.param(name, marks=[pytest.mark.slow] * (name in COMPILED)) for name in FEATURES]
)
def test_every_split_gives_the_run_of_one_process(feature, splits):
    run("one", feature, [], None)
    expected = checkpoint("one")
    assert summary("one")["skipped_updates"] or "spikes" not in feature
    for split in sorted(splits):
        if split == "accumulated" and ("BatchNorm" in feature or "train.batch_size=2" in FEATURES[feature]):
            continue  # another micro-batch size is another run
        run(split, feature, *SPLITS[split])
        message = {"msg": lambda text, split=split: f"{split}: {text}"}
        for part in ("step", "model", "task", "ema", "task_ema"):
            torch.testing.assert_close(checkpoint(split)[part], expected[part], rtol=0, atol=1e-5, **message)
        torch.testing.assert_close(lines(split), lines("one"), rtol=1e-5, atol=1e-5, **message)
        torch.testing.assert_close(outputs(split)[0], outputs("one")[0], rtol=0, atol=1e-5, **message)
        assert outputs(split)[1].keys() == outputs("one")[1].keys()
        if split == "stopped and resumed":
            assert_same_run("one", split)


def test_three_ranks_resume_bit_for_bit_and_on_one_process():
    stop = hook("stop", "At", step=4, action="SIGTERM", rank=0)
    run("unbroken", "phases", THREE, None)
    run("broken", "phases", [*THREE, stop], [])
    assert_same_run("unbroken", "broken")
    trainer.fit(["resume=broken/checkpoints/step_00000004.pt", "hardware=cpu", "~hooks.stop", "hydra.run.dir=one"])
    torch.testing.assert_close(lines("one")[-3:], lines("unbroken")[-3:], rtol=1e-5, atol=1e-5)
