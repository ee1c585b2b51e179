"""A resume has the run's own folder and mirror, the last value of each key, and the same next samples."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, column, command, fit, summary
from torch import nn

import trainer
from trainer import UsageError

SOON = "train.time_limit=1e-6"


def test_a_key_that_is_given_twice_resumes_with_its_last_value():
    twice = ["optimizer.lr=0.01", "optimizer.lr=0.001", "resume=auto"]
    fit("unbroken", *twice), fit("run", *twice, SOON), fit("run", *twice)
    assert summary("run")["lr"] == 0.001
    assert_same_run("run", "unbroken")


def test_the_jobs_of_a_resumed_sweep_keep_their_own_mirrors():
    sweep = ["-m", "seed=0,1", "resume=auto", "hydra.sweep.dir=sweep", "checkpoint.mirror=mirror"]
    assert command(*sweep, SOON) == command(*sweep) == 0
    assert [summary(job)["step"] for job in sorted(Path("mirror").iterdir())] == [12, 12]


def test_a_second_run_does_not_take_over_the_mirror_of_the_first():
    shared = ["resume=auto", "checkpoint.mirror=mirror"]
    fit("first", *shared, "optimizer.lr=0.001", SOON)
    with pytest.raises(UsageError, match="another run"):
        fit("second", *shared, "optimizer.lr=0.01")
    assert fit("second", "resume=auto", "checkpoint.mirror=own", "optimizer.lr=0.01")["lr"] == 0.01
    assert trainer.fit(["resume=first"])["lr"] == summary("mirror")["lr"] == 0.001


def test_a_mirror_writes_over_no_file_of_the_users():
    Path("mirror/checkpoints").mkdir(parents=True)
    Path("mirror/checkpoints/best.pt").write_text("mine")
    with pytest.raises(UsageError, match="mirror"):
        fit("run", "checkpoint.mirror=mirror")
    assert Path("mirror/checkpoints/best.pt").read_text() == "mine"


def test_a_cut_best_checkpoint_does_not_block_recovery_and_a_dry_run_looks_in_the_mirror(capsys):
    keys = ["resume=auto", "checkpoint.mirror=mirror", "hooks.stop={_target_:research.At,step:6,action:SIGTERM}"]
    assert command("hydra.run.dir=run", *keys) == 143
    step = summary("run")["step"]
    shutil.rmtree("run")
    Path("mirror/checkpoints/best.pt").write_bytes(Path("mirror/checkpoints/best.pt").read_bytes()[:1000])
    capsys.readouterr()
    fit("run", *keys, "dry_run=true")
    assert f"step {step}" in capsys.readouterr().out and not Path("run").exists()
    fit("run", *keys), fit("unbroken")
    assert column("run", "train/loss") == column("unbroken", "train/loss")


def squares(model, batch):
    return model(batch["x"][:, None] / 400).square().sum(), len(batch["x"]), {"x": batch["x"].sum()}


def test_a_stream_with_a_shuffle_buffer_goes_on_with_the_same_samples():
    rows = pytest.importorskip("datasets").Dataset.from_dict({"x": range(400)})

    def objects():
        stream = rows.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=50)
        return {"model": nn.Linear(1, 1), "task": squares, "train_data": stream}

    fit("unbroken", **objects()), fit("run", "train.max_steps=5", **objects())
    trainer.fit(["resume=run", "train.max_steps=12"], **objects())
    assert column("run", "train/x") == column("unbroken", "train/x")


class Acting(torch.utils.data.IterableDataset):
    def __init__(self, policy):
        self.policy = policy

    def __iter__(self):
        for seed in range(1000):
            x = torch.randn(32, 4, generator=torch.Generator().manual_seed(seed))
            yield from zip(x, self.policy(x).detach() + x[:, :1], strict=True)


def test_a_stream_that_calls_the_model_is_refused_in_a_worker_and_where_it_would_resume_otherwise():
    def objects():
        torch.manual_seed(0)
        return {"model": (model := nn.Linear(4, 1)), "train_data": Acting(model)}

    with pytest.raises(UsageError, match="rollout"):
        fit("worker", "task=regression", "hardware.workers=1", **objects())
    fit("run", "task=regression", "train.max_steps=6", **objects())
    with pytest.raises(UsageError, match=r"checkpoint\.exact_stream"):
        trainer.fit(["resume=run", "train.max_steps=12"], **objects())
