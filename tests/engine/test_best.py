from pathlib import Path

import pytest
import torch.nn.functional as F
import toys
from helpers import POINTS, fit, summary

import trainer
from trainer.errors import RunError

CLASSES = [*POINTS, "task=classification"]


class Clamping:
    def __init__(self, event):
        setattr(self, event, self.clamp)

    def clamp(self, run):
        for p in run.model.parameters():
            p.clamp_(-0.1, 0.1)


def names(folder="run"):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


def loss_on(data, model):
    return pytest.approx(F.cross_entropy(model(data.x), data.y).item())


@pytest.mark.parametrize("event", ["after_update", "after_evaluation"])
def test_the_best_checkpoint_has_the_weights_that_were_scored_although_a_hook_changes_them(event):
    best = fit("run", *CLASSES, "optimizer.lr=0.1", f"hooks.a={{_target_:{__name__}.Clamping,event:{event}}}")["best"]
    assert best["val/loss"] == loss_on(toys.Points(21, seed=1), trainer.load("run/checkpoints/best.pt"))


def test_a_loss_that_is_not_finite_in_validation_saves_and_fails_the_run():
    with pytest.raises(RunError, match=r"val/odd/loss is not finite.*data\.val_sets\.odd"):
        fit(
            "run",
            *CLASSES,
            "data.val_sets.odd={_target_:toys.Points,nan_at:3}",
            "eval.patience=1",
            "checkpoint.every=null",
        )
    assert summary("run")["status"] == "failed" and names() == ["step_00000004.pt"]
    assert trainer.fit(["resume=run", "data.val_sets.odd.nan_at=null"])["best"]
