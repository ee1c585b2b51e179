"""The wording of the tables, which the terminal and the page share."""

import math

from trainer.report.candidates import Contender
from trainer.report.ladder import Ladder
from trainer.report.ranking import Comparison
from trainer.report.rows import RankedSetting, Standing
from trainer.report.text import assignments, duration, measured, printable, whole, with_interval, with_range


def cells(row: RankedSetting) -> dict[str, str]:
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
        "gap": "" if math.isnan(row.gap.mean) else measured(row.gap.mean, setting.mean),
        "updates": whole(setting.updates),
        "seconds": duration(setting.seconds),
        "updates_to_target": _updates_to_target(row),
        "seconds_to_target": duration(row.seconds_to_target),
        "note": note,
    }


def candidate_cells(candidate: Contender) -> dict[str, str]:
    speedup = candidate.speedup
    return {
        "name": candidate.name,
        "tuned": assignments(candidate.tuned),
        "mean": with_interval(list(candidate.setting.seeds.values())) if candidate.best else "–",
        "gap": "" if math.isnan(candidate.gap.mean) else with_range(candidate.gap),
        "updates": speedup.text(speedup.updates, short=True) + speedup.range_text if speedup else "",
        "seconds": speedup.text(speedup.seconds, short=True) if speedup else "",
        "note": str(candidate.standing),
    }


def ladder_cells(ladder: Ladder) -> list[dict[str, str]]:
    """A line for each candidate on each rung, and in the forecast."""
    lines = []
    for alike in zip(*ladder.rungs.values(), strict=True):
        for candidate, rung in zip(ladder.rungs, alike, strict=True):
            gap = "best" if rung.is_best else "" if math.isnan(rung.gap.mean) else with_range(rung.gap)
            size = printable(" ".join(rung.overrides)) or "as tuned"
            mean = with_interval([*rung.setting.seeds.values()]) if rung.setting else "–"
            lines.append((size, candidate.name, rung.fact("parameters"), rung.fact("flops"), mean, gap))
    for candidate, own in ladder.forecasts.items():
        mean = f"{measured(own.mean)} ({' to '.join(map(measured, own.interval))})" if own.law else "–"
        lines.append(("forecast", candidate.name, own.run.parameters, own.run.flops, mean, ""))
    return [
        {
            "size": size,
            "name": name,
            "parameters": whole(count),
            "flops": f"{flops:.2g}" * (flops > 0),
            "mean": mean,
            "gap": gap,
        }
        for size, name, count, flops, mean, gap in lines
    ]


def ladder_headers(comparison: Comparison) -> dict[str, str]:
    headers = {"size": "size", "name": "candidate", "parameters": "parameters", "flops": "FLOPs"}
    return headers | {"mean": comparison.objective.name, "gap": "behind the best by"}


def candidates_legend(comparison: Comparison) -> str:
    parts = [f"Each candidate at its best values, by the last {comparison.objective}. Intervals are of 95%."]
    baseline = comparison.contest.candidates[0]
    if baseline.speedup and baseline.speedup.is_rough:
        parts.append(
            f"The speed-up over {baseline.name} is rough, read from the curves before the decay has ended. "
            "Runs of three lengths measure it."
        )
    elif baseline.speedup:
        parts.append(f"The speed-up over {baseline.name} comes from complete runs of several lengths.")
    return " ".join(parts)


def legend(comparison: Comparison) -> str:
    parts = [f"Ranked by the last {comparison.objective}."]
    if any(len(row.setting.seeds) > 1 for row in comparison.ranked):
        parts.append(f"± is the 95% interval over {comparison.repeats}.")
    if any(row.setting.seeds and not row.rank for row in comparison.rows):
        parts.append("Values in brackets are not ranked.")
    if comparison.has_test:
        test = printable(comparison.objective.test_metric)
        parts.append(f"{test} comes from each run's best checkpoint, and has no part in the ranking.")
    if not math.isnan(comparison.target):
        relation = "≤" if comparison.objective.mode == "min" else "≥"
        parts.append(f"Target: {comparison.objective.name} {relation} {measured(comparison.target)}.")
    return " ".join(parts)


def _updates_to_target(row: RankedSetting) -> str:
    if not math.isnan(row.updates_to_target):
        return whole(row.updates_to_target)
    if row.seeds_at_target:
        return f"{row.seeds_at_target} of {len(row.setting.seeds.keys() | row.setting.lost_seeds)}"
    if row.apart or not any(run.curves for run in row.setting.counted):
        return ""
    return "never" if row.setting.finished else "not yet"
