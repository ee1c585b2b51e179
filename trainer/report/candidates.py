"""The question that the runs ask: which settings are tries of one candidate, and how the candidates compare."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from trainer.report.criterion import Criterion
from trainer.report.identity import under
from trainer.report.intervals import Gap
from trainer.report.rows import RankedSetting, Standing, against_best
from trainer.report.runs import Run
from trainer.report.settings import LENGTH_KEYS, RATE_KEYS, Setting, group_by, label_settings
from trainer.report.speedup import MIN_LENGTHS, Point, Speedup, from_curves, from_lengths, interval
from trainer.report.text import assignments, printable
from trainer.report.trials import Trials, short_name

# What an ordinary grid is taken to tune: the first of these that leaves something to compare.
_TUNED = (("optimizer", "scheduler", "lr_scaling", "param_groups", "train.clip_grad_norm"), RATE_KEYS)


@dataclass(eq=False)
class Contender:
    """One of the things that are compared, with all its settings in the order of the table."""

    name: str
    rows: list[RankedSetting]
    best: RankedSetting | None = None  # at the length of the contest
    tries: int = 1  # how many settings that is the best of
    tuned: dict[str, Any] = field(default_factory=dict)  # its values of the tuned keys
    edges: list[str] = field(default_factory=list)  # the keys that a comparison left at the edge of the grid
    standing: Standing = Standing.UNFINISHED
    gap: Gap = field(default_factory=Gap)  # how far it is behind the best candidate
    by_length: list[Setting] = field(default_factory=list)  # its best at each length, the shortest first
    speedup: Speedup | None = None

    @property
    def setting(self) -> Setting:
        assert self.best is not None
        return self.best.setting


@dataclass
class Contest:
    """The candidates, each at its best values. Where only tuned keys differ, every setting stands for itself."""

    candidates: list[Contender]  # in the order of the command; the first is the baseline
    has_candidates: bool = True
    length: Any = None  # at which they are compared, or None if they have none in common

    @property
    def ranked(self) -> list[Contender]:
        return sorted((c for c in self.candidates if c.best), key=lambda c: (c.best and c.best.rank) or 0)

    @property
    def in_order(self) -> list[Contender]:
        return self.ranked + [candidate for candidate in self.candidates if not candidate.best]


def hold_contest(
    rows: list[RankedSetting], runs: list[Run], keys: list[str], objective: Criterion, trials: Trials | None
) -> Contest:
    """Takes the ranked table. Names each setting's candidate, and may correct a row's standing for the rivals."""
    for row in rows:
        row.setting.candidate = row.setting.optimizer
    contest = _of_comparison(rows, trials) if trials else _of_grid(rows, runs, keys)
    if contest.ranked:
        leader, *rivals = contest.ranked
        leader.standing = Standing.BEST
        results = against_best([rival.setting for rival in rivals], leader.setting, objective.sign)
        for rival, (gap, standing) in zip(rivals, results, strict=True):
            rival.gap, rival.standing = gap, standing
            if rival.best and leader.best and leader.best.rank == 1:
                rival.best.standing = standing
    if contest.has_candidates and contest.candidates[0].best:
        _time(contest, objective)
    return contest


def _of_comparison(rows: list[RankedSetting], trials: Trials) -> Contest:
    for row in rows:
        setting, purpose = row.setting, row.setting.purpose
        assert purpose is not None
        setting.candidate = printable(short_name(purpose.candidate)) or setting.optimizer
        tuned = trials.candidates.get(purpose.candidate)
        values = {key: setting.config.get(key, setting.shown.get(key)) for key in (tuned.values if tuned else ())}
        words = [setting.candidate, assignments(values)]
        words += [f"length={purpose.length:g}"] if purpose.length != 1 else []
        words += map(printable, trials.ladder[purpose.rung - 1]) if purpose.stage == "ladder" else []
        words += [f"({purpose.stage})"] if purpose.stage != "confirming" else []
        setting.label = " ".join(filter(None, words))
    candidates = []
    for name, tuned in trials.candidates.items():
        own = [row for row in rows if (purpose := row.setting.purpose) and purpose.candidate == name]
        candidate = _candidate(own[0].setting.candidate if own else printable(short_name(name)), own, length=1)
        candidate.tuned, candidate.edges = tuned.values, tuned.edges
        if trials.is_complete and candidate.standing is Standing.TUNING:
            candidate.standing = Standing.FAILED
        candidates.append(candidate)
    return Contest(candidates, length=1)


def _of_grid(rows: list[RankedSetting], runs: list[Run], keys: list[str]) -> Contest:
    comparable = [row for row in rows if not row.apart]
    known = [row for row in comparable if row.setting.config]
    for tuned in _TUNED:
        own = [key for key in keys if not under(key, *tuned, *LENGTH_KEYS) or key.endswith("._target_")]
        groups = _grouped(known, own)
        # In a random search, no two settings differ in the rate alone.
        if len(groups) > 1 and (tuned is _TUNED[0] or len(groups) < len(known)):
            break
    else:
        return Contest([_candidate(row.setting.label, [row], None) for row in rows], has_candidates=False)

    order = {run: index for index, run in enumerate(runs)}
    members = [alike for key, alike in _grouped(comparable, own).items() if key in groups]
    members.sort(key=lambda alike: min(order[row.setting.runs[0]] for row in alike))
    firsts = [next(row.setting for row in alike if row.setting.config) for alike in members]
    names = [Setting(s.config, s.runs, shown={key: s.shown[key] for key in own if key in s.shown}) for s in firsts]
    label_settings(names, own)
    length = _longest_in_common(members)
    candidates = [_candidate(name.label, alike, length) for name, alike in zip(names, members, strict=True)]
    for candidate in candidates:
        for row in candidate.rows:
            row.setting.candidate = candidate.name
        if candidate.best:
            candidate.tuned = {key: value for key, value in candidate.setting.shown.items() if key not in own}
    return Contest(candidates, length=length)


def _grouped(rows: list[RankedSetting], keys: list[str]) -> dict[Any, list[RankedSetting]]:
    return group_by(rows, lambda row: tuple(map(row.setting.shown.get, keys)))


def _candidate(name: str, rows: list[RankedSetting], length: Any) -> Contender:
    tries = [row for row in rows if length in (None, row.setting.length) and row.standing is not Standing.LADDER]
    best = next((row for row in tries if row.rank), None)
    return Contender(name, rows, best, len(tries), standing=tries[0].standing if tries else Standing.UNFINISHED)


def _longest_in_common(members: list[list[RankedSetting]]) -> Any:
    ranked = [[row.setting for row in alike if row.rank] for alike in members]
    lengths = [{setting.length for setting in settings} for settings in ranked if settings]
    common = [s for settings in ranked for s in settings if all(s.length in own for own in lengths)]
    return max(common, key=lambda setting: setting.runs[0].budget).length if common else None


def _time(contest: Contest, objective: Criterion) -> None:
    """Gives each ranked candidate its speed-up over the first."""
    points = {}
    for candidate in contest.ranked:
        complete = [row.setting for row in candidate.rows if row.rank or row.standing is Standing.OTHER_LENGTH]
        bests = [alike[0] for alike in group_by(complete, lambda setting: setting.length).values()]
        candidate.by_length = sorted((s for s in bests if not math.isnan(s.updates)), key=lambda s: s.updates)
        points[candidate] = [Point(s.updates, s.seconds, objective.sign * s.mean) for s in candidate.by_length]
    baseline = contest.candidates[0]
    if len(points) < 2:
        return
    for candidate, own in points.items():
        if len(points[baseline]) < MIN_LENGTHS:
            candidate.speedup = from_curves(baseline.setting, candidate.setting, objective)
        elif own:
            candidate.speedup = from_lengths(points[baseline], own, objective.sign * candidate.setting.mean)
            if candidate is not baseline and candidate.speedup.bound is None:
                ends = interval(baseline.by_length, candidate.by_length, candidate.setting, objective.sign)
                candidate.speedup = replace(candidate.speedup, interval=ends)
