"""Finds out from a few samples whether a task's loss is a sum over them, which all splitting of a batch relies on.

A verdict takes proof. Halves may differ from their whole by padding or by noise, and neither is a mistake.
"""

import contextlib
import math
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer.errors import UsageError

SAMPLES = 4
_WHOLE, _HALVES = (0, 1, 2, 3), ((0, 1), (2, 3))
_TRIALS = 3
_NOISY_TRIALS = 12
_COPIES = 8
_SIGN_TRIALS = 16  # that all but one have the same sign by chance is 1 in 2,000
_BATCHES_FOR_A_METRIC = 16


class Totals(NamedTuple):
    """What a task has returned for one batch."""

    loss: float
    terms: float  # its count
    metrics: dict[str, float | int]  # a vector is added up
    shapes: Any  # of the batch's samples, which padding changes; None if they are not all tensors
    samples: Sequence[bytes] = ()  # a digest of each as it was collated, if there are `shapes`
    per_sample: Collection[str] = ()  # the metrics that have as many values as the batch has samples


class NoVerdict(Exception):
    """A batch of another size than the run's may fail for reasons of its own, such as its memory."""


# Calls the task on a batch of these samples. The first key seeds their augmentation, and the second all other noise.
Measure = Callable[[Sequence[int], int, int], Totals]


@dataclass
class SumCheck:
    measure: Measure
    tolerance: float  # relative

    def couples_samples(self, is_declared: bool) -> bool:
        """Whether a sample's loss depends on the others in its batch. Raises for a mean where a sum is due."""
        whole, *halves = (self.measure(rows, 0, 0) for rows in (_WHOLE, *_HALVES))
        if not whole.terms:
            return False
        if names := set(whole.per_sample).intersection(*(half.per_sample for half in halves)):
            raise UsageError(f"The task's metric {min(names)} has one value a sample. Return their sum.")
        if {half.terms for half in halves} == {whole.terms} == {self.measure(_WHOLE * 2, 0, 0).terms}:
            return self._couples_with_constant_count(whole, halves, is_declared)
        findings = {"sum"}
        if not self._add_up([half.loss for half in halves], whole.loss):
            findings = {self._finding(trial) for trial in range(_TRIALS)}
        if findings == {"mean"}:
            raise _mean_for_sum("loss")
        couples = findings == {"coupled"}
        if couples:
            self._refuse_coupled_mean()
        elif "noisy" in findings:
            self._refuse_noisy_mean()
            couples = self._samples_interact() and self._depends_on_the_split()
        is_plain = not (is_declared or couples or "noisy" in findings)
        with contextlib.suppress(NoVerdict):
            self._check_metrics(whole, halves, is_plain)
            if not is_plain:
                self._check_shares(whole)
        return couples

    def _couples_with_constant_count(self, whole: Totals, halves: list[Totals], is_declared: bool) -> bool:
        """One term for the whole batch is right only for a loss that cannot be taken apart."""

        def as_sum(rows: Sequence[int], *keys: int) -> Totals:
            totals = self.measure(rows, *keys)
            return totals._replace(loss=totals.loss * len(rows), terms=len(rows), metrics={})

        losses = [half.loss for half in halves]
        if whole.terms == 1 and (is_declared or {*losses} == {whole.loss}):
            return False
        is_sum = self._add_up(losses, whole.loss)
        if whole.terms == 1 and not is_sum and SumCheck(as_sum, self.tolerance).couples_samples(is_declared):
            return True
        raise UsageError(
            f"The task's count is {whole.terms:g} for any number of samples. Return the sum of the loss, and the "
            "number of terms in it. Of a batch (inputs, targets), that is len(inputs) and not len(batch)."
        )

    def _finding(self, trial: int) -> str:
        """Why halves differ from their whole. Batches of the same samples, some of them repeated, are padded alike."""
        batches = (_WHOLE, _WHOLE * 2, (*_WHOLE, 0, 0), (*_WHOLE, 0, 0, 0, 0), (0, 2, 1, 3), *_HALVES)
        results = [self._steady(rows, trial) for rows in batches]
        if None in results:
            return "noisy"
        once, twice, two_more, four_more, reordered, *halves = filter(None, results)
        if self._is_mean(once.loss, twice.loss, once, twice):
            return "mean"
        if self._add_up([half.loss for half in halves], once.loss):
            return "sum"
        is_padding = not _are_alike(once, halves) and (
            self._add_up([once.loss] * 2, twice.loss)
            and self._add_up([once.loss, four_more.loss], 2 * two_more.loss)  # a variance is not linear in copies
            and self._add_up([once.loss], reordered.loss)  # a sample's neighbour may be its negative
        )
        return "padding" if is_padding else "coupled"

    def _steady(self, rows: Sequence[int], trial: int) -> Totals | None:
        """None if the loss depends on the seed, on earlier calls, or on a sample's row, as seeded noise does."""
        middle = len(rows) // 2
        one = self.measure(rows, trial, 2 * trial)
        other = self.measure([*rows[middle:], *rows[:middle]], trial, 2 * trial + 1)
        return one if self._add_up([one.loss], other.loss) else None

    def _refuse_coupled_mean(self) -> None:
        """Each doubling of a batch adds twice as much to a sum as the last did, and to a contrastive mean log 2."""
        with contextlib.suppress(NoVerdict):  # from two copies on, where a sample's nearest neighbour is itself
            once, twice, fourfold = (self.measure(_HALVES[0] * copies, 0, 0) for copies in (2, 4, 8))
            first, second = twice.loss - once.loss, fourfold.loss - twice.loss
            is_clear = first > 10 * self.tolerance * abs(once.loss) and fourfold.terms == 4 * once.terms
            if is_clear and 0 <= second < 1.4 * first:
                raise _mean_for_sum("loss")

    def _refuse_noisy_mean(self) -> None:
        """Under noise, a mean still shows: for eight copies of a sample, sum over count falls to about an eighth."""
        singles, copies = [], []
        for trial in range(_NOISY_TRIALS):
            one, many = self.measure([0], 0, trial), self.measure([0] * _COPIES, 0, trial)
            if not (one.loss and one.terms and many.terms):
                return
            singles.append(one.loss / one.terms)
            copies.append(many.loss / many.terms)
            if not (singles[0] * singles[-1] > 0 and 0 < copies[-1] / max(singles, key=abs) < 1):
                return
        ratio = statistics.median(many / one for many, one in zip(copies, singles, strict=True))
        if 0.5 < ratio * _COPIES < 2 and max(many / statistics.median(singles) for many in copies) < 1 / 3:
            raise _mean_for_sum("loss")

    def _samples_interact(self) -> bool:
        """Under one seed, a sum over samples has f(A, B) + f(C, D) = f(A, D) + f(C, B)."""
        (a, b), c, d = _HALVES, (4, 5), (6, 7)
        ab, again, cd, ad, cb = (self.measure(rows, 0, 0) for rows in (a + b, a + b, c + d, a + d, c + b))
        # Not so if the collate function pads or mixes them.
        is_comparable = ab.shapes is not None and [*ad.samples, *cb.samples] == [
            *ab.samples[:2],
            *cd.samples[2:],
            *cd.samples[:2],
            *ab.samples[2:],
        ]
        is_seeded = self._add_up([ab.loss], again.loss)
        return is_comparable and is_seeded and not self._add_up([ab.loss, cd.loss], ad.loss + cb.loss)

    def _depends_on_the_split(self) -> bool:
        """A sign test of 16 samples against their eight pairs. Noise alone is as often above as below."""
        signs = {False: 0, True: 0}
        for trial in range(_SIGN_TRIALS):
            rows = range(16 * trial, 16 * trial + 16)
            whole = self.measure(rows, trial, 9 * trial)
            pairs = [self.measure(rows[2 * i : 2 * i + 2], trial, 9 * trial + i + 1) for i in range(8)]
            signs[whole.loss > sum(pair.loss for pair in pairs)] += 1
            if min(signs.values()) > 1 or not _are_alike(whole, pairs):
                return False
        return True

    def _check_metrics(self, whole: Totals, halves: list[Totals], is_plain: bool) -> None:
        """A metric of 0, as an untrained model's accuracy, shows nothing. Unless it is a whole number, look further.

        Under noise or coupling, a sum of hits may stay as it is for copies, so a round value shows nothing either.
        """
        suspects = {
            name
            for name, total in whole.metrics.items()
            if isinstance(total, float)
            and not (total and self._add_up([h.metrics.get(name, 0) for h in halves], total))
        }
        for number in range(_BATCHES_FOR_A_METRIC):
            if not suspects:
                return
            rows = [SAMPLES * number + row for row in _WHOLE]
            once = self.measure(rows, 0, 0)
            values = {name: once.metrics.get(name, 0) for name in sorted(suspects)}
            if shown := [name for name, value in values.items() if (value if is_plain else not _is_round(value))]:
                others = [self.measure(rows * copies, 0, copies) for copies in (2, 3)]
                for name in shown:
                    if all(self._is_mean(once.metrics[name], more.metrics.get(name, 0), once, more) for more in others):
                        raise _mean_for_sum(f"metric {name}")
                suspects -= {*shown}

    def _check_shares(self, whole: Totals) -> None:
        """A share of 7 or of 11 samples, such as an accuracy, is no round number, but times the count it is whole."""
        counts: dict[str, set[float]] = {name: set() for name, sum_ in whole.metrics.items() if isinstance(sum_, float)}
        for number in range(_BATCHES_FOR_A_METRIC):
            if not counts:
                return
            totals = self.measure(range(11 * number, 11 * number + (7, 11)[number % 2]), 0, number)
            for name in sorted(filter(totals.metrics.get, counts)):
                value = totals.metrics[name]
                counts[name].add(totals.terms)
                if not (0 < value < 1 and _is_near_integer(value * totals.terms)) or _is_round(value):
                    del counts[name]
                elif len(counts[name]) > 1:
                    raise _mean_for_sum(f"metric {name}")

    def _is_mean(self, value: float, of_copies: float, once: Totals, copies: Totals) -> bool:
        return (
            abs(value) > 1e-4
            and math.isfinite(of_copies)
            and copies.terms >= 2 * once.terms
            and self._add_up([value], of_copies)
        )

    def _add_up(self, parts: Sequence[float], total: float) -> bool:
        """True also where a value is not finite, as that proves nothing."""
        return not abs(sum(parts) - total) > self.tolerance * sum(map(abs, parts)) + 1e-6


def _is_near_integer(value: float) -> bool:
    return abs((value + 0.5) % 1 - 0.5) < 1e-3


def _is_round(value: float) -> bool:
    """Whether it is a number of halves, thirds or quarters, as a count of hits or a mean of a few such is."""
    return _is_near_integer(12 * value)


def _are_alike(whole: Totals, halves: Sequence[Totals]) -> bool:
    return whole.shapes is not None and all(half.shapes == whole.shapes for half in halves)


def _mean_for_sum(what: str) -> UsageError:
    return UsageError(
        f"The task's {what} is a mean where a sum is due: it does not grow with the samples, as the count does. "
        'The engine divides by the count, so multiply it by that, or use reduction="sum".'
    )
