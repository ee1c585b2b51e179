"""What makes the split of a batch matter: refused where it would be wrong, and else said in one line."""

from collections.abc import Iterator

from torch import nn

from trainer.build.preflight import Preflight
from trainer.config.schema import Config
from trainer.engine.learner import Learner
from trainer.errors import UsageError
from trainer.plan.batch import BatchSplit
from trainer.plan.run import synchronises_batchnorm
from trainer.torch_internals import BatchNorm


def check_split(config: Config, batch: BatchSplit, learner: Learner, couples_samples: bool) -> None:
    size, is_per_micro_batch = config.train.batch_size, getattr(learner.task, "per_micro_batch", False)
    is_split = batch.micro < batch.effective or size == "auto"
    if couples_samples and is_split and not (is_per_micro_batch or learner.is_whole_batch):
        split = "train.batch_size=auto" if size == "auto" else f"micro-batches of {batch.micro}"
        raise UsageError(
            "The task's loss couples the samples of a batch, as a contrastive loss does, or a mean over tokens times "
            f"the batch size. So with {split} it is another loss than on the whole batch of {batch.effective}. Make "
            "the task a trainer.tasks.WholeBatch; or, if the loss is meant to hold within each micro-batch, give it "
            "the attribute per_micro_batch = True."
        )
    if learner.is_whole_batch and is_split and learner.changing_parameters:
        name = learner.parameter_names()[learner.changing_parameters[0]][0]
        raise UsageError(
            f"The task's encode changes {name}, and is called many times an update. Do that in an after_update hook."
        )
    has_own_batches = set(_batchnorms(learner)) - set(learner.norm_sync.layers)
    if isinstance(size, int) and batch.size is None and (has_own_batches or is_per_micro_batch):
        count, what = -(-batch.effective // size), "BatchNorm's statistics" if has_own_batches else "the task's loss"
        lower = f", or lower train.batch_size to {batch.effective // batch.ranks}" * (batch.effective >= batch.ranks)
        raise UsageError(
            f"train.batch_size={size} makes {count} micro-batch(es) for {batch.ranks} ranks, and to cut them finer "
            f"would change {what}. Use at most {count} rank(s){lower}, which is another run."
        )


def depends_on(config: Config, batch: BatchSplit, learner: Learner, preflight: Preflight) -> str:
    """Empty if nothing has been found."""
    norms, size = _batchnorms(learner), config.train.batch_size
    synced = [layer for layer in norms if synchronises_batchnorm(config) or isinstance(layer, nn.SyncBatchNorm)]
    of_micro_batches = {
        "BatchNorm": len(synced) < len(norms),
        "dropout": _has_dropout(learner),
        "noise from a global generator": preflight.draws_globally,
        "the scales of float8": config.hardware.float8,
        "a loss per micro-batch": getattr(learner.task, "per_micro_batch", False),
        (term := getattr(learner.task, "term_per_micro_batch", "")): bool(term),
    }
    parts = []
    if causes := ", ".join(cause for cause, is_there in of_micro_batches.items() if is_there):
        if batch.size and size != "auto":
            parts.append(f"train.batch_size={size} ({causes})")
        else:
            advice = f"at most {max(1, batch.effective // batch.ranks)}" if isinstance(size, int) else "a number"
            parts.append(f"the ranks and their micro-batches ({causes}), unless train.batch_size is {advice}")
    if synced and (size or batch.grad_accum > 1):
        parts.append(f"{'the ranks' if size else 'train.grad_accum'} (synchronised BatchNorm)")
    if names := preflight.changing:
        more = f", like {len(names) - 1} more" if names[1:] else ""
        parts.append(f"the ranks and their micro-batches ({names[0]} changes in each pass{more}, and rank 0's is kept)")
    return "; ".join(f"on {part}" for part in parts)


def cautions(batch: BatchSplit, learner: Learner) -> Iterator[str]:
    leaves_one = 1 == batch.effective // batch.count < (batch.size or 0)
    if leaves_one and any(isinstance(layer, nn.BatchNorm1d) for layer in _batchnorms(learner)):
        yield f"train.batch_size={batch.size} leaves one sample in a micro-batch, which BatchNorm1d may refuse"


def _batchnorms(learner: Learner) -> list[nn.Module]:
    return [module for module in learner.modules() if isinstance(module, BatchNorm) and module.training]


def _has_dropout(learner: Learner) -> bool:
    names = ("p", "drop_prob", "drop_rate", "dropout", "attention_dropout")
    rates = (getattr(module, name, 0) for module in learner.modules() if module.training for name in names)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
