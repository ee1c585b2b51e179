"""The reasons to doubt a ranking."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer.report.files import number
from trainer.report.identity import under
from trainer.report.ranking import Comparison
from trainer.report.rows import RankedSetting, Standing
from trainer.report.runs import Run
from trainer.report.settings import LENGTH_KEYS, RATE_KEYS, Setting, display_key, group_by
from trainer.report.text import config_value, counted, listed, measured, shorten

# More or less of these is a budget or a way to run, with no optimum to bracket.
_UNTUNED = ("hardware", "eval", *LENGTH_KEYS, "train.batch_size", "train.grad_accum")


@dataclass(frozen=True)
class Caution:
    """One reason to doubt the ranking, as the terminal and the page show it."""

    title: str
    text: str


def find_cautions(comparison: Comparison) -> list[Caution]:
    checks = (_not_comparable, _failed, _unfinished, _grid_edges, _unequal, _ladder, _tuning, _measurement, _records)
    return [caution for check in checks for caution in check(comparison)]


def _labels(rows: Iterable[RankedSetting]) -> str:
    return listed(row.setting.label for row in rows)


def _names(runs: list[Run]) -> str:
    return f"{'run' if len(runs) == 1 else 'runs'} {listed(run.name for run in runs)}"


def _used(comparison: Comparison) -> list[Run]:
    return [run for run in comparison.runs if not (run.purpose and run.purpose.stage == "unused")]


def _not_comparable(comparison: Comparison) -> Iterator[Caution]:
    for reason, rows in group_by(comparison.standing(Standing.APART), lambda row: row.apart).items():
        fix = "Give --metric to rank all by one" if "objective" in reason else "Report those folders apart"
        yield Caution("Not comparable", f"{_labels(rows)} used {reason}, and got no rank. {fix}.")
    if rows := comparison.standing(Standing.NO_VALUE):
        yield Caution("No value", f"{_labels(rows)} finished without a final {comparison.objective.name}.")


def _failed(comparison: Comparison) -> Iterator[Caution]:
    # A tuning that diverges has found its bound, unless it found nothing else.
    tuned = [row for candidate in comparison.contest.ranked for row in candidate.rows]
    bounds = {run for row in tuned if row.standing is Standing.TUNING for run in row.setting.runs if run.diverged}
    failed = [run for run in _used(comparison) if run.failed and run not in bounds]
    if not failed:
        return
    errors = group_by(failed, lambda run: shorten(run.error, 160).rstrip(".") or "no reason was saved")
    reasons = [f"{_names(runs)}: {error}." for error, runs in errors.items()]
    text = " ".join(reason[0].upper() + reason[1:] for reason in reasons[:2])
    if len(reasons) > 2:
        text += f" The page lists {counted(len(reasons) - 2, 'more error')}."
    if rows := comparison.standing(Standing.FAILED):
        text = f"No rank for {_labels(rows)}. {text}"
    yield Caution(f"{counted(len(failed), 'run')} failed", text)
    if rows and comparison.ranked and not rows[0].apart:
        lost, winner = rows[0].setting, comparison.ranked[0].setting
        if comparison.objective.sign * (lost.mean - winner.mean) < 0:
            text = f"{lost.label} reached {measured(lost.mean)} on its surviving seeds"
            yield Caution("Better but unreliable", f"{text}, and lost {counted(len(lost.lost_seeds), 'seed')}.")


def _unfinished(comparison: Comparison) -> Iterator[Caution]:
    if runs := [run for run in _used(comparison) if run.unfinished]:
        words = {"running": "Running, or killed", "stopped": "Stopped early", "unknown": "State unknown"}
        states = group_by(runs, lambda run: run.status)
        text = " ".join(f"{words[status]}: {_names(alike)}." for status, alike in states.items())
        yield Caution(f"{counted(len(runs), 'run')} unfinished", f"{text} Only finished runs are ranked.")
    finished = [run for row in comparison.ranked for run in row.setting.finished]
    for cause, runs in group_by(finished, lambda run: run.summary.get("ended_by")).items():
        if cause:
            yield Caution(
                "Ended early",
                f"{config_value(cause)} ended {_names(runs)} early. The rank goes by the last value, not the best.",
            )


def _grid_edges(comparison: Comparison) -> Iterator[Caution]:
    if comparison.trials:
        for candidate in comparison.contest.ranked:
            if candidate.edges:
                keys = listed(f"{config_value(key)}={config_value(candidate.tuned[key])}" for key in candidate.edges)
                text = (
                    f"The budget ended before the best values of {candidate.name}, {keys}, had worse ones around them."
                )
                yield Caution("Edge of the grid", f"{text} Repeat the command with a higher hydra.sweeper.max_runs.")
        return
    # A rate that failed still brackets the best one. A rate that has yet to finish does not.
    tried = [row.setting for row in comparison.rows if row.rank or row.standing is Standing.FAILED]
    for row in comparison.best_of_each_candidate:
        best = row.setting
        for key, value in best.shown.items():
            tuned = key in RATE_KEYS or (row.rank == 1 and "." in key and not under(key, *_UNTUNED))
            grid = _grid(best, key, tried) if tuned and type(value) in (int, float) else set()
            # Nothing lies below a weight decay or a dropout of 0.
            if len(grid) > 1 and value in (min(grid), max(grid)) and value != 0:
                end, further = ("highest", "higher") if value == max(grid) else ("lowest", "lower")
                yield Caution(
                    "Edge of the grid",
                    f"{best.candidate} did best at {display_key(key)}={config_value(value)}, "
                    f"the {end} tried. Try {further} values.",
                )


def _grid(best: Setting, key: str, tried: list[Setting]) -> set[float]:
    """Returns the values of `key` tried with all else equal or, in a random search, with the same optimizer."""

    def values(fixed: Callable[[str], bool]) -> set[float]:
        held = [other for other in best.shown if other != key and fixed(other)]
        peers = (s for s in tried if all(s.shown.get(other) == best.shown[other] for other in held))
        return {value for peer in peers if not math.isnan(value := number(peer.shown.get(key)))}

    line, search = values(lambda _: True), values(lambda other: other == "choices.optimizer")
    return line if len(line) > 1 or len(search) < 3 else search


def _spread(comparison: Comparison, describe: Callable[[Run], Any]) -> str:
    """Lists what `describe` says of the ranked runs, with the best rank of each, or nothing if they agree."""
    examples: dict[Any, str] = {}
    for row in comparison.judged:
        for run in row.setting.finished:
            if (description := describe(run)) is not None:
                examples.setdefault(description, f"#{row.rank}")
    if len(examples) < 2:
        return ""
    return listed((f"{config_value(description)} ({label})" for description, label in examples.items()), 2)


def _unequal(comparison: Comparison) -> Iterator[Caution]:
    def budget(run: Run) -> str | None:
        return None if math.isnan(run.budget) else f"{run.budget:,.0f} updates"

    def batch(run: Run) -> str | None:
        size = number(run.summary.get("effective_batch_size", run.config.get("train.effective_batch_size")))
        return None if math.isnan(size * run.budget) else f"{budget(run)} of {size:,.0f} samples"

    def scaling(run: Run) -> str | None:
        rule, reference = (run.config.get(f"lr_scaling.{key}") for key in ("rule", "reference_batch_size"))
        return rule if rule in (None, "none") else f"{rule} from batch {reference}"

    def hardware(run: Run) -> str | None:
        option, ranks = run.config.get("choices.hardware"), run.summary.get("world_size")
        return f"{option} × {ranks}" if option and ranks else None

    if unequal := comparison.unequal_data:
        flag = "hydra.sweeper.allow_unequal_data=true" if comparison.trials else "--allow-unequal-data"
        fix = f" Give all one train.max_tokens or max_epochs, or ask for a winner anyway with {flag}."
        text = f"The runs trained for {_spread(comparison, batch) or f'amounts of data {unequal[2]:.3g} times apart'}."
        yield Caution("Unequal data", text + fix * (not comparison.allows_unequal_data))
    elif spread := _spread(comparison, batch) or _spread(comparison, budget):
        yield Caution("Unequal budgets", f"The runs trained for {spread}. Compare their cost to the target.")
    if spread := _spread(comparison, scaling):
        yield Caution("Other scaling rules", f"lr_scaling was {spread}, so equal blr need not be equal learning rates.")
    if spread := _spread(comparison, hardware):
        yield Caution("Other hardware", f"The seconds come from {spread}.")
    for key in ("git_commit", "versions.torch"):
        if spread := _spread(comparison, lambda run: run.summary.get(key)):  # noqa: B023
            yield Caution("Other code", f"{key} was {spread}.")
    if runs := [run for row in comparison.judged for run in row.setting.finished if run.summary.get("code_changed")]:
        yield Caution("Other code", f"The code changed during {_names(runs)}: see `stretches` in summary.json.")


def _ladder(comparison: Comparison) -> Iterator[Caution]:
    ladder, ranked = comparison.ladder, comparison.contest.ranked
    if ladder and ranked and ladder.leader not in (None, ranked[0]) and ladder.leader:
        yield Caution(
            "Another leader at size", f"{ranked[0].name} leads as tuned, but {ladder.leader.name} on the highest rung."
        )


def _tuning(comparison: Comparison) -> Iterator[Caution]:
    if comparison.trials:  # Each had the same budget, and used what it needed.
        return
    rows = [row for row in comparison.rows if row.setting.config and not row.apart]
    rows = [row for row in rows if comparison.contest.length in (None, row.setting.length)]
    tries = {name: len(alike) for name, alike in group_by(rows, lambda row: row.setting.candidate).items()}
    if tries and max(tries.values()) >= 2 * min(tries.values()):
        counts = listed(f"{name} had {counted(count, 'setting')}" for name, count in tries.items())
        yield Caution("Unequal tuning", f"{counts}. More tries favour a candidate.")


def _measurement(comparison: Comparison) -> Iterator[Caution]:
    keys = [
        key
        for key in comparison.keys
        if under(key, "choices.data", "data", "task", "eval.max_samples")
        and not under(key, "data.train", "data.test")
        and len({row.setting.config.get(key) for row in comparison.ranked if row.setting.config}) > 1
    ]
    if keys:
        yield Caution(
            "May not be comparable",
            f"The runs differ in {listed(map(display_key, keys))}, "
            f"which can change what {comparison.objective.name} measures.",
        )


def _distinct(setting: Setting) -> int:
    return len({(run.seed, run.config.get("seed")) for run in setting.counted})


def _records(comparison: Comparison) -> Iterator[Caution]:
    if copied := [row for row in comparison.rows if len(row.setting.counted) > _distinct(row.setting)]:
        yield Caution("Repeated seeds", f"Copies with one seed count once, averaged, in {_labels(copied)}.")
    pooled = [row for row in comparison.rows if len(row.setting.runs) > 1 and "model.given" in row.setting.config]
    if vague := [row for row in pooled if row.setting.fact("model_is_known_by_size")]:
        text = f"The runs of {_labels(vague)} recorded only the class and size of their models, which may differ."
        yield Caution("Given models", text)
    if branches := [run for run in comparison.runs if run.is_branch]:
        text = f"The log of {_names(branches)} starts late, so the target may have been reached earlier."
        yield Caution("Branches", text)
    if damaged := [f"{run.name}: {problem}" for run in comparison.runs for problem in run.problems]:
        more = f" The page lists {len(damaged) - 3} more." if len(damaged) > 3 else ""
        yield Caution("Damaged files", " ".join(f"Run {problem}." for problem in damaged[:3]) + more)
