"""Hooks, and the view of the run that they get."""

from pathlib import Path

import numpy as np
import pytest
import research
import torch
from helpers import POINTS, assert_same_run, checkpoint, column, command, fit, hook, lines, outputs, summary
from PIL import Image

import trainer
from trainer.errors import RunError

DENOISING = [*POINTS, "task=denoising", "train.ema_decay=0.5"]


def with_hook(monkeypatch, **events):
    monkeypatch.setattr(research, "Own", type("Own", (), {k: staticmethod(v) for k, v in events.items()}), False)
    return hook("own", "Own")


def test_a_hook_that_draws_and_calls_the_model_changes_no_weight(monkeypatch):
    def call_it(run):
        for model in (run.model, run.ema_model):
            model(torch.randint(11, (3, 6)))
        np.random.rand()

    common = ["model.dropout=0.3", "model.batchnorm=true", "data.train.noisy=true", "train.ema_decay=0.5"]
    fit("without", *common)
    fit("with", *common, with_hook(monkeypatch, after_update=call_it, after_evaluation=call_it))
    assert_same_run("without", "with")


def test_the_view_shows_the_run_and_the_events_come_in_order(monkeypatch):
    seen, weights = [], {}

    def after_update(run):
        seen.append((run.step, "update", run.metrics.get("val/own")))
        weights.update(model=run.model.state_dict(), ema=run.ema_model.state_dict())
        assert (run.folder, run.is_first_rank, run.device.type) == (Path("run").absolute(), True, "cpu")
        assert run.task.func is research.denoising and not run.model.training and not run.ema_model.training

    def after_evaluation(run):
        seen.append((run.step, "evaluation", None))
        return {"own": run.metrics["val/loss"] * 0 + abs(run.step - 4), "vector": torch.tensor([1, 2])}

    own = with_hook(monkeypatch, after_update=after_update, after_evaluation=after_evaluation)
    result = fit("run", *DENOISING, own, "train.max_steps=5", "eval.every=2", "eval.metric=val/own", "eval.mode=min")
    assert [(step, event[0], value) for step, event, value in seen] == [
        *[(1, "u", None), (2, "u", None), (2, "e", None), (3, "u", 2)],
        *[(4, "u", 2), (4, "e", None), (5, "u", 0), (5, "e", None)],
    ]
    assert result["best"]["step"] == torch.load("run/checkpoints/best.pt")["step"] == 4
    assert (result["val/vector/0"], result["val/vector/1"]) == (1, 2)
    torch.testing.assert_close(weights, {part: checkpoint("run")[part] for part in weights}, rtol=0, atol=0)


def test_numbers_images_and_text_reach_the_run_folder_under_any_name(monkeypatch):
    def after_evaluation(run):
        run.log({"mine": torch.tensor(0.25)})
        run.log_image("../../grey", torch.tensor([[-1, 0.5], [1, 2]]))
        run.log_image("grid", torch.full((3, 3, 4, 5), 7, dtype=torch.uint8))
        run.log_text("note/1", "<b>é</b>")

    fit("run", "train.max_steps=2", with_hook(monkeypatch, after_evaluation=after_evaluation))
    assert lines("run", "mine") == [{"step": 2, "mine": 0.25}]
    grey, grid, note = sorted(Path("run/media").iterdir())
    assert np.array(Image.open(grey)).tolist() == [[0, 128], [255, 255]] and note.read_text() == "<b>é</b>"
    assert (np.array(Image.open(grid)) == 7).sum() == 3 * 3 * 4 * 5 and len(outputs("run")[1]) == 3


def test_an_ema_model_can_be_made_of_a_model_with_weight_norm(monkeypatch):
    def after_evaluation(run):
        return {"gap": (run.ema_model(torch.ones(5)) - run.model(torch.ones(5))).abs().max()}

    with pytest.warns(FutureWarning):
        model = torch.nn.utils.weight_norm(torch.nn.Linear(5, 3))
    own = with_hook(monkeypatch, after_update=after_evaluation, after_evaluation=after_evaluation)
    assert fit("run", "data=points", "train.ema_decay=0", own, model=model)["val/gap"] < 1e-6


@pytest.mark.parametrize("hardware", ["cpu", "ddp_cpu"])
def test_a_failing_hook_is_named_and_the_run_is_saved_first(hardware, capfd):
    common = [*DENOISING, f"hardware={hardware}", hook("sampler", "Sampler")]
    broken = hook("mine", "At", step=6, action="raise", rank=int(hardware == "ddp_cpu"), once="raised")
    assert command("hydra.run.dir=broken", *common, broken) == 1
    shown = capfd.readouterr().err
    assert "hooks.mine.after_update failed" in shown and shown.count("Traceback") == 1 and "research.py" in shown
    assert checkpoint("broken")["step"] == 6 and "my hook is broken" in summary("broken")["error"]
    trainer.fit(["resume=broken"])
    fit("unbroken", *common)
    assert_same_run("unbroken", "broken")


@pytest.mark.parametrize("hardware", ["cpu", "ddp_cpu"])
def test_one_ranks_hook_finishes_the_run_which_can_be_resumed(hardware):
    stop = hook("enough", "At", step=5, action="stop", rank=int(hardware == "ddp_cpu"))
    result = fit("run", stop, f"hardware={hardware}", "log.every=3")
    assert (result["status"], result["step"], result["ended_by"]) == ("finished", 5, "hooks.enough")
    assert [line["step"] for line in lines("run", "val/loss")] == [4, 5] and len(column("run", "train/loss")) == 2
    assert trainer.fit(["resume=run", "hardware=cpu"])["step"] == 12


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (lambda run: run.log({"val/loss": 1}), "run.log cannot write val/loss"),
        (lambda run: run.log_image("x", torch.zeros(8, 8, 3)), r"got shape \(8, 8, 3\)"),
        (lambda run: 0.5, "Return a dict"),
        (lambda run: {"fd": 1}, "eval.metric=val/fid is not a metric of this run. Did you mean val/fd"),
    ],
)
def test_a_slip_in_a_hook_is_explained_and_loses_nothing(event, message, monkeypatch):
    with pytest.raises(RunError, match=message):
        fit("run", with_hook(monkeypatch, after_evaluation=event), "eval.metric=val/fid", "checkpoint.every=null")
    assert checkpoint("run")["step"] == 4


def test_a_hook_without_an_event_is_refused(monkeypatch):
    with pytest.raises(trainer.UsageError, match="neither after_update"):
        fit("run", with_hook(monkeypatch, on_train_batch_end=print))
