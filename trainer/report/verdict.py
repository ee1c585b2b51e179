"""Says in plain words who won, and how sure that is."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from trainer.report.candidates import Contender
from trainer.report.ranking import Comparison
from trainer.report.rows import Standing
from trainer.report.text import assignments, counted, listed, measured, printable, with_interval, with_range


@dataclass(frozen=True)
class Verdict:
    """The answer that the report opens with. Its tone sets the colour."""

    tone: Literal["clear", "unsure", "none"]
    headline: str
    details: str
    winner: Contender | None = None


def judge(comparison: Comparison) -> Verdict:
    if not comparison.contest.ranked:
        return _no_winner(comparison)
    leader, *rivals = comparison.contest.ranked
    score = _score(leader, comparison)
    ladder = comparison.ladder
    outlook = ladder.outlook(comparison.objective) if ladder else ""
    if not rivals and outlook:
        return Verdict("unsure", outlook, score)
    if not rivals:
        only = "candidate" if comparison.contest.has_candidates else "setting"
        only += " that can be ranked" if len(comparison.contest.candidates) > 1 else ""
        return Verdict("unsure", f"{leader.name} is the only {only}, so it is not ranked against another.", score)

    tied, untested, beaten = (
        [rival for rival in rivals if rival.standing is standing]
        for standing in (Standing.TIED, Standing.UNTESTED, Standing.BEHIND)
    )
    closest = (tied or untested or beaten)[0]
    margin = f"{closest.name} by {with_range(closest.gap)}"
    others = [rival for rival in beaten if rival is not closest]
    others.sort(key=lambda rival: rival is not comparison.contest.candidates[0])  # the baseline is never left out
    gaps = listed((f"{rival.name} by {with_range(rival.gap)}" for rival in others), 2)
    details = [score, f"It beats {gaps}." if others else ""]
    details += [_speedup(leader, comparison), _origin([leader, *rivals], comparison)]
    details += [ladder.trend(leader, closest), outlook] if ladder else []

    tone: Literal["clear", "unsure"] = "unsure"
    if (unequal := comparison.unequal_data) and not comparison.allows_unequal_data:
        most, least, ratio = unequal
        headline = f"No winner: {most.name} has seen {ratio:.3g} times as much data as {least.name}."
        details.insert(0, f"{leader.name} leads {margin}.")
    elif tied:
        headline = f"No clear winner: {leader.name} leads {margin}, within seed noise."
        allowance = f"That allows for {len(rivals)} rivals, by Holm's rule. " if closest.gap.interval[0] > 0 else ""
        details.insert(1, f"{allowance}More seeds may settle it.")
    elif untested:
        headline = f"{leader.name} leads {margin}, but one seed cannot tell a win from seed noise."
        lacking = listed((rival.name for rival in untested), 1)
        lacking = "" if len(leader.setting.seeds) == 1 else f"Only one seed finished for {lacking}. "
        repeat = "with hydra.sweeper.seeds=3" if comparison.trials else "the leaders with seed=0,1,2"
        details.insert(1, f"{lacking}Repeat {repeat}.")
    elif _is_under_way(leader, comparison):
        headline = f"So far {leader.name} leads {margin}, but runs are unfinished."
    else:
        among = " among the comparable runs" if comparison.standing(Standing.APART) else ""
        rest = ", and the rest too" if others else ""
        tone, headline = "clear", f"{leader.name} beats {margin}{rest}{among}."
    return Verdict(tone, headline, " ".join(filter(None, details)), leader if tone == "clear" else None)


def census(comparison: Comparison) -> str:
    """Counts the runs, as in '18 runs in 6 settings: 17 finished, 1 failed'."""
    states = Counter(run.status for run in comparison.runs).most_common()
    total = f"{counted(len(comparison.runs), 'run')} in {counted(len(comparison.rows), 'setting')}"
    return f"{total}: {', '.join(f'{count:,} {status}' for status, count in states)}"


def _no_winner(comparison: Comparison) -> Verdict:
    name = comparison.objective.name
    if comparison.trials and not comparison.trials.is_complete:
        details = "If it has been stopped, repeat its command."
        return Verdict("none", "No winner yet: the comparison has not finished.", details)
    if unfinished := comparison.standing(Standing.UNFINISHED):
        leader = unfinished[0].setting
        details = f"No unfinished run has logged {name} yet."
        if leader.seeds:
            details = f"So far {leader.label} is ahead, with {name} {measured(leader.mean)}."
        return Verdict("none", "No winner yet: no setting has finished.", details)
    if not any(row.setting.lost_seeds for row in comparison.rows):
        return Verdict("none", f"No winner: no run has a final {name}.", "Choose another with --metric.")
    headline = "No winner: every setting has a failed run or cannot be ranked."
    if all(run.failed for run in comparison.runs):
        headline = "No winner: every run failed."
    return Verdict("none", headline, "The errors are below.")


def _is_under_way(leader: Contender, comparison: Comparison) -> bool:
    if comparison.trials:
        return not comparison.trials.is_complete
    return any(row.trouble for row in (*comparison.standing(Standing.UNFINISHED), leader.best) if row)


def _score(leader: Contender, comparison: Comparison) -> str:
    assert leader.best is not None
    best, test, objective = leader.setting, leader.best.test, comparison.objective
    spread = f"± {measured(best.margin, best.mean)} over {len(best.seeds)} {comparison.repeats}"
    spread = spread if len(best.seeds) > 1 else "with one seed"
    tested = f" ({printable(objective.test_metric)} {with_interval(test)})" if test else ""
    subject = f"At {assignments(leader.tuned)} it" if leader.tuned else "It"
    return f"{subject} ends at {objective.name} {measured(best.mean)} {spread}{tested}."


def _speedup(leader: Contender, comparison: Comparison) -> str:
    baseline, speedup = comparison.contest.candidates[0], leader.speedup
    if leader is baseline or speedup is None or speedup.is_rough:
        return ""
    seconds = f" and {text} in seconds" if (text := speedup.text(speedup.seconds)) else ""
    return (
        f"Its speed-up over {baseline.name} is {speedup.text(speedup.updates)}{speedup.range_text} in updates{seconds}."
    )


def _origin(ranked: list[Contender], comparison: Comparison) -> str:
    """Says which seeds the figures come from."""
    unpaired = [rival.name for rival in ranked[1:] if rival.standing is not Standing.UNTESTED and not rival.gap.pairs]
    pairing = f" It shares too few seeds with {listed(unpaired)} to compare seed for seed." if unpaired else ""
    if comparison.trials:
        return f"The figures come from fresh seeds, which no tuning saw.{pairing}"
    was_chosen = (
        any(candidate.tries > 1 for candidate in ranked) if comparison.contest.has_candidates else len(ranked) > 2
    )
    if was_chosen:
        return (
            "The figures come from the seeds that chose the values, so they look a little too good; "
            f"hydra/sweeper=compare confirms on fresh ones.{pairing}"
        )
    return pairing.lstrip()
