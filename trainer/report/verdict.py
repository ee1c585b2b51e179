"""Says in plain words who won, and how sure that is."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from trainer.report.ranking import Comparison, Row, Standing
from trainer.report.text import counted, listed, measured, printable, with_interval


@dataclass(frozen=True)
class Verdict:
    """The answer that the report opens with. Its tone sets the colour."""

    tone: Literal["clear", "unsure", "none"]
    headline: str
    details: str


def judge(comparison: Comparison) -> Verdict:
    if not comparison.ranked:
        return _no_winner(comparison)
    winner, *rivals = comparison.ranked
    best = winner.setting
    spread = f"± {measured(best.margin, best.mean)} over {len(best.seeds)} seeds"
    spread = spread if len(best.seeds) > 1 else "with one seed"
    test = f" ({printable(comparison.objective.test_metric)} {with_interval(winner.test)})" if winner.test else ""
    score = f"It ends at {comparison.objective.name} {measured(best.mean)} {spread}{test}."
    if not rivals:
        only = "the only setting" + (" that can be ranked" if len(comparison.rows) > 1 else "")
        return Verdict("unsure", f"Nothing to compare: {best.label} is {only}.", score)
    tied, untested = comparison.standing(Standing.TIED), comparison.standing(Standing.UNTESTED)
    if tied:
        headline = f"No clear winner: {best.label} leads, but within seed noise of {_names(tied)}."
        details = f"{score} {_lead(tied[0])}{_pairing(winner, tied[0], comparison)}"
        details += f" More seeds may settle it.{_other_optimizer(comparison, tied[0])}"
        return Verdict("unsure", headline, details)
    if untested:
        lacking = "" if len(best.seeds) == 1 else f" Only one seed finished for {_names(untested)}."
        headline = f"{best.label} leads, but one seed cannot tell a win from seed noise."
        details = f"{score} {_lead(rivals[0])}{lacking} Repeat the leaders with seed=0,1,2."
        return Verdict("unsure", headline, details)
    details = f"{score} {_lead(rivals[0])}{_other_optimizer(comparison, rivals[0])}"
    if any(row.trouble for row in comparison.standing(Standing.UNFINISHED)) or winner.trouble:
        return Verdict("unsure", f"{best.label} leads the finished runs, by more than seed noise.", details)
    among = " among the comparable runs" if comparison.standing(Standing.APART) else ""
    return Verdict("clear", f"{best.label} wins{among}, by more than seed noise.", details)


def census(comparison: Comparison) -> str:
    """Counts the runs, as in '18 runs in 6 settings: 17 finished, 1 failed'."""
    states = Counter(run.status for run in comparison.runs).most_common()
    total = f"{counted(len(comparison.runs), 'run')} in {counted(len(comparison.rows), 'setting')}"
    return f"{total}: {', '.join(f'{count:,} {status}' for status, count in states)}"


def _no_winner(comparison: Comparison) -> Verdict:
    name = comparison.objective.name
    if unfinished := comparison.standing(Standing.UNFINISHED):
        leader = unfinished[0].setting
        details = f"No unfinished run has logged {name} yet."
        if leader.seeds:
            details = f"So far {leader.label} is ahead, with {name} {measured(leader.mean)}."
        return Verdict("none", "No winner yet: no setting has finished.", details)
    if not comparison.standing(Standing.FAILED):
        return Verdict("none", f"No winner: no run has a final {name}.", "Choose another with --metric.")
    headline = "No winner: every setting has a failed run or cannot be ranked."
    if all(run.failed for run in comparison.runs):
        headline = "No winner: every run failed."
    return Verdict("none", headline, "The errors are below.")


def _names(rows: list[Row]) -> str:
    return listed((row.setting.label for row in rows), 1)


def _lead(rival: Row) -> str:
    lead = f"Its lead over {rival.setting.label} is {measured(rival.gap, rival.setting.mean)}"
    if math.isnan(rival.gap_margin):
        return f"{lead}."
    return f"{lead}; seed noise could explain up to {measured(rival.gap_margin, rival.setting.mean)}."


def _pairing(winner: Row, rival: Row, comparison: Comparison) -> str:
    """A seed fixes the weights and data order of both, so winning on each one is worth a mention."""
    ours, theirs = winner.setting.seeds, rival.setting.seeds
    shared = ours.keys() & theirs.keys()
    wins = sum(comparison.objective.sign * (theirs[seed] - ours[seed]) > 0 for seed in shared)
    return f" Seed for seed, it is ahead on {wins} of {len(shared)}." if len(shared) > 1 else ""


def _other_optimizer(comparison: Comparison, mentioned: Row) -> str:
    leaders = comparison.best_of_each_optimizer
    if len(leaders) < 2 or (row := leaders[1]) is mentioned:
        return ""
    noise = {Standing.BEHIND: ", more than seed noise", Standing.TIED: ", within seed noise"}.get(row.standing, "")
    gap = measured(row.gap, row.setting.mean)
    return f" The best with another optimizer, {row.setting.label}, is {gap} behind{noise}."
