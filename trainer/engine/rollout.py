"""Rollouts: a source of training batches whose samples the task makes with the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.engine.context import ROLLOUT, Contexts
from trainer.engine.learner import Learner
from trainer.engine.no_trace import in_eval_mode
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.order import Passes
from trainer.loading.rollout_samples import RolloutSamples
from trainer.loading.seeding import derive
from trainer.nested import map_tensors
from trainer.storage.snapshot import revived

_NUMPYS_DTYPES = {torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool}


class Rollouts:
    """An iterator of this rank's `Passes`. The run's `source` gives its calls of `rollout`, rollout by rollout.

    The calls, their noise and the order of the samples follow from the run's position, and never from the ranks.
    """

    def __init__(self, state: TrainState, saved: Mapping[str, Any] | None) -> None:
        self._state, self._updates = state, state.config.train.rollout.updates
        self._number, self._current = -1, samples_of(state.learner, [])
        if saved is not None:
            assert state.data.made is not None
            as_made = getattr(state.data.made.samples[0], "_make", lambda sample: sample)  # a named tuple's class
            self._keep(
                saved["number"], samples_of(state.learner, [as_made(_loaded(sample)) for sample in saved["samples"]])
            )

    def __next__(self) -> Passes:
        position = self._state.progress.position
        if (number := position // self._updates) != self._number:
            self._keep(number, self._roll_out(number))
        return self.passes(position)

    def passes(self, position: int) -> Passes:
        """Of an update of the present rollout."""
        state, split = self._state, self._state.plan.batch
        key = derive("rollout", state.config.seed, self._number)
        first = state.plan.origin.first_sample(position, split.effective)
        return self._current.passes(position % self._updates, key, split, state.ranks.rank, first)

    def state_dict(self) -> dict[str, Any] | None:
        """None between two rollouts."""
        if self._state.progress.position % self._updates == 0:
            return None
        return {"number": self._number, "samples": list(map(saveable, self._current.samples))}

    def _keep(self, number: int, samples: RolloutSamples) -> None:
        self._number, self._current = number, samples
        if samples.samples:  # for the checks that are repeated as the run goes
            self._state.data.made = samples

    def _roll_out(self, number: int) -> RolloutSamples:
        state, learner, ranks = self._state, self._state.learner, self._state.ranks
        facts = (state.progress.step, state.plan.max_steps, True, ROLLOUT, state.config.seed)
        contexts, own = Contexts(*facts, number, learner.device), {}
        calls = next(state.source)
        with state.strategy.inference(), in_eval_mode(learner):
            for index, call in enumerate(calls):
                if call is not None:
                    place = index * ranks.world_size + ranks.rank
                    samples, metrics = learner.roll_out(call.data, contexts.for_micro_batch(place, call.sample_ids))
                    state.log_sums.add(metrics, len(call.sample_ids), prefix=f"{ROLLOUT}/")
                    own[place] = samples_on_host(samples, for_pickle=ranks.world_size > 1)
        by_call = {place: samples for part in ranks.all_gather(own) for place, samples in part.items()}
        contexts.seed_for("prepare")
        return prepared(learner, [sample for place in sorted(by_call) for sample in by_call[place]])


def prepared(learner: Learner, samples: list[Any]) -> RolloutSamples:
    """Every rank calls the task's `prepare` on the same samples, so what that keeps is the same on all."""
    if samples and (prepare := getattr(learner.task, "prepare", None)):
        with torch.no_grad():
            samples = prepare(samples)
        if not isinstance(samples, list):
            raise UsageError(f"The task's prepare returned a {type(samples).__name__}. Return the list of samples.")
    return samples_of(learner, samples)


def samples_of(learner: Learner, samples: Sequence[Any]) -> RolloutSamples:
    return RolloutSamples(samples, getattr(learner.task, "collate", None))


def samples_on_host(samples: list[Any], for_pickle: bool = False) -> list[Any]:
    """Copies, since a view would carry all of its base, which the next call may also write to."""

    def copied(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.copy()
        value = value.detach().to("cpu", copy=True)
        return _QuickToPickle(value.numpy()) if for_pickle and value.dtype in _NUMPYS_DTYPES else value

    return list(map_tensors(samples, copied, lambda value: isinstance(value, np.ndarray)))


@dataclass
class _QuickToPickle:
    """Is unpickled as a tensor. torch's own way takes ten times as long for a small one."""

    values: np.ndarray

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self.values,)


def saveable(sample: Any) -> Any:
    """A checkpoint takes no named tuple, and would forget the dtype of a NumPy number."""
    sample = tuple(sample) if isinstance(sample, tuple) else sample
    return map_tensors(sample, lambda x: np.asarray(x) if isinstance(x, np.generic) else x, _is_numpys_number)


def _loaded(sample: Any) -> Any:
    return map_tensors(revived(sample), lambda x: x if isinstance(x, Tensor) else x[()], _is_numpys_number)


def _is_numpys_number(value: Any) -> bool:
    return isinstance(value, (np.generic, np.ndarray)) and not value.ndim and value.dtype.kind in "biuf"
