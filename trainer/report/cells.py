"""The wording of the ranked table, which the terminal and the page share."""

import math

from trainer.report.ranking import Comparison, Row, Standing
from trainer.report.text import duration, measured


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
        "seeds": str(done) if done == tried else f"{done}/{tried}",
        "gap": "" if math.isnan(row.gap) else measured(row.gap, setting.mean),
        "updates": _updates(setting.updates),
        "seconds": _seconds(setting.seconds),
        "updates_to_target": _updates_to_target(row),
        "seconds_to_target": _seconds(row.seconds_to_target),
        "note": note,
    }


def legend(comparison: Comparison) -> str:
    parts = [f"Ranked by the last {comparison.objective}."]
    if any(len(row.setting.seeds) > 1 for row in comparison.ranked):
        parts.append("± is the 95% interval over seeds.")
    if any(row.setting.seeds and not row.rank for row in comparison.rows):
        parts.append("Values in brackets are not ranked.")
    if not math.isnan(comparison.target):
        relation = "≤" if comparison.objective.mode == "min" else "≥"
        parts.append(f"Target: {comparison.objective.name} {relation} {measured(comparison.target)}.")
    return " ".join(parts)


def _updates(updates: float) -> str:
    return "" if math.isnan(updates) else f"{updates:,.0f}"


def _seconds(seconds: float) -> str:
    return "" if math.isnan(seconds) else duration(seconds)


def _updates_to_target(row: Row) -> str:
    if not math.isnan(row.updates_to_target):
        return _updates(row.updates_to_target)
    if row.seeds_at_target:
        return f"{row.seeds_at_target} of {len(row.setting.seeds.keys() | row.setting.lost_seeds)}"
    if row.apart or not any(run.curves for run in row.setting.counted):
        return ""
    return "never" if row.setting.finished else "not yet"
