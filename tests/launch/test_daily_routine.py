"""Debug runs, fewer samples, periods in epochs, and what `trainer.fit` is given beside a model and data."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from features import CHAT, GPT
from helpers import POINTS, checkpoint, column, fit, lines, options
from research import mlp
from torch import nn
from toys import Points, is_training, stack_pairs

import trainer
from trainer import UsageError
from trainer.loading import RaggedDataset

CLASSES = [*POINTS, "task=classification"]


@pytest.mark.parametrize("more", [[], ["hardware=fsdp_cpu"], ["optimizer=schedule_free", "train.ema_decay=0.5"]])
def test_a_fast_debug_run_touches_every_part_and_nothing_outside(more, capfd):
    keys = ["train.max_steps=5000", "data.test={_target_:toys.Points,size:500}", "eval.predictions=true", *more]
    result = fit("run", *CLASSES, *keys, "train.debug=fast", "wandb.mode=offline", "checkpoint.mirror=mirror")
    assert (result["step"], result["status"]) == (2, "finished") and {"val/loss", "test/loss"} <= result.keys()
    assert "step_00000002" in capfd.readouterr().out and checkpoint("run")["step"] == 2
    assert not (Path("run/wandb").exists() or Path("mirror").exists())
    assert Path("run/predictions/test.safetensors").stat().st_size < 500 * 8


@pytest.mark.parametrize("scheduler", sorted({*options("scheduler")} & {"cosine", "linear", "constant", "wsd", "myle"}))
@pytest.mark.parametrize("trial", [["train.max_steps=1"], ["train.debug=overfit"]])
def test_a_debug_run_is_not_refused_for_its_warm_up(scheduler, trial):
    assert fit("run", f"scheduler={scheduler}", "scheduler.warmup_steps=100", *trial)["status"] == "finished"


class Noting:
    def __init__(self):
        self.batches = []

    def __call__(self, model, batch):
        if is_training(model):
            self.batches.append(batch[0][:, 0].tolist())
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]), {}


def batches_of(folder, *overrides):
    fit(folder, *overrides, model=mlp(), task=(task := Noting()), train_data=Points())
    return task.batches


def test_overfitting_repeats_the_runs_first_batch():
    assert batches_of("overfit", "train.debug=overfit") == batches_of("run")[:1] * 12


def test_fewer_samples_are_one_draw_for_any_seed_and_make_an_epoch():
    first, other = (batches_of(f"run{seed}", "train.max_samples=16", f"seed={seed}") for seed in (0, 1))
    drawn = {*first[0], *first[1]}
    assert len(drawn) == 16 and {x for batch in first + other for x in batch} == drawn != {*Points().x[:16, 0].tolist()}
    assert {*batches_of("fewer", "train.max_samples=8")[0]} < drawn and column("run0", "epoch")[-1] == 6


def test_evaluating_and_saving_by_epoch():
    fit("run", "eval.every=epoch", "checkpoint.every=epoch")
    assert [line["step"] for line in lines("run", "val/loss")] == [5, 10, 12]
    assert [int(path.stem[5:]) for path in sorted(Path("run/checkpoints").glob("step_*"))] == [5, 10, 12]
    assert trainer.fit(["resume=run", "train.max_steps=15"])["step"] == 15


@pytest.mark.parametrize("key", ["eval.every=epoch", "checkpoint.every=epoch", "train.max_samples=8"])
def test_a_stream_has_no_epochs_and_no_draw(key):
    with pytest.raises(UsageError, match="stream"):
        fit("run", "data=stream", key)


@pytest.mark.parametrize("hardware", ["cpu", "ddp_cpu"])
def test_fit_takes_hooks_and_a_collate_function_that_cannot_be_imported(hardware):
    class Counting:
        calls = 0

        def after_update(self, run):
            self.calls += 1
            run.log({"calls": self.calls})

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    def objects():
        return {"hooks": {"counting": Counting()}, "collate_fn": lambda samples: stack_pairs(samples, scale=2)}

    fit(
        "run",
        *CLASSES,
        f"hardware={hardware}",
        "scheduler=noop",
        "train.max_steps=8",
        "eval.metric=val/accuracy",
        **objects(),
    )
    for name in objects():
        with pytest.raises(UsageError, match="This run was given"):
            trainer.fit(["resume=run", "train.max_steps=12"], **objects() | {name: None})
    trainer.fit(["resume=run", "train.max_steps=12"], **objects())
    fit("configured", *CLASSES, "scheduler=noop", "data.collate={_target_:toys.stack_pairs,scale:2}")
    assert column("run", "calls") == list(range(1, 13))
    torch.testing.assert_close(checkpoint("run")["model"], checkpoint("configured")["model"])
    with pytest.raises(UsageError, match=r"data\.collate is in the config"):
        fit("both", "data.collate=toys.stack_pairs", **objects())


def test_a_given_model_is_evaluated_as_it_is():
    model, data = nn.Linear(5, 3), Points(9)
    loss = F.cross_entropy(model(data.x), data.y).item()
    result = fit("run", "task=classification", "eval.only=true", model=model, train_data=Points(), val_data=data)
    assert result["val/loss"] == pytest.approx(loss) == F.cross_entropy(model(data.x), data.y).item()


def test_chat_rows_train_for_a_number_of_tokens_and_have_predictions():
    keys = [*GPT, "data=chat", f"data.path={CHAT}", "data.block_size=48", "eval.predictions=true", "eval.batch_size=1"]
    result = fit("run", *keys, "train.max_tokens=1000")
    assert 1000 <= result["tokens"] < 1000 + 8 * 48 and Path("run/predictions/val.safetensors").exists()


def test_a_ragged_data_set_may_give_its_lengths_as_a_list():
    class Rows(RaggedDataset, Points):
        __getitem__ = Points.__getitem__

        def lengths(self, indices):
            return [1 + int(index) % 3 for index in indices]

    keys = ["task=classification", "train.batch_size=3", "train.max_tokens=100"]
    assert fit("run", *keys, model=mlp(), train_data=Rows())["step"] == 7


@pytest.mark.parametrize("debug", ["fast", "overfit"])
def test_a_debug_run_is_never_taken_for_the_real_one(debug):
    fit("run", f"train.debug={debug}", "resume=auto")
    with pytest.raises(UsageError, match=f"holds a run with train.debug={debug}"):
        fit("run", "resume=auto")


def test_early_stopping_counts_the_samples_that_were_seen_and_spares_overfitting():
    keys = ["eval.patience=1", "eval.every=1", "eval.mode=max"]
    result = fit("run", *keys)
    assert result["samples"] == 8 * result["step"] < 8 * 12
    assert fit("overfit", *keys, "train.debug=overfit")["step"] == 12
