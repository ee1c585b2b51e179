"""The ranked table as CSV: one row a setting, numbers in full."""

import csv
import io
import math
from typing import Any

from trainer.report import intervals
from trainer.report.ranking import Comparison
from trainer.report.rows import RankedSetting
from trainer.report.settings import display_key
from trainer.report.text import config_value


def render_csv(comparison: Comparison) -> str:
    records = [_record(row, comparison) for row in comparison.rows]
    header = [*records[0], *map(display_key, comparison.keys)]
    out = io.StringIO()
    # All text is quoted, so that a spreadsheet that splits at semicolons finds no formula inside it.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, header))
    for row, record in zip(comparison.rows, records, strict=True):
        writer.writerow(map(_cell, [*record.values(), *map(row.setting.shown.get, comparison.keys)]))
    return out.getvalue()


def _record(row: RankedSetting, comparison: Comparison) -> dict[str, Any]:
    setting = row.setting
    test = {"test_mean": intervals.mean(row.test), "test_ci95": intervals.margin(row.test)}
    return {
        "rank": row.rank,
        "setting": setting.label,
        "standing": str(row.standing),
        "metric": comparison.objective.name,
        "mean": setting.mean,
        "ci95_low": setting.mean - setting.margin,
        "ci95_high": setting.mean + setting.margin,
        "seeds": len(setting.seeds),
        "gap": row.gap.mean,
        "gap_ci95": row.gap.margin,
        "finished_runs": sum(run.status == "finished" for run in setting.runs),
        "failed_runs": sum(run.failed for run in setting.runs),
        "unfinished_runs": sum(run.unfinished for run in setting.runs),
        "updates": setting.updates,
        "seconds": setting.seconds,
        "peak_lr": setting.fact("lr"),
        "target": comparison.target,
        "seeds_at_target": row.seeds_at_target,
        "updates_to_target": row.updates_to_target,
        "seconds_to_target": row.seconds_to_target,
        "runs": " | ".join(run.name for run in setting.runs),
        "errors": " | ".join(dict.fromkeys(run.error for run in setting.runs if run.error)),
        **{key: setting.fact(key) for key in ("parameters", "tokens", "flops")},
        **(test if comparison.has_test else {}),
    }


def _cell(value: Any) -> str | float:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if type(value) in (int, float):
        return value
    text = config_value(value)
    # A spreadsheet runs a cell that starts like a formula, quoted or not.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
