"""Whether a metric should go up or down."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from trainer.config.instantiate import instantiate

# A name with words of both kinds, such as iou_loss or top1_error, is minimised.
_LOWER_IS_BETTER = re.compile(
    "[a-z]*loss|seconds|error|err|perplexity|ppl|nll|ce|xent|kl|kld|divergence|distance|dist|cost|regret|penalty"
    "|mse|rmse|msle|rmsle|mae|mape|smape|l1|l2|bpb|bpc|bpd|wer|cer|ter|eer|fpr|fnr|ece|brier|crps"
    "|fid|kid|fvd|fad|lpips|epe|hausdorff|hd|chamfer|absrel"
)
_HIGHER_IS_BETTER = re.compile(
    "[a-z]*accuracy|acc|top|correct|precision|prec|recall|sensitivity|specificity|tpr|f1|fscore|fbeta|mcc|kappa"
    "|auc|auroc|rocauc|auprc|aupr|prauc|ap|map|ar|iou|miou|jaccard|dice|pq|ndcg|mrr|hits|hit|em|match|pass"
    "|bleu|sacrebleu|rouge|rougel|rougelsum|meteor|cider|chrf|bertscore|psnr|ssim|msssim|snr|sdr|sisdr|sisnr|pesq|stoi"
    "|r2|pearson|spearman|kendall|corr|corrcoef|correlation|similarity|likelihood|reward|return|success|win"
)


def direction(metric: str, metrics: Mapping[str, Any]) -> Literal["min", "max"] | None:
    """Asks the metric itself if it is one of `metrics` (the config's `eval.metrics`), else goes by its name."""
    parts = metric.split("/")[1:] or [metric]
    for name in parts:
        if metrics.get(name):
            is_higher = getattr(instantiate(metrics[name], f"eval.metrics.{name}"), "higher_is_better", None)
            if is_higher is not None:
                return "max" if is_higher else "min"
    # From the end, as in val/SET/loss the name of the set says nothing.
    return next(filter(None, map(_by_name, reversed(parts))), None)


def _by_name(name: str) -> Literal["min", "max"] | None:
    spellings = f"{name} {re.sub('(?<=[a-z])(?=[A-Z])', ' ', name)}".lower()  # mIoU is one word, BinaryAUROC two
    words = re.findall("[a-z]+", spellings) + re.findall("[a-z]+[0-9]+", spellings)  # top for top5, but f1 whole
    if any(map(_LOWER_IS_BETTER.fullmatch, words)):
        return "min"
    return "max" if any(map(_HIGHER_IS_BETTER.fullmatch, words)) else None
