import pytest
import torch
import torch.nn.functional as F
from helpers import fit
from torch import nn
from torch.utils.data import TensorDataset

from trainer import UsageError


def pixels(height):
    x = torch.randn(16, 2, height, 8, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(x, (x > 0).sum(1))
    return {"model": nn.Conv2d(2, 8, 1), "train_data": data, "val_data": data}


@pytest.mark.parametrize("task", ["classification", "language_model"])
def test_the_class_axis_is_the_one_that_fits_and_is_asked_for_when_both_do(task):
    with pytest.raises(UsageError, match=r"\+task.class_axis=1"):
        fit("run", f"task={task}", **pixels(8))
    for height, keys in ((8, ["+task.class_axis=1"]), (6, [])):
        given = pixels(height)
        result, (x, y) = fit(f"run{height}", f"task={task}", *keys, **given), given["val_data"].tensors
        assert result["val/loss"] == pytest.approx(F.cross_entropy(given["model"](x), y).item(), rel=1e-5)


def test_a_binary_metric_on_two_outputs_is_refused_at_once_and_they_get_no_top_five():
    two = {"model": nn.Linear(5, 2), "train_data": [(torch.randn(5), n % 2) for n in range(16)]}
    two["val_data"] = two["train_data"]
    with pytest.raises(UsageError, match="task: multiclass, num_classes: 2"):
        fit("run", "task=classification", "eval.metrics.a={_target_:torchmetrics.AUROC,task:binary}", **two)
    assert [name for name in fit("run", "task=classification", **two) if "accuracy" in name] == ["val/accuracy"]
