"""What the printed plan says of a run that is right, but may not be what its user expects."""

from collections.abc import Iterator

import torch
from torch import nn

from trainer.engine.learner import Learner
from trainer.engine.state import TrainState
from trainer.plan.run import synchronises_batchnorm


def cautions(state: TrainState) -> Iterator[str]:
    config, plan, batch, learner = state.config, state.plan, state.plan.batch, state.learner
    if any(p.requires_grad and p.dtype == torch.bfloat16 for p in learner.parameters()):
        yield "weights are trained in bfloat16, which rounds small updates away; hardware.precision=bf16 alone does not"
    if batch.depends_on_ranks:
        yield "the run now depends on the number of ranks; set train.effective_batch_size so that it does not"
    if state.data.splits.val_is_test:
        yield "validation uses the data set's test split"
    for index, rule in enumerate(config.param_groups.rules):
        if rule.start_step >= plan.max_steps:
            yield f"param_groups.rules[{index}] stays frozen: the run ends before its start_step, {rule.start_step}"
    for name, phase in config.phases.items():
        if phase.start_step >= plan.max_steps:
            yield f"phases.{name} never runs: its start_step is {phase.start_step}, and the run ends before"
    leaves_one = 1 == batch.effective // batch.count < (batch.size or 0)
    if leaves_one and any(isinstance(layer, nn.BatchNorm1d) for layer in learner.batchnorms()):
        yield f"train.batch_size={batch.size} leaves one sample in a micro-batch, which BatchNorm1d may refuse"


def depends_on(state: TrainState) -> str:
    """What of the hardware or of the split would make it another run. Empty if nothing has been found."""
    config, batch, learner, trial = state.config, state.plan.batch, state.learner, state.trial
    norms, size = learner.batchnorms(), config.train.batch_size
    synced = [layer for layer in norms if synchronises_batchnorm(config) or isinstance(layer, nn.SyncBatchNorm)]
    of_micro_batches = {
        "BatchNorm": len(synced) < len(norms),
        "dropout": _has_dropout(learner),
        "noise from a global generator": trial.draws_globally,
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
    if names := trial.changing:
        more = f", like {len(names) - 1} more" if names[1:] else ""
        parts.append(f"the ranks and their micro-batches ({names[0]} changes in each pass{more}, and rank 0's is kept)")
    return "; ".join(f"on {part}" for part in parts)


def _has_dropout(learner: Learner) -> bool:
    names = ("p", "drop_prob", "drop_rate", "dropout", "attention_dropout")
    rates = (vars(module).get(name) for module in learner.modules() if module.training for name in names)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
