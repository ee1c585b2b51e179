"""Real ranks, forked from one server."""

import ast
import itertools
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch
import torch.utils.checkpoint
import toys
from helpers import assert_close_runs, assert_same_run, checkpoint, column, command, fit, summary

import trainer
from trainer.launch.sweep_gpus import share_of
from trainer.parallel.launcher import first_host, launcher_rank, master_address

TWO = "hardware=ddp_cpu"
THREE = [TWO, "hardware.processes=3"]


def seen(prefix):
    """The samples of each update, over all ranks."""
    ranks = [map(ast.literal_eval, path.read_text().splitlines()) for path in sorted(Path().glob(f"{prefix}.*"))]
    return [[row for part in parts for row in part] for parts in zip(*ranks, strict=True)]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "gmuon"])
def test_every_split_gives_the_same_run(optimizer):
    common = [f"optimizer={optimizer}", "train.max_steps=20", "data.train.noisy=true"]
    fit("8", *common)
    splits = {
        "2x4": ["train.batch_size=2", "train.grad_accum=4"],
        "4x2": ["train.batch_size=4", TWO],
        "2x2x2": ["train.batch_size=2", "train.grad_accum=2", TWO],
    }
    for name, split in splits.items():
        assert fit(name, *common, *split)["world_size"] == 1 + (TWO in split)
        assert_close_runs("8", name)


def test_the_default_command_takes_the_same_samples_and_rates_on_two_ranks():
    for name, hardware in (("one", []), ("two", [TWO])):
        short = [
            "train.max_steps=3",
            "log.every=1",
            "eval.max_samples=4",
            "wandb.mode=disabled",
            "log.sample_tokens=0",
        ]
        record = [
            "task._target_=toys.Scripted",
            "~task.label_smoothing",
            "~task.shift_labels",
            f"+task.record=seen_{name}",
        ]
        trainer.fit([f"hydra.run.dir={name}", *short, *record, *hardware])
    assert seen("seen_one") == seen("seen_two") and len(seen("seen_one")[0]) == 32
    assert column("one", "lr") == column("two", "lr")


def test_a_short_last_batch_leaves_ranks_empty_and_validation_counts_each_sample_once():
    common = [
        "data.train.size=17",
        "data.train.seed=2",
        "train.drop_last=false",
        "optimizer=gmuon",
        "task=tempered",
    ]
    one = fit("one", *common)
    for name, hardware in (("two", [TWO]), ("three", THREE)):
        result = fit(name, *common, *hardware)
        assert_close_runs("one", name)
        assert result["val/right"] == one["val/right"] and column(name, "train/right") == column("one", "train/right")


def test_a_parameter_that_no_rank_uses_is_not_decayed_or_is_named():
    common = ["model.spare=true", "optimizer.weight_decay=0.5"]
    fit("one", *common)
    fit("two", *common, TWO)
    assert_close_runs("one", "two")
    with pytest.raises(Exception, match=r"spare\.weight got no gradient"):
        fit("strict", *common, TWO, "hardware.find_unused_parameters=false")


def test_synchronised_batchnorm_equals_one_ranks():
    common = ["model.batchnorm=true", "optimizer=sgd", "train.effective_batch_size=3"]
    fit("one", *common)
    fit("synced", *common, TWO)
    assert_close_runs("one", "synced")
    fit("apart", *common, TWO, "hardware.sync_batchnorm=false")
    assert column("apart", "train/loss") != pytest.approx(column("one", "train/loss"), rel=1e-3)


def test_gradients_can_travel_in_16_bits(capfd):
    fit("one", "optimizer=sgd")
    fit("two", "optimizer=sgd", TWO, "hardware.grad_dtype=bf16")
    assert column("two", "grad_norm") == pytest.approx(column("one", "grad_norm"), rel=0.02)
    assert column("two", "grad_norm") != pytest.approx(column("one", "grad_norm"), rel=1e-5)
    assert capfd.readouterr().err == ""


def test_ddp_exchanges_each_gradient_once_and_during_the_last_backward_pass():
    class Counting(toys.Net):
        def __setstate__(self, state):  # runs in each rank
            from trainer.parallel import ddp as parallel

            super().__setstate__(state)
            average, self.passes = parallel._all_reduce_in, 0

            def counted(dtype, bucket):
                is_update = Path(f"in_update.{toys.rank()}").read_text()
                with Path(f"sent.{toys.rank()}" if is_update else "checked").open("a") as file:
                    print(bucket.buffer().numel(), self.passes, self.last_done, file=file)
                return average(dtype, bucket)

            parallel._all_reduce_in = counted

        def forward(self, tokens):
            self.is_update = toys.is_training(self)
            Path(f"in_update.{toys.rank()}").write_text("x" * self.is_update)  # a check would undo an attribute
            if self.is_update:
                self.passes, self.last_done = self.passes + 1, False
            embedded = self.embedding(tokens)
            embedded.register_hook(lambda _: setattr(self, "last_done", True)) if self.training else None
            return self.head(self.norm(self.down(torch.nn.functional.gelu(self.up(embedded)))))

    torch.manual_seed(0)
    model, data = Counting(width=600), {"train_data": [toys.Tokens()[i] for i in range(1, 40) if i % 7]}
    common = ["train.effective_batch_size=8", "train.batch_size=2", "train.max_steps=3", "optimizer=sgd"]
    fit("one", *common, "model.width=600", **data)
    fit("two", *common, TWO, "hardware.grad_dtype=fp32", model=model, **data)
    assert_close_runs("one", "two")
    torch.testing.assert_close(model.state_dict(), checkpoint("two")["model"], rtol=0, atol=0)
    sent = [line.split() for line in Path("sent.1").read_text().splitlines()]
    values = sum(p.numel() for p in model.parameters()) + 2  # and the two scalars that our DDP wrapper adds
    assert sum(int(size) for size, _, _ in sent) == 3 * values
    assert {passes for _, passes, _ in sent} == {"2", "4", "6"}
    assert {passes for _, passes, done in sent if done == "False"} == {"4", "6"}  # the first update only looks


def test_reentrant_checkpointing_and_a_loss_without_a_graph_work_on_ranks():
    class Recomputing(toys.Net):
        def forward(self, tokens):
            block = torch.nn.Sequential(self.up, torch.nn.GELU(), self.down)
            x = self.embedding(tokens)
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True) if self.training else block(x)
            return self.head(self.norm(x))

    torch.manual_seed(0)
    task = ["task=tempered", "task._target_=toys.lazy_task", "train.effective_batch_size=4", "train.batch_size=1"]
    fit("two", TWO, *task, model=Recomputing())
    fit("one", "train.effective_batch_size=4")
    assert_close_runs("one", "two")


def test_weights_start_from_rank_0s():
    class Drifting(toys.Net):
        def __setstate__(self, state):

            super().__setstate__(state)
            self.up.weight.data += int(os.environ["RANK"])

    torch.manual_seed(0)
    fit("two", TWO, model=Drifting())
    fit("one")
    assert_close_runs("one", "two")


@pytest.mark.parametrize(
    "overrides",
    [
        [
            "optimizer=gmuon",
            "hardware.workers=1",
            "data.train.noisy=true",
            "train.effective_batch_size=8",
            "train.batch_size=2",
        ],
        ["hardware.processes=3", "hardware.precision=fp16", "scheduler=onecycle"],
        ["data=stream", "data.train._target_=toys.StatefulStream", "data.train.sizes=[30,9]"],
    ],
    ids=lambda overrides: overrides[0],
)
@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_and_the_resume_is_exact(overrides):
    common = [
        TWO,
        "model.dropout=0.2",
        "model.batchnorm=true",
        "train.ema_decay=0.8",
        "log.every=3",
        "task=scripted",
    ]
    fit("unbroken", *common, *overrides)
    script = ["task.at=3", "task.on_rank=1", "task.once=signalled"]
    assert command("hydra.run.dir=broken", *common, *overrides, *script) == 128 + signal.SIGTERM
    assert summary("broken")["status"] == "stopped"
    trainer.fit(["resume=broken"])
    assert_same_run("unbroken", "broken")


def test_a_run_resumes_on_another_number_of_ranks():
    common = ["optimizer=gmuon", "task=tempered", "log.every=3"]
    fit("unbroken", *common)
    fit("run", *common, TWO, "train.batch_size=2", "train.grad_accum=2", "train.time_limit=1e-6")
    trainer.fit(["resume=run", "hardware.processes=3", "train.time_limit=1e-6"])
    result = trainer.fit(["resume=run", "hardware=cpu"])
    assert (result["world_size"], result["effective_batch_size"]) == (1, 8)
    assert_close_runs("unbroken", "run")
    assert column("run", "train/right") == column("unbroken", "train/right")


def test_a_stream_that_knows_nothing_of_ranks_gives_the_same_run_on_them():
    fit("one", "data=stream")
    fit("three", "data=stream", *THREE)
    assert_close_runs("one", "three")


def test_a_sharded_stream_is_read_whole_when_one_rank_runs_dry():
    overrides = ["data=stream", "data.train.sizes=[18,5]", "data.train.by_worker=false", "train.max_steps=5"]
    fit("run", TWO, *overrides, "task=scripted", "task.record=seen")
    inputs = toys.Tokens(100).inputs.tolist()
    for rank, expected in enumerate((inputs[:18], inputs[50:55])):
        lines = Path(f"seen.{rank}").read_text().splitlines()
        fillers = [inputs[:2]] * 3 * rank  # its three passes after it has run dry, at weight zero
        assert [row for line in lines for row in ast.literal_eval(line)] == [*expected, *itertools.chain(*fillers)]


@pytest.mark.parametrize(
    ("overrides", "message", "has_folder"),
    [
        (["model.fail_on_rank=1"], "ValueError: my model is broken", False),
        (["task.at=3", "task.action=raise", "task.on_rank=1"], "ValueError: my task is broken", True),
        (["task.at=3", "task.action=raise", "task.on_rank=0"], "ValueError: my task is broken", True),
        (
            ["task.at=3", "task.action=SIGKILL", "task.on_rank=0", "hardware.workers=1"],
            "Rank 0 was killed",
            True,
        ),
        (["task.at=3", "task.action=SIGKILL", "task.on_rank=1"], "Rank 1 was killed by SIGKILL", True),
        (["optimizer=sgd", "optimizer.lr=1e30", "train.clip_grad_norm=null"], "diverged", True),
    ],
)
def test_a_rank_that_dies_is_reported_once_and_takes_the_others_with_it(overrides, message, has_folder, capfd):
    assert command("hydra.run.dir=run", TWO, "task=scripted", *overrides) == 1
    shown = "".join(capfd.readouterr())
    assert shown.count(message) == 1 and shown.count("Traceback") <= 1 and "Connection" not in shown
    assert Path("run").exists() == has_folder
    if has_folder:
        assert summary("run")["status"] == "failed" and message in summary("run")["error"]
    assert not [rank for helper in psutil.Process().children() for rank in helper.children()]


def test_a_mistake_that_the_ranks_find_is_shown_once(capfd):
    assert command(TWO, "train.effective_batch_size=99") == 2
    assert capfd.readouterr().err.count("fewer than one batch") == 1
    assert not list(Path().iterdir())


def test_slurms_variables(monkeypatch):
    for key, value in {"SLURM_PROCID": 5, "SLURM_NTASKS": 8, "SLURM_LOCALID": 1, "SLURM_JOB_ID": 7}.items():
        monkeypatch.setenv(key, str(value))
    assert launcher_rank() is None  # a batch script, without srun
    for key, value in {"NUM_TASKS": "8", "TASKS_PER_NODE": "4(x2)", "NODELIST": "gpu[03-04]"}.items():
        monkeypatch.setenv(f"SLURM_STEP_{key}", value)
    rank_info = launcher_rank()
    assert (rank_info.rank, rank_info.world_size, rank_info.local_rank, rank_info.local_world_size) == (5, 8, 1, 4)
    assert master_address()[0] == "gpu03"
    assert first_host("a1,b[2,4]") == "a1" and first_host("r[1-2]n[07,09],x") == "r1n07"


def test_parallel_jobs_share_the_gpus():
    assert [share_of(list("0123"), slot, 2) for slot in range(2)] == [["0", "2"], ["1", "3"]]
    assert [share_of(list("01"), slot, 3) for slot in range(3)] == [["0"], ["1"], ["0"]]
