"""`data.pack`: whether a micro-batch's rows are joined end to end, in place of being padded."""

import torch
from torch import nn

from trainer.config.instantiate import own_method
from trainer.config.schema import Config
from trainer.engine.context import MAIN, Context
from trainer.engine.learner import Learner
from trainer.engine.no_trace import leaving_no_trace, unsaved_modules
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.data import Data
from trainer.loading.datasets import PaddedRows

_ROWS = 4


def choose_packing(state: TrainState) -> None:
    """Sets `learner.packs_rows`. All ranks call this."""
    config, learner, data, strategy = state.config, state.learner, state.data, state.strategy
    setting, has_rows = data.pack, isinstance(data.example.data, PaddedRows)
    if setting is True and not has_rows:
        raise UsageError("data.pack=true is for rows of several lengths, as data=chat has. Leave it out.")
    if not (has_rows and (strategy.is_on_cuda if setting == "auto" else setting)) or config.eval.only:
        return
    constant = unsaved_modules(learner)
    try:
        with strategy.inference(), torch.no_grad():
            _check(config, learner, data, constant)
        causes = []
    except UsageError as error:
        causes = [str(error)]
    causes = [cause for own in strategy.ranks.all_gather(causes) for cause in own]
    if causes and setting is True:
        raise UsageError(f"data.pack=true cannot be used, since {causes[0]}. Leave it out.")
    state.notes += [f"the rows are padded and not packed, since {cause}" for cause in causes[:1]]
    learner.packs_rows = not causes


def _check(config: Config, learner: Learner, data: Data, constant: set[nn.Module]) -> None:
    """Raises a UsageError with the cause, unless a few real rows have the same loss packed as padded."""
    if (check_packing := own_method(learner.task, "check_packing")) is None:
        raise UsageError("the task does not take packed rows")
    padded, ids = data.trial_batch(range(_ROWS), _ROWS, 0)
    joined, device = padded.joined(learner.block_size), learner.device
    learner.eval()
    check_packing(learner.model, device.put(joined), is_required=data.pack is True)
    with leaving_no_trace(learner, constant):
        contexts = (Context(0, 1, False, MAIN, config.seed, ids, device) for _ in range(2))
        expected, found = (float(scores[0]) for scores in map(learner.score, (padded, joined), contexts))
    is_exact = device.precision == "fp32" and all(p.element_size() > 2 for p in learner.parameters())
    if not abs(found - expected) <= (1e-3 if is_exact else 2e-2) * abs(expected):
        raise UsageError(f"the loss of a few rows is {found:.5g} when they are packed, and {expected:.5g} when padded")
