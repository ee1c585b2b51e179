"""Finds out from a few samples whether a task's loss is a sum over them, which all splitting of a batch relies on.

A verdict takes proof. A loss that is noisy, a batch that cannot be made, or a call that fails gives none.
"""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainer.errors import UsageError

SAMPLES = 4
_WHOLE, _HALVES = (0, 1, 2, 3), ((0, 1), (2, 3))
_SAME_SAMPLES = (_WHOLE, _WHOLE * 2, (*_WHOLE, 0, 0), (*_WHOLE, 0, 0, 0, 0), (0, 2, 1, 3))
_TRIALS = 3
_NOISY_TRIALS = _COPIES = 8


class Totals(NamedTuple):
    """What a task has returned for one batch. A metric that is a vector is added up."""

    loss: float
    terms: float  # its count
    metrics: dict[str, float]


# Calls the task on a batch of these samples. The first key seeds their augmentation, and the second all other noise.
Measure = Callable[[Sequence[int], int, int], Totals]


def couples_samples(measure: Measure, tolerance: float, allows_constant_count: bool) -> bool:
    """Whether a sample's loss depends on the others in its batch. Raises for a mean where a sum is due."""
    whole, halves = measure(_WHOLE, 0, 0), [measure(half, 0, 0) for half in _HALVES]
    if not whole.terms or all(half == whole for half in halves):  # the samples make no difference
        return False
    losses, counts = [half.loss for half in halves], {totals.terms for totals in (whole, *halves)}
    is_sum = _add_up(losses, whole.loss, tolerance)
    is_plain = is_sum or _add_up(losses, 2 * whole.loss, tolerance)  # a sum or a mean
    is_suspect = is_plain and len(counts) == 1 and not allows_constant_count
    if is_suspect and measure(_WHOLE * 2, 0, 0).terms in counts:
        raise UsageError(
            f"The task's count is {whole.terms:g} for any number of samples, so a short batch would weigh "
            "as much as a full one. Return the sum of the loss, and the number of terms in it."
        )
    parts = {name: [half.metrics.get(name, 0) for half in halves] for name in whole.metrics}
    odd = [name for name, total in whole.metrics.items() if not _add_up(parts[name], total, tolerance)]
    if is_sum and not odd:
        return False

    # Halves may also differ by their padding. Batches that all hold the same samples, some of them twice, do not.
    findings = set()
    for trial in range(_TRIALS):
        batches = [_steady(measure, rows, trial, tolerance) for rows in _SAME_SAMPLES]
        if None in batches:
            _refuse_noisy_mean(measure)
            return False
        findings.add(_finding(list(filter(None, batches)), odd, tolerance))
    if len(findings) > 1 or (finding := findings.pop()) is None:
        return False
    if finding != "coupled":
        raise _mean_for_sum(finding)
    return True


def _finding(batches: Sequence[Totals], suspect_metrics: list[str], tolerance: float) -> str | None:
    """`coupled`, or the name of what is a mean, or None."""
    once, twice, two_more, four_more, reordered = batches
    count_doubles = _add_up([once.terms] * 2, twice.terms, tolerance)
    if not _add_up([once.loss] * 2, twice.loss, tolerance):
        return "loss" if count_doubles and _add_up([once.loss], twice.loss, tolerance) else "coupled"
    # A statistic of the batch, such as a variance, is the same for two copies of it, but is not linear in one sample's.
    if not _add_up([once.loss, four_more.loss], 2 * two_more.loss, tolerance):
        return "coupled"
    if not _add_up([once.loss], reordered.loss, tolerance):  # as when each sample's neighbour is its negative
        return "coupled"
    for name in filter(once.metrics.get, suspect_metrics):
        if count_doubles and _add_up([once.metrics[name]], twice.metrics.get(name, 0), tolerance):
            return f"metric {name}"
    return None


def _steady(measure: Measure, rows: Sequence[int], trial: int, tolerance: float) -> Totals | None:
    """None if the loss depends on the seed, on earlier calls, or on a sample's row, as noise of a fixed seed does."""
    middle = len(rows) // 2
    one, other = measure(rows, trial, 2 * trial), measure([*rows[middle:], *rows[:middle]], trial, 2 * trial + 1)
    return one if _add_up([one.loss], other.loss, tolerance) else None


def _refuse_noisy_mean(measure: Measure) -> None:
    """Under noise, a mean still shows: over eight copies of a sample, sum over count is near an eighth of its own."""
    singles, copies = [], []
    for trial in range(_NOISY_TRIALS):
        one, many = measure([0], 0, trial), measure([0] * _COPIES, 0, trial)
        if not (one.loss and one.terms and many.terms):
            return
        singles.append(one.loss / one.terms)
        copies.append(many.loss / many.terms)
        if not (singles[0] * singles[-1] > 0 and 0 < copies[-1] / singles[0] < 1):
            return
    ratio = statistics.median(many / one for many, one in zip(copies, singles, strict=True))
    if 0.5 < ratio * _COPIES < 2 and max(many / statistics.median(singles) for many in copies) < 1 / 3:
        raise _mean_for_sum("loss")


def _add_up(parts: Sequence[float], total: float, tolerance: float) -> bool:
    """True also where a value is not finite, as that proves nothing."""
    return not abs(sum(parts) - total) > tolerance * sum(map(abs, parts)) + 1e-6


def _mean_for_sum(what: str) -> UsageError:
    return UsageError(
        f"The task's {what} is a mean where a sum is due: it stays the same for twice the samples, while the count "
        'doubles. The engine divides by the count, so multiply it by that, or use reduction="sum".'
    )
