import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import research
import torch
import torchmetrics
import toys
from helpers import POINTS, checkpoint, fit

from trainer import UsageError


def with_task(monkeypatch, task):
    monkeypatch.setattr(research, "denoising", task)
    return [*POINTS, "task=denoising"]


def test_a_metric_of_some_batches_is_the_mean_over_those_and_a_vector_is_logged_by_parts(monkeypatch):
    calls = itertools.count()

    def task(model, batch):
        size = len(batch[0])
        is_due = next(calls) % 5 == 1 if model.training else size != 8
        rare = {"rare": torch.tensor(1.75 * size)} if is_due else {}
        return toys.plain_task(model, batch)[0], size, {"pair": np.array([size, 2 * size]), **rare}

    result = fit("run", *with_task(monkeypatch, task), "log.every=10", "train.max_steps=10")
    for kind in ("train", "val"):
        assert [result[f"{kind}/{name}"] for name in ("rare", "pair/0", "pair/1")] == [1.75, 1, 2]


def rewarded(model, batch, context):
    """Each row has a reward of a quarter, whether it has any targets or not."""
    loss, count, _ = toys.plain_task(lambda inputs: model(inputs).transpose(1, 2), batch)
    count, rows = (batch[1] != -100).sum(), len(batch[1])
    metrics = {"reward": (rows / 4, rows), "empty": ((batch[1] == -100).all(1).sum(), rows), "never": (0, 0)}
    return loss, count, metrics | ({"later": (context.step * rows, rows)} if context.training else {})


REWARDED = ["task=denoising", f"task._target_={__name__}.rewarded", "train.effective_batch_size=40"]


@pytest.mark.parametrize("split", [[], ["train.batch_size=1", "train.max_steps=2"]])
def test_a_pair_is_divided_by_its_own_count(split):
    result = fit("run", *REWARDED, *split)
    assert (result["train/reward"], result["val/reward"]) == (0.25, 0.25) and "train/never" not in result
    assert (result["train/empty"], result["val/empty"]) == (6 / 40, 3 / 21)


class Logging:
    def after_update(self, run):
        run.log({"distance": abs(run.step - 8)})


@pytest.mark.parametrize(
    ("metric", "mode", "step"), [("train/later", "max", 12), ("train/later", "min", 4), ("distance", "min", 8)]
)
def test_any_logged_metric_can_choose_the_best_checkpoint(metric, mode, step):
    keys = [f"eval.metric={metric}", f"eval.mode={mode}", f"hooks.own._target_={__name__}.Logging", "log.every=null"]
    assert fit("run", *REWARDED, *keys, "data.val=null")["best"]["step"] == checkpoint("run", "best*")["step"] == step


def test_a_slip_in_the_name_of_a_training_metric_is_refused():
    with pytest.raises(UsageError, match="Did you mean train/later"):
        fit("run", *REWARDED, "eval.metric=train/latter", "eval.mode=max")


class Naming:
    def __call__(self, model, batch, context):
        names = [f"{x:.2f}" for x in batch[0][:, 0]]
        context.collect(preds=names, target=[name[:-1] + "0" for name in names], boxes=[{"x": x} for x in batch[0]])
        return model(batch[0]).square().sum(), len(names), {}

    def finalize(self, means, collected):
        errors = torchmetrics.text.CharErrorRate()  # which would wait for the other ranks
        errors.update(collected["preds"], collected["target"])
        return {"cer": errors.compute(), "last": collected["boxes"][-1]["x"][0]}


@pytest.mark.parametrize("hardware", ["cpu", "ddp_cpu"])
def test_lists_reach_metrics_finalize_and_predictions_in_order(hardware):
    keys = ["eval.metrics.wer._target_=torchmetrics.text.WordErrorRate", "eval.predictions=true", "hardware.timeout=20"]
    result, x = fit("run", *POINTS, *keys, f"hardware={hardware}", task=Naming()), toys.Points(21, seed=1).x
    names = [f"{value:.2f}" for value in x[:, 0]]
    wrong = sum(name[-1] != "0" for name in names)
    assert (result["val/wer"], result["val/cer"]) == pytest.approx((wrong / 21, wrong / len("".join(names))))
    assert result["val/last"] == x[-1, 0]
    written = json.loads(Path("run/predictions/val.json").read_text())
    assert written["preds"] == names and [box["x"] for box in written["boxes"]] == x.tolist()
