"""Splitting a batch changes nothing: the loss and the gradient of real samples are the sums of their halves'."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

from trainer.checks.passes import Failed, largest_error, rounded_otherwise
from trainer.checks.samples import Samples, Sums, calling
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.start.resume import Resume

_FIRST_SETS, _CONFIRMING_SETS, _SETS_FOR_A_METRIC = 4, 6, 10
_TIMES_THE_NOISE = 20


def is_split(state: TrainState) -> bool:
    batch, config = state.plan.batch, state.config
    return (batch.micro < batch.effective or config.train.batch_size == "auto") and not config.eval.only


def check_sums(state: TrainState, resume: Resume | None) -> None:
    """Before the run. An evaluation is always split, so a loss that couples samples is evaluated in fixed groups."""
    keeps_groups = resume and resume.in_place and resume.state["fingerprints"]  # its scores must stay comparable
    for phase in () if state.evaluator.rolls_out else state.phases:
        with calling(state, phase, training=False) as samples:
            is_coupled = _coupling(state, samples, [0], with_metrics=True)
            if resume.state["eval_group_size"] if resume and keeps_groups else is_coupled:
                state.evaluator.keep_together(state.config.eval.batch_size or state.plan.batch.effective)
    # Where nothing is split, only a loss that evaluation does not compute has yet to show that it is no mean.
    is_unchecked = state.evaluator.rolls_out or not state.trial.has_graph
    if is_split(state) or (is_unchecked and not state.config.eval.only):
        check_training(state, range(_FIRST_SETS), with_metrics=True)
        for ramp in state.ramps:  # a term may have no weight yet
            ramp.write(ramp.last)
        check_training(state, range(bool(state.ramps)))
        for ramp in state.ramps:
            ramp.write(ramp.first)


def check_training(state: TrainState, sets: range, with_metrics: bool = False) -> None:
    """`sets` are the numbers of the sets of samples to try."""
    task, batch = state.learner.task, state.plan.batch
    may_couple = getattr(task, "per_micro_batch", False) or getattr(task, "term_per_micro_batch", "")
    for phase in state.phases if sets and (with_metrics or not may_couple) else ():
        with calling(state, phase, training=True) as samples:
            found = _coupling(state, samples, sets, with_metrics)
        if found and state.learner.is_whole_batch and is_split(state):
            raise UsageError(f"The task's encode couples the samples of a batch: {found}. Move that into its loss.")
        if found and is_split(state) and not may_couple:
            is_auto = state.config.train.batch_size == "auto"
            raise UsageError(
                f"The task's loss couples the samples of a batch: {found}. A contrastive loss does that, and so does "
                "any term that is a mean over the batch, its tokens or its class weights, and a penalty that is not "
                "multiplied by the count. With "
                f"{'train.batch_size=auto' if is_auto else f'micro-batches of {batch.micro}'} it would be another run "
                f"than on the whole batch of {batch.effective}. Return a sum and the number of its terms; or make the "
                "task a trainer.tasks.WholeBatch; or, if the loss is meant to hold within each micro-batch, give it "
                "the attribute per_micro_batch = True."
            )


def _coupling(state: TrainState, samples: Samples, sets: Iterable[int], with_metrics: bool) -> str | None:
    """How whole and halves differ, if they do so for two sets. Raises for a mean where a sum is due."""
    with contextlib.suppress(Failed):  # a batch of another size than the run's may fail for reasons of its own
        for number in sets:
            if found := _difference(state, samples, number, with_metrics and number == 0):
                others = range(number + 1, number + 1 + _CONFIRMING_SETS)
                return found if any(_difference(state, samples, other, False) for other in others) else None
    return None


def _difference(state: TrainState, samples: Samples, number: int, with_metrics: bool) -> str | None:
    rows, whole = samples.choose(number)
    first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    halves = [samples.of(part, with_gradients=True) for part in (first, second)]
    terms, (one, other) = sum(half.terms for half in halves), (half.values() for half in halves)
    parts: Any = {name: (one.get(name, 0) + other.get(name, 0)) * (whole.terms / (terms or 1)) for name in one | other}
    error, name = largest_error(state, parts, whole.values())
    is_off, found = samples.tolerance < error < math.inf, None
    if is_off or terms != whole.terms:
        _refuse_mean(state, samples, rows[0], whole, halves)
    if is_off:
        # Noise that could not be repeated shows when the same samples come in another order, and so does rounding.
        with rounded_otherwise(state, 1e-6 if samples.tolerance < 0.01 else 2e-3):
            again = [samples.of(second + first, seed, with_gradients=True) for seed in (1, 2)]
        if error > _TIMES_THE_NOISE * max(largest_error(state, sums.values(), whole.values())[0] for sums in again):
            found = f"for {len(rows)} samples, {name} differs from that of their halves by {error:.1%}"
    if with_metrics:
        _refuse_mean_metrics(samples, len(rows), whole, halves)
    return found


def _refuse_mean(state: TrainState, samples: Samples, row: int, whole: Sums, halves: list[Sums]) -> None:
    """Each doubling of a batch adds twice as much to a sum as the last did, to a mean nothing, or for CLIP log 2."""
    few, more, most = (samples.of([row] * copies) for copies in (2, 4, 8))

    def is_close(one: float, other: float) -> bool:
        return math.isclose(one, other, rel_tol=samples.tolerance)

    if whole.terms == most.terms == halves[0].terms == halves[1].terms > 0:
        # One term for the whole batch is right only for a loss that cannot be taken apart.
        is_declared = state.learner.is_whole_batch or getattr(state.learner.task, "per_micro_batch", False)
        is_apart = any(is_close(halves[0].loss + halves[1].loss, times * whole.loss) for times in (1, 2))
        if whole.terms != 1 or (is_apart and not is_declared and halves[0].loss != whole.loss):
            raise UsageError(
                f"The task's count is {whole.terms:g} for any number of samples. Return the sum of the loss, and the "
                "number of terms in it. Of a batch (inputs, targets), that is len(inputs) and not len(batch)."
            )
    elif abs(few.loss) > 1e-4 and most.terms >= 4 * few.terms:
        growth = more.loss - few.loss
        is_logarithmic = growth > 0.05 * abs(few.loss) and is_close(growth, most.loss - more.loss)
        if is_logarithmic or (is_close(few.loss, more.loss) and is_close(few.loss, most.loss)):
            raise _mean_for_sum("loss")


def _refuse_mean_metrics(samples: Samples, size: int, whole: Sums, halves: list[Sums]) -> None:
    """A mean is the same for two copies of seven samples, or is in sevenths. A round number shows nothing."""

    def total(sums: Sums, name: str) -> float:
        return float(sums.metrics[name].sum()) if name in sums.metrics else 0.0

    suspects = set()
    for name, own in whole.metrics.items():
        if own.shape[:1] == (size,) and halves[0].metrics.get(name, own).shape[:1] == (size // 2,):
            raise UsageError(f"The task's metric {name} has one value a sample. Return their sum.")
        adds_up = math.isclose(sum(total(half, name) for half in halves), total(whole, name), rel_tol=samples.tolerance)
        suspects |= {name} if own.is_floating_point() and not (adds_up and own.any()) else set()
    for number in range(_SETS_FOR_A_METRIC):
        if not suspects:
            return
        rows, once = samples.choose(number, size=7)
        telling = sorted(name for name in suspects if total(once, name))
        twice = samples.of(rows * 2) if telling else once
        for name in telling:
            value = total(once, name)
            is_same = math.isclose(value, total(twice, name), rel_tol=samples.tolerance)
            if not _is_whole(12 * value) and (is_same or (0 < value < 1 and _is_whole(7 * value))):
                raise _mean_for_sum(f"metric {name}")
            suspects -= set() if is_same else {name}


def _is_whole(value: float) -> bool:
    return not abs(value - round(value, 0)) > 1e-4


def _mean_for_sum(what: str) -> UsageError:
    return UsageError(
        f"The task's {what} is a mean, not a sum: it does not grow with the samples, as the count does. "
        'The engine divides by the count, so multiply it by that, or use reduction="sum".'
    )


def check_micro_batches(state: TrainState) -> None:
    """What no pass would show."""
    batch, learner, size = state.plan.batch, state.learner, state.config.train.batch_size
    if learner.is_whole_batch and is_split(state) and learner.changing_parameters:
        name = learner.parameter_names()[learner.changing_parameters[0]][0]
        raise UsageError(
            f"The task's encode changes {name}, and is called many times an update. Do that in an after_update hook."
        )
    has_own_batches = set(learner.batchnorms()) - set(learner.norm_sync.layers)
    depends_on_size = has_own_batches or getattr(learner.task, "per_micro_batch", False)
    if isinstance(size, int) and batch.size is None and depends_on_size:
        count, what = -(-batch.effective // size), "BatchNorm's statistics" if has_own_batches else "the task's loss"
        lower = f", or lower train.batch_size to {batch.effective // batch.ranks}" * (batch.effective >= batch.ranks)
        raise UsageError(
            f"train.batch_size={size} makes {count} micro-batch(es) for {batch.ranks} ranks, and to cut them finer "
            f"would change {what}. Use at most {count} rank(s){lower}, which is another run."
        )
