"""The wording of the ranked table, which the terminal and the page share."""

import math

from trainer.report.ranking import Comparison, Row, Standing
from trainer.report.text import duration, measured, printable, whole, with_interval


def cells(row: Row) -> dict[str, str]:
    setting = row.setting
    mean = measured(setting.mean)
    tried = len({run.seed for run in setting.runs})
    done = len({run.seed for run in setting.finished})
    note = f"{row.standing}, {row.trouble}" if row.trouble else str(row.standing)
    if row.standing in (Standing.FAILED, Standing.UNFINISHED):
        note = row.trouble
    return {
        "rank": str(row.rank or "–"),
        "mean": mean if row.rank or not setting.seeds else f"({mean})",
        "margin": f"± {measured(setting.margin, setting.mean)}" if row.rank and len(setting.seeds) > 1 else "",
        "test": with_interval(row.test),
        "seeds": str(done) if done == tried else f"{done}/{tried}",
        "gap": "" if math.isnan(row.gap) else measured(row.gap, setting.mean),
        "updates": whole(setting.updates),
        "seconds": duration(setting.seconds),
        "updates_to_target": _updates_to_target(row),
        "seconds_to_target": duration(row.seconds_to_target),
        "note": note,
    }


def legend(comparison: Comparison) -> str:
    parts = [f"Ranked by the last {comparison.objective}."]
    if any(len(row.setting.seeds) > 1 for row in comparison.ranked):
        parts.append("± is the 95% interval over seeds.")
    if any(row.setting.seeds and not row.rank for row in comparison.rows):
        parts.append("Values in brackets are not ranked.")
    if comparison.has_test:
        test = printable(comparison.objective.test_metric)
        parts.append(f"{test} comes from each run's best checkpoint, and has no part in the ranking.")
    if not math.isnan(comparison.target):
        relation = "≤" if comparison.objective.mode == "min" else "≥"
        parts.append(f"Target: {comparison.objective.name} {relation} {measured(comparison.target)}.")
    return " ".join(parts)


def _updates_to_target(row: Row) -> str:
    if not math.isnan(row.updates_to_target):
        return whole(row.updates_to_target)
    if row.seeds_at_target:
        return f"{row.seeds_at_target} of {len(row.setting.seeds.keys() | row.setting.lost_seeds)}"
    if row.apart or not any(run.curves for run in row.setting.counted):
        return ""
    return "never" if row.setting.finished else "not yet"
