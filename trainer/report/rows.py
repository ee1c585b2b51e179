"""A line of the ranked table, and the test that gives it its standing."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from trainer.report import intervals
from trainer.report.intervals import Gap
from trainer.report.settings import Setting


class Standing(StrEnum):
    """The first four are ranked. The rest follow them in the table, in this order."""

    BEST = "best"
    TIED = "within noise"
    UNTESTED = "needs seeds"
    BEHIND = "behind"
    UNFINISHED = "unfinished"
    FAILED = "failed"
    NO_VALUE = "no value"
    APART = "not comparable"
    OTHER_LENGTH = "other length"  # these four are a comparison's
    LADDER = "ladder"
    TUNING = "tuning"
    UNUSED = "unused"


@dataclass(eq=False)
class RankedSetting:
    """A setting's line in the ranked table."""

    setting: Setting
    standing: Standing
    apart: str = ""  # why it is not comparable
    rank: int | None = None
    gap: Gap = field(default_factory=Gap)  # how far it is behind the first
    test: Sequence[float] = ()  # each seed's value on the test set: shown, never ranked by
    seeds_at_target: int = 0
    updates_to_target: float = math.nan  # the mean, if every seed got there
    seconds_to_target: float = math.nan

    @property
    def trouble(self) -> str:
        """Counts the runs that did not finish, as in '1 failed, 2 running'."""
        states = Counter(run.status for run in self.setting.runs if run.status != "finished")
        return ", ".join(f"{count} {status}" for status, count in states.items())


def against_best(settings: Sequence[Setting], best: Setting, sign: int) -> list[tuple[Gap, Standing]]:
    """Returns how far each is behind `best`, and whether that is more than seed noise, by Holm's rule for them all."""

    def costs(setting: Setting) -> dict[str, float]:
        return {seed: sign * value for seed, value in setting.seeds.items()}

    def standing(gap: Gap, is_significant: bool) -> Standing:
        if math.isnan(gap.margin):
            return Standing.UNTESTED
        # On the seeds that they share, the one with the worse mean may be ahead.
        return Standing.BEHIND if is_significant and gap.mean > 0 else Standing.TIED

    gaps = [intervals.gap(costs(setting), costs(best)) for setting in settings]
    return list(zip(gaps, map(standing, gaps, intervals.holm([gap.p_value for gap in gaps])), strict=True))
