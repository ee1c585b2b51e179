"""A branch with another effective batch or other data, and a run that is started anew."""

import contextlib
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_close_runs, assert_same_run, checkpoint, column, fit, hook, summary

import trainer
from trainer.cli import train
from trainer.errors import UsageError

AT_4 = "resume=base/checkpoints/step_00000004.pt"
GPT = ["model=gpt", "model.n_layer=1", "model.n_embd=8", "model.n_head=2", "log.sample_tokens=0", "data.block_size=8"]


def seen(name):
    return [row for line in Path(f"{name}.0").read_text().splitlines() for row in json.loads(line)]


@pytest.mark.parametrize("data", [[], ["data=stream", "data.train.by_worker=false"]], ids=["map", "stream"])
@pytest.mark.parametrize("size", [3, 12])
def test_another_batch_takes_the_next_samples_of_the_same_order(size, data):
    common = ["task=scripted", "train.drop_last=false", *data]
    fit("base", *common, f"task.record={Path('rows').absolute()}", "train.max_steps=40")
    expected = seen("rows")[32:] if not data else seen("rows")[28:]
    Path("rows.0").unlink()
    trainer.fit([AT_4, f"train.effective_batch_size={size}", "train.max_steps=14", "hydra.run.dir=branch"])
    assert len(seen("rows")) > 8 * size and seen("rows") == expected[: len(seen("rows"))]


def test_it_keeps_the_optimizers_state_scales_the_rate_and_resumes_on_any_ranks(capsys):
    fit("base", "scheduler=noop", "optimizer.blr=0.1", "lr_scaling.rule=sqrt")
    larger = [AT_4, "train.effective_batch_size=18"]
    trainer.fit([*larger, "hydra.run.dir=branch"])
    before, after = (0.1 * math.sqrt(size / 256) for size in (8, 18))
    shown = capsys.readouterr().out
    assert f"jumps from {before:.3g} to {after:.3g}" in shown and "effective_batch_size: 8 → 18" in shown
    assert column("branch", "lr") == pytest.approx([after] * 8) and summary("branch")["samples"] == 4 * 8 + 8 * 18
    assert checkpoint("branch")["optimizer"]["state"][0]["step"] == 12

    train([*larger, "hydra.run.dir=broken", hook("stop", "At", step=7, action="SIGTERM")])
    trainer.fit(["resume=broken"])
    assert_same_run("branch", "broken")
    trainer.fit([*larger, "hydra.run.dir=shards", "hardware=fsdp_cpu"])
    assert_close_runs("branch", "shards")


def test_a_run_is_annealed_on_other_data_of_the_same_tokenizer():
    Path("web.txt").write_text("abcdefg " * 200)
    Path("better.txt").write_text("xy" * 400)
    fit("base", *GPT, "data=text", "data.path=web.txt", "scheduler=constant", "optimizer.lr=0.03")
    anneal = [AT_4, "data.path=better.txt", "scheduler=linear", "train.max_steps=30"]
    assert trainer.fit([*anneal, "hydra.run.dir=annealed"])["val/accuracy"] == 1
    assert checkpoint("annealed")["optimizer"]["state"][0]["step"] == 30
    assert column("annealed", "lr") == pytest.approx(list(np.linspace(0.03, 0, 27)[:-1]))
    with pytest.raises(UsageError, match="has changed"):
        trainer.fit(["resume=base", "data.path=better.txt", "train.max_steps=30"])
    with pytest.raises(UsageError, match="tokenizer"):
        trainer.fit([*anneal, "data.tokenizer=chars", "hydra.run.dir=other"])


def write_texts():
    for seed, name in enumerate(("train", "one", "other")):
        Path(f"{name}.txt").write_text("".join(np.random.default_rng(seed).choice(list("abcdefg "), 2000)))


def test_other_validation_data_leaves_the_order_of_the_training_data_alone():
    write_texts()
    fit("base", *GPT, "data=text", "data.path=train.txt", "data.val_path=one.txt")
    trainer.fit([AT_4, "data.val_path=other.txt", "hydra.run.dir=branch"])
    assert column("branch", "train/loss") == column("base", "train/loss")[4:]


@pytest.mark.parametrize(
    ("before", "now", "leaks"),
    [
        ("data.val_fraction=0", "data.val_fraction=0.1", True),
        ("data.val_path=one.txt", "data.val_path=null", True),
        ("data.val_fraction=0.2", "data.val_fraction=0.1", False),
    ],
)
def test_a_branch_holds_out_nothing_that_was_trained_on(before, now, leaks):
    write_texts()
    fit("base", *GPT, "data=text", "data.path=train.txt", before)
    with pytest.raises(UsageError, match="were trained on 100% of it") if leaks else contextlib.nullcontext():
        assert trainer.fit([AT_4, now, "hydra.run.dir=branch"])["status"] == "finished"


def test_checkpoints_at_multiples_of_keep_every_stay():
    fit("run", "checkpoint.every=2", "checkpoint.keep=1", "checkpoint.keep_every=5")
    assert sorted(int(path.stem[5:]) for path in Path("run/checkpoints").glob("step_*")) == [5, 10, 12]


def test_a_runs_config_starts_the_same_run_anew():
    fit("first", "optimizer=gmuon", "train.ema_decay=0.9", "seed=3", "+note='a \\${b}'")
    before = Path("first/summary.json").read_bytes()
    again = ["--config-path", "first", "--config-name", "config"]
    assert train([*again, "hydra.run.dir=second"]) == 0 and Path("first/summary.json").read_bytes() == before
    assert_same_run("first", "second")
    assert train([*again, "seed=4"]) == 0
    (third,) = Path("outputs").glob("*/*")
    assert not torch.equal(checkpoint(third)["model"]["up.weight"], checkpoint("first")["model"]["up.weight"])
