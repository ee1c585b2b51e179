import pytest
import research
import toys
from helpers import POINTS, column, fit

from trainer import UsageError
from trainer.config.direction import direction


def with_task(monkeypatch, task):
    monkeypatch.setattr(research, "denoising", task)
    return [*POINTS, "task=denoising"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("auroc top1 top_5 miou mIoU precision ssim psnr f1 r2 mAP50 iou/3 rougeL exact_match loss/auc", "max"),
        ("loss fid lpips top1_error rmse l1 wer perplexity accuracy/loss", "min"),
        ("acceleration score neg_log_likelihood accuracy_drop loss_scale win_loss", None),
    ],
)
def test_the_usual_names_go_the_right_way(names, expected):
    assert {name: direction(f"val/{name}", {}) for name in names.split()} == dict.fromkeys(names.split(), expected)


@pytest.mark.parametrize("name", ["score", "neg_log_likelihood"])
def test_the_best_checkpoint_follows_a_known_name_and_any_other_needs_a_direction(name, monkeypatch):
    task = with_task(monkeypatch, lambda m, b: (x := toys.plain_task(m, b)[0], len(b[0]), {name: x, "auroc": -x}))
    assert fit("known", *task, "eval.metric=val/auroc")["best"]["val/auroc"] == max(column("known", "val/auroc"))
    with pytest.raises(UsageError, match=r"Add eval\.mode=min or eval\.mode=max"):
        fit("run", *task, f"eval.metric=val/{name}")
    best = fit("run", *task, f"eval.metric=val/{name}", "eval.mode=min")["best"]
    assert best[f"val/{name}"] == min(column("run", f"val/{name}"))
