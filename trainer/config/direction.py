"""Whether a metric should go up or down."""

import difflib
from collections.abc import Mapping
from typing import Any, Literal

from trainer.config.instantiate import instantiate
from trainer.errors import UsageError

# Whole names only: a part says nothing, as in neg_log_likelihood or accuracy_drop.
_LOWER_IS_BETTER = (
    "loss dice_loss perplexity ppl nll cross_entropy error error_rate top1_error top5_error l1 l2 mse rmse mae mape "
    "bpb bpc bpd wer cer ece fid kid fvd lpips train_seconds"
)
_HIGHER_IS_BETTER = (
    "accuracy acc accuracy_top5 top1 top5 top_1 top_5 precision recall f1 f1_score mcc auc auroc roc_auc auprc "
    "average_precision map map50 iou miou dice ndcg mrr exact_match bleu rougel psnr ssim r2 pearson spearman "
    "reward return episode_return success_rate map_50 map_75 samples_per_s tokens_per_s mfu"
)
_KNOWN: dict[str, Literal["min", "max"]] = {
    **dict.fromkeys(_LOWER_IS_BETTER.split(), "min"),
    **dict.fromkeys(_HIGHER_IS_BETTER.split(), "max"),
}


def unknown_direction(metric: str) -> UsageError:
    usual = [f"{metric.rpartition('/')[0]}/{name}" for name in _KNOWN]
    slips = difflib.get_close_matches(metric, usual, n=1, cutoff=0.9)
    hint = f" Did you mean {slips[0]}?" if slips else ""
    return UsageError(
        f"eval.metric={metric} does not tell which way is better.{hint} Add eval.mode=min or eval.mode=max."
    )


def direction(metric: str, metrics: Mapping[str, Any]) -> Literal["min", "max"] | None:
    """Asks the metric itself if it is one of `metrics` (the config's `eval.metrics`). None if nothing tells."""
    parts = [part for part in metric.split("/") if not part.isdigit()] or [metric]  # val/iou/3 is a part of val/iou
    for name in parts[1:]:
        if metrics.get(name):
            is_higher = getattr(instantiate(metrics[name], f"eval.metrics.{name}"), "higher_is_better", None)
            if is_higher is not None:
                return "max" if is_higher else "min"
    return _KNOWN.get(parts[-1].lower())
