"""Metrics over whole sets against scikit-learn, further sets, the test set, patience and predictions."""

from pathlib import Path

import pytest
import research
import torch
import torch.nn.functional as F
import toys
from helpers import POINTS, checkpoint, column, command, fit, lines, outputs, summary
from sklearn import metrics as sk

import trainer
from trainer.errors import RunError

CLASSES = [*POINTS, "model.outputs=3", "task=classification"]
TEST = "data.test={_target_:toys.Points,size:19,seed:6}"
WORSENING = "eval.mode=max"  # of the loss, so that the first evaluation is the best


def metric(name, target, **keys):
    return f"eval.metrics.{name}={{_target_:torchmetrics.{target},{','.join(f'{k}:{v}' for k, v in keys.items())}}}"


def outputs_of(weights, data, model=None):
    model = model or research.mlp(5, 3)
    model.load_state_dict(weights)
    return model(data.x).detach()


@pytest.mark.parametrize("split", [["eval.batch_size=1"], ["hardware=ddp_cpu", "hardware.processes=3"]])
def test_metrics_equal_scikit_learns_on_the_whole_set(split):
    three = {"task": "multiclass", "num_classes": 3}
    result = fit(
        "run",
        *CLASSES,
        *split,
        metric("area", "AUROC", **three),
        metric("ap", "AveragePrecision", **three, average="none"),
        metric("confusion", "ConfusionMatrix", **three),
        "eval.metric=val/area",
        "train.ema_decay=0.5",
    )
    val = toys.Points(21, seed=1)
    for prefix, part in (("val", "model"), ("val_ema", "ema")):
        chances = outputs_of(checkpoint("run")[part], val).softmax(1)
        assert result[f"{prefix}/area"] == pytest.approx(sk.roc_auc_score(val.y, chances, multi_class="ovr"))
        precisions = sk.average_precision_score(F.one_hot(val.y), chances, average=None)
        assert [result[f"{prefix}/ap/{i}"] for i in range(3)] == pytest.approx(precisions)
        confusion = [[result[f"{prefix}/confusion/{i}/{j}"] for j in range(3)] for i in range(3)]
        assert confusion == sk.confusion_matrix(val.y, chances.argmax(1)).tolist()
    assert checkpoint("run")["config"]["eval"]["mode"] == "max"
    assert result["best"]["val/area"] == max(column("run", "val/area"))


def test_finalize_and_the_predictions_have_each_sample_once_in_order():
    result = fit(
        "run",
        *POINTS,
        "model.outputs=3",
        "task=ranking",
        "eval.predictions=true",
        "eval.metric=val/drift",
        "eval.mode=min",
    )
    val, written = toys.Points(21, seed=1), outputs("run")[0]
    chances = outputs_of(checkpoint("run")["model"], val).softmax(1)
    torch.testing.assert_close(written, {"val": {"preds": chances, "target": val.y, "inputs": val.x}})
    assert (result["val/rows"], result["val/drift"]) == pytest.approx(
        (21, (chances[:, 0] * torch.arange(21)).mean().item())
    )


def test_further_sets_are_logged_by_name_and_the_test_takes_the_best_weights():
    model, other = research.mlp(5, 3), "data.val_sets.other={_target_:toys.Points,size:9,seed:4}"
    result = fit("run", "data=points", "task=classification", TEST, other, WORSENING, "eval.max_samples=9", model=model)
    torch.testing.assert_close(model.state_dict(), checkpoint("run", "best*")["model"], rtol=0, atol=0)
    data, test = toys.Points(9, seed=4), toys.Points(19, seed=6)
    assert result["val/other/loss"] == pytest.approx(
        F.cross_entropy(outputs_of(checkpoint("run")["model"], data), data.y).item()
    )
    best = torch.load("run/checkpoints/best.pt")
    assert best["step"] == 4
    assert result["test/loss"] == pytest.approx(F.cross_entropy(outputs_of(best["model"], test), test.y).item())
    assert column("run", "test/loss") == [result["test/loss"]] and "test/loss" in lines("run")[-1]


def test_a_run_that_goes_on_has_one_test_at_its_new_end():
    fit("run", *CLASSES, TEST)
    trainer.fit(["resume=run", "train.max_steps=14"])
    assert [line["step"] for line in lines("run", "test/loss")] == [14]


def test_patience_finishes_the_run_and_more_of_it_lets_it_go_on():
    result = fit("run", *CLASSES, WORSENING, "eval.every=2", "eval.patience=2", TEST)
    assert (result["status"], result["step"], result["ended_by"]) == ("finished", 6, "eval.patience")
    before = lines("run")
    assert trainer.fit(["resume=run"])["step"] == 6 and lines("run") == before
    assert trainer.fit(["resume=run", "eval.patience=3"])["step"] == 8


def test_all_of_it_works_on_a_stored_run():
    more = [TEST, "data.val_sets.other={_target_:toys.Points,size:9,seed:4}", "eval.predictions=true"]
    more.append(metric("f1", "F1Score", task="multiclass", num_classes=3, average="macro"))
    expected = fit("with", *CLASSES, WORSENING, *more)
    fit("run", *CLASSES, WORSENING)
    for name, source in (("resumed", ["resume=run"]), ("loaded", [*CLASSES, "train.init_from=run"])):
        assert command(*source, *more, "eval.only=true", f"hydra.run.dir={name}") == 0
        for key in ("val/f1", "val/other/f1", "test/f1", "test/loss"):
            assert summary(name)[key] == expected[key]
        torch.testing.assert_close(outputs(name)[0], outputs("with")[0], rtol=0, atol=0)
    assert sorted(outputs("with")[0]) == ["other", "test", "val"]
    assert trainer.fit(["resume=run", TEST])["test/loss"] == expected["test/loss"]


def test_a_metric_that_fails_on_the_whole_set_is_named_after_saving(monkeypatch):
    monkeypatch.setattr(research.Ranking, "finalize", lambda self, means, collected: 1 / 0)
    with pytest.raises(RunError, match="whole val set failed: ZeroDivisionError"):
        fit("run", *POINTS, "task=ranking", "checkpoint.every=null")
    assert checkpoint("run")["step"] == 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*CLASSES, metric("f1", "F1Score", task="multiclass", num_classes=7)], "does not fit what the task collects"),
        (["task=tempered", metric("f1", "F1Score", task="binary")], "the task collects nothing"),
        (["task=tempered", "eval.predictions=true"], "context.collect"),
        (["data.val=null", "eval.patience=2"], "eval.patience needs validation data"),
        (["data.val_sets.test={_target_:toys.Tokens}"], "make it data.test"),
        (["data.val_sets.a={_target_:toys.Tokens}", "eval.metric=val/b/loss"], "Did you mean val/a/loss"),
    ],
)
def test_a_mistake_is_found_before_training(overrides, message, capsys):
    assert command(*overrides) == 2
    assert message in capsys.readouterr().err and not list(Path().iterdir())


def test_multi_label_against_scikit_learn():
    ap = metric("ap", "AveragePrecision", task="multilabel", num_labels=5, ignore_index=-100)
    result, val = fit("run", "data=labels", "model=small", "task=multi_label", ap), research.Labels(21, seed=1)
    chances, known = outputs_of(checkpoint("run")["model"], val, research.mlp()).sigmoid(), val.y != -100
    assert result["val/loss"] == pytest.approx(sk.log_loss(val.y[known], chances[known]), rel=1e-5)
    assert result["val/accuracy"] == pytest.approx(sk.accuracy_score(val.y[known], chances[known] > 0.5))
    precisions = [sk.average_precision_score(val.y[known[:, i], i], chances[known[:, i], i]) for i in range(5)]
    assert result["val/ap"] == pytest.approx(sum(precisions) / 5)


@pytest.mark.parametrize("channels", [1, 3])
def test_segmentation_against_its_formula_image_by_image(channels):
    classes = max(channels, 2)
    kind = {"task": "binary"} if channels == 1 else {"task": "multiclass", "num_classes": 3}
    result = fit(
        "run",
        *("data=masks", f"+data.train.classes={classes}", f"+data.val.classes={classes}", "task=segmentation"),
        *("model=pixelwise", f"model.out_channels={channels}", "task.dice_weight=0.5"),
        metric("iou", "JaccardIndex", **kind, ignore_index=-100),
    )
    val = research.Masks(21, seed=1, classes=classes)
    logits = outputs_of(checkpoint("run")["model"], val, torch.nn.Conv2d(2, channels, 1)).double()
    logits = torch.cat([torch.zeros_like(logits), logits], 1) if channels == 1 else logits
    losses = []
    for scores, mask in zip(logits, val.y, strict=True):
        scores, labels = scores[:, mask != -100].T, mask[mask != -100]  # (P, C), (P,)
        if len(labels):
            chances, truth = scores.softmax(1)[:, -channels:], F.one_hot(labels, classes)[:, -channels:]
            dice = (2 * (chances * truth).sum(0) + 1) / (chances.sum(0) + truth.sum(0) + 1)
            losses.append(F.cross_entropy(scores, labels).item() + 0.5 * (1 - dice.mean().item()))
    assert result["val/loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    truth, guesses = val.y[val.y != -100], logits.argmax(1)[val.y != -100]
    assert result["val/iou"] == pytest.approx(
        sk.jaccard_score(truth, guesses, average="binary" if channels == 1 else "macro")
    )


def unlabelled(form):
    return [{"tensor": x, "tuple": (x,), "dict": {"input": x}}[form] for x in toys.Points(19, seed=6).x]


@pytest.mark.parametrize(("form", "hardware"), [("tensor", "cpu"), ("dict", "cpu"), ("tuple", "ddp_cpu")])
def test_a_set_without_labels_gets_its_predictions_in_order(form, hardware):
    own = [*POINTS, "task=classification", f"data.test={{_target_:{__name__}.unlabelled,form:{form}}}"]
    metric = "eval.metrics.a={_target_:torchmetrics.Accuracy,task:multiclass,num_classes:5}"
    result = fit("run", *own, metric, "eval.predictions=true", f"hardware={hardware}")
    assert [(name, value) for name, value in result.items() if name.startswith("test/")] == [("test/predictions", 19)]
    torch.testing.assert_close(
        outputs("run")[0]["test"], {"preds": trainer.load("run")(toys.Points(19, seed=6).x).softmax(1)}
    )
    with pytest.raises(RunError, match=r"data\.test has no targets.*eval\.predictions=true"):
        fit("unasked", *own)
