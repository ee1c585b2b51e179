"""Ranks the settings, tests each against the first, and times them to a common target."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.report import intervals
from trainer.report.candidates import Contender, Contest, hold_contest
from trainer.report.criterion import Criterion, choose_objective, own_objective
from trainer.report.ladder import Ladder, climb
from trainer.report.repeats import repeat_over
from trainer.report.rows import RankedSetting, Standing, against_best
from trainer.report.runs import Run
from trainer.report.settings import Setting, group_by, group_runs
from trainer.report.text import printable
from trainer.report.trials import Trials

_SAME_DATA = 1.05  # lengths are rounded to whole updates, and epochs to whole batches


@dataclass
class Comparison:
    """All settings in the order of the table. The verdict, the cautions and every output are made from this."""

    objective: Criterion
    runs: list[Run]
    keys: list[str]  # the config keys that differ
    rows: list[RankedSetting]
    contest: Contest
    trials: Trials | None  # if hydra/sweeper=compare made the runs
    target: float = math.nan
    ladder: Ladder | None = None
    over: str | None = None  # the key whose values are the repeats, in place of the seed
    allows_unequal_data: bool = False

    @property
    def ranked(self) -> list[RankedSetting]:
        return [row for row in self.rows if row.rank]

    @property
    def judged(self) -> list[RankedSetting]:
        """Returns the ranked rows of the length at which the candidates are compared."""
        return [row for row in self.ranked if self.contest.length in (None, row.setting.length)]

    @property
    def best_of_each_candidate(self) -> list[RankedSetting]:
        return [rows[0] for rows in group_by(self.judged, lambda row: row.setting.candidate).values()]

    @property
    def unequal_data(self) -> tuple[Contender, Contender, float] | None:
        """The ranked candidates that have seen the most and the least data, and the ratio, if it is beyond rounding."""
        seen = {c: intervals.mean([run.data_seen for run in c.setting.finished]) for c in self.contest.ranked}
        seen = {candidate: amount for candidate, amount in seen.items() if amount > 0}
        if not seen:
            return None
        most, least = max(seen, key=seen.__getitem__), min(seen, key=seen.__getitem__)
        return (most, least, ratio) if (ratio := seen[most] / seen[least]) > _SAME_DATA else None

    @property
    def repeats(self) -> str:
        return f"values of {printable(self.over)}" if self.over else "seeds"

    @property
    def has_test(self) -> bool:
        return any(row.test for row in self.rows)

    def standing(self, standing: Standing) -> list[RankedSetting]:
        return [row for row in self.rows if row.standing is standing]


def compare(
    runs: list[Run],
    trials: Trials | None = None,
    metric: str | None = None,
    mode: str | None = None,
    target: float | None = None,
    over: str | None = None,
    allows_unequal_data: bool = False,
) -> Comparison:
    if over := over or (trials and trials.over) or None:
        repeat_over(runs, over)
    objective = choose_objective(runs, metric, mode)
    for run in runs:
        run.measure(objective.metric)
    settings, keys = group_runs(runs)
    apart = _not_comparable(settings, objective, check_objective=metric is None)
    rows = [RankedSetting(setting, _standing(setting, apart), apart.get(setting, "")) for setting in settings]
    order = list(Standing)
    rows.sort(key=lambda row: (order.index(row.standing), _cost(row.setting, objective)))
    _rank([row for row in rows if row.standing is Standing.BEHIND], objective)
    comparison = Comparison(objective, runs, keys, rows, hold_contest(rows, runs, keys, objective, trials), trials)
    comparison.over, comparison.allows_unequal_data = (
        over,
        allows_unequal_data or bool(trials and trials.allow_unequal_data),
    )
    comparison.ladder = climb(comparison.contest, trials, objective) if trials and trials.ladder else None
    comparison.target = _common_target(comparison) if target is None else target
    for row in rows:
        row.test = row.setting.final(objective.test_metric)
        if not row.apart:
            _time_to_target(row, objective, comparison.target)
    return comparison


def _cost(setting: Setting, objective: Criterion) -> float:
    return math.inf if math.isnan(setting.mean) else objective.sign * setting.mean


def _standing(setting: Setting, apart: dict[Setting, str]) -> Standing:
    if setting.purpose and setting.purpose.stage != "confirming":
        return Standing(setting.purpose.stage)
    if setting.lost_seeds:  # The mean of the surviving seeds would flatter it.
        return Standing.FAILED
    if setting in apart:
        return Standing.APART
    if setting.finished:
        return Standing.OTHER_LENGTH if setting.purpose and setting.length != 1 else Standing.BEHIND
    return Standing.NO_VALUE if all(run.status == "finished" for run in setting.runs) else Standing.UNFINISHED


def _not_comparable(settings: list[Setting], objective: Criterion, check_objective: bool) -> dict[Setting, str]:
    """Returns the settings with another objective, data or task than most finished runs, and which it is."""
    apart = {}
    for setting in settings:
        own = own_objective(setting.runs[0])
        if check_objective and own and own.metric != objective.metric:
            apart[setting] = "another objective"
    if check_objective:
        modes = {s: s.config.get("eval.mode") for s in settings if s not in apart}
        apart |= dict.fromkeys(_minority(modes), "another objective")
    fingerprints = {s.section("data"): known for s in settings if (known := s.fact("data_fingerprint"))}

    def data(setting: Setting) -> Any:
        section = setting.section("data")
        fingerprint = setting.fact("data_fingerprint") or fingerprints.get(section)
        return fingerprint or setting.section("data.val") or section or setting.config.get("choices.data")

    apart |= dict.fromkeys(_minority({s: data(s) for s in settings if s not in apart}), "other data")
    groups = {s: s.fact("eval_group_size") for s in settings if s not in apart}  # of a loss that couples samples
    apart |= dict.fromkeys(_minority(groups), "evaluation groups of another size")
    tasks = {s: s.config.get("choices.task") for s in settings if s not in apart}
    return apart | dict.fromkeys(_minority(tasks), "another task")


def _minority(values: dict[Setting, Any]) -> list[Setting]:
    camps = group_by((setting for setting in values if values[setting] is not None), values.get)

    def size(value: Any) -> tuple[int, int]:
        return sum(len(s.finished) for s in camps[value]), sum(len(s.counted) for s in camps[value])

    largest = max(camps, key=size, default=None)
    return [setting for value, camp in camps.items() if value != largest for setting in camp]


def _rank(rows: list[RankedSetting], objective: Criterion) -> None:
    for rank, row in enumerate(rows, 1):
        row.rank, row.standing = rank, Standing.BEST
        if rank > 1:
            [(row.gap, row.standing)] = against_best([row.setting], rows[0].setting, objective.sign)


def _common_target(comparison: Comparison) -> float:
    """Returns the hardest value that the better half of the settings, and each candidate's best, all ended at."""
    rows = comparison.ranked or [row for row in comparison.standing(Standing.UNFINISHED) if row.setting.seeds]
    rows = rows[: len(rows) // 2 + 1] + comparison.best_of_each_candidate
    sign = comparison.objective.sign
    return sign * max((sign * run.value for row in rows for run in row.setting.counted), default=math.nan)


def _time_to_target(row: RankedSetting, objective: Criterion, target: float) -> None:
    firsts: dict[str, tuple[float, float]] = {}
    for run in row.setting.counted:
        if curve := run.curves.get(objective.metric):
            hits = np.flatnonzero(objective.sign * curve.values <= objective.sign * target)
            if len(hits):
                reached = float(curve.steps[hits[0]]), float(curve.seconds[hits[0]])
                # Of copies the earliest, since a branch lacks the start of its curve.
                firsts[run.seed] = min(reached, firsts.get(run.seed, reached))
    row.seeds_at_target = len(firsts)
    if len(firsts) == len(row.setting.seeds) and not row.setting.lost_seeds:
        row.updates_to_target = intervals.mean([updates for updates, _ in firsts.values()])
        row.seconds_to_target = intervals.mean([seconds for _, seconds in firsts.values()])
