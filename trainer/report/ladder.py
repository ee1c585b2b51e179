"""A comparison's ladder: each candidate at each size, how the lead moves, and the forecast."""

import math
import shlex
from dataclasses import dataclass, field

from trainer.report import forecast, intervals
from trainer.report.candidates import Contender, Contest
from trainer.report.criterion import Criterion
from trainer.report.files import number
from trainer.report.intervals import Gap
from trainer.report.settings import Setting
from trainer.report.text import measured, printable, with_range
from trainer.report.trials import ForecastRun, Trials


@dataclass
class Rung:
    """One candidate at one size."""

    overrides: list[str]
    setting: Setting | None  # None unless all its runs have finished
    gap: Gap = field(default_factory=Gap)  # how far it is behind the best at this size
    is_best: bool = False

    def fact(self, key: str) -> float:
        return number(self.setting and self.setting.fact(key))


@dataclass
class Forecast:
    run: ForecastRun
    law: forecast.PowerLaw | None = None
    mean: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    lack: str = "that takes three finished rungs whose loss is above 0 and falls with compute"  # if it has no law


@dataclass
class Ladder:
    rungs: dict[Contender, list[Rung]]  # the size of the tuning first
    forecasts: dict[Contender, Forecast]
    program: list[str]
    sign: int

    @property
    def leader(self) -> Contender | None:
        """The best candidate on the highest rung that any has finished."""
        tops = [(height, c) for c, rungs in self.rungs.items() for height, rung in enumerate(rungs) if rung.is_best]
        return max(tops, key=lambda top: top[0])[1] if tops else None

    def command(self, candidate: Contender) -> str:
        return printable(shlex.join([*self.program, *self.forecasts[candidate].run.overrides]))

    def trend(self, leader: Contender, rival: Contender) -> str:
        """Whether the lead is larger on the last rung than on the first, seed for seed."""
        leads = []
        for ours, theirs in ((self.rungs[leader][end].setting, self.rungs[rival][end].setting) for end in (0, -1)):
            if not (ours and theirs):
                return ""
            leads.append({s: self.sign * (theirs.seeds[s] - ours.seeds[s]) for s in ours.seeds.keys() & theirs.seeds})
        change, (first, last) = intervals.gap(leads[1], leads[0]), (intervals.mean([*lead.values()]) for lead in leads)
        way = "does not clearly change" if not change.p_value < 0.05 else "grows" if change.mean > 0 else "shrinks"
        return (
            f"The lead of {leader.name} over {rival.name} {way} with size: it goes from {first:.2g} to {last:.2g}, "
            f"by {with_range(change)}."
        )

    def outlook(self, objective: Criterion) -> str:
        """The forecast for the leader, in words."""
        if self.leader is None or (own := self.forecasts.get(self.leader)) is None:
            return ""
        if own.law is None:
            return f"There is no forecast: {own.lack}."
        largest = max(rung.fact("flops") for rung in self.rungs[self.leader] if rung.setting)
        low, high = (measured(end) for end in own.interval)
        return (
            f"At {own.run.flops:.2g} FLOPs, {own.run.flops / largest:.3g} times the largest rung, {self.leader.name} "
            f"is forecast to end at {objective.name} {measured(own.mean)} ({low} to {high})."
        )


def climb(contest: Contest, trials: Trials, objective: Criterion) -> Ladder:
    rungs, forecasts = {}, {}
    for name, candidate in zip(trials.candidates, contest.candidates, strict=True):
        settings = {
            why.rung: row.setting
            for row in candidate.rows
            if (why := row.setting.purpose) and why.stage in ("confirming", "ladder") and why.length == 1
            if len(row.setting.finished) == len(row.setting.runs)
        }
        rungs[candidate] = [Rung(words, settings.get(height)) for height, words in enumerate([[], *trials.ladder])]
        if name in trials.forecasts:
            forecasts[candidate] = _forecast(trials.forecasts[name], rungs[candidate])
    for alike in zip(*rungs.values(), strict=True):
        costs = [
            (rung, {seed: objective.sign * value for seed, value in rung.setting.seeds.items()})
            for rung in alike
            if rung.setting
        ]
        if costs:
            best, lowest = min(costs, key=lambda pair: intervals.mean([*pair[1].values()]))
            best.is_best = True
            for rung, own in costs:
                rung.gap = Gap() if rung is best else intervals.gap(own, lowest)
    return Ladder(rungs, forecasts, trials.program, objective.sign)


def _forecast(run: ForecastRun, rungs: list[Rung]) -> Forecast:
    points = [(rung.fact("flops"), rung.setting) for rung in rungs if rung.setting and rung.fact("flops") > 0]
    flops, means = [flops for flops, _ in points], [setting.mean for _, setting in points]
    if len(set(flops)) < 3 or min(means) <= 0 or (law := forecast.fit_law(flops, means)).exponent <= 0:
        return Forecast(run)
    seeds = [[*setting.seeds.values()] for _, setting in points]
    interval = forecast.interval(flops, seeds, run.flops)
    if forecast.is_steepening(flops, means, run.flops, interval[0]):
        return Forecast(
            run, lack="the loss falls ever faster, as it does near chance, so the rungs fix no law. Add larger ones"
        )
    return Forecast(run, law, law(run.flops), interval)
