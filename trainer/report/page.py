"""The self-contained HTML page."""

import math
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from trainer.report import intervals
from trainer.report.candidates import Contender
from trainer.report.cautions import Caution
from trainer.report.cells import candidate_cells, candidates_legend, cells, ladder_cells, ladder_headers, legend
from trainer.report.curves import History
from trainer.report.files import number
from trainer.report.ladder import Ladder
from trainer.report.ranking import Comparison
from trainer.report.rows import RankedSetting, Standing
from trainer.report.settings import RATE_KEYS, display_key
from trainer.report.text import config_value, duration, measured, whole
from trainer.report.verdict import Verdict, census

# Points of one chart, over all runs. This is what bounds the page's size.
_POINTS = 100_000

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("trainer.report", "assets"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
_TEMPLATES.globals.update(
    cells=cells,
    candidate_cells=candidate_cells,
    candidates_legend=candidates_legend,
    ladder_cells=ladder_cells,
    ladder_headers=ladder_headers,
    isfinite=math.isfinite,
    mean=intervals.mean,
)
_TEMPLATES.filters.update(key=display_key, value=config_value, measured=measured, duration=duration, whole=whole)


def render_page(comparison: Comparison, verdict: Verdict, cautions: list[Caution]) -> str:
    return _TEMPLATES.get_template("page.html").render(
        comparison=comparison,
        verdict=verdict,
        cautions=cautions,
        census=census(comparison),
        legend=legend(comparison),
        data=_chart_data(comparison),
        plotly=get_plotlyjs(),
    )


def _chart_data(comparison: Comparison) -> dict[str, Any]:
    points = min(1000, max(100, _POINTS // len(comparison.runs)))
    swept = [key for key in RATE_KEYS if key in comparison.keys]
    rate_key = swept[0] if len(swept) == 1 else None
    rated = {row for row in comparison.rows if _shows_a_rate(row, comparison)}
    if not all(row.setting.shown.get(rate_key or "") for row in rated if row.setting.seeds):
        rate_key = None  # Only the peak rate is common to runs that set lr and runs that set blr.
    opening, judged = _opening_rows(comparison), set(comparison.judged)
    return {
        "metric": comparison.objective.name,
        "sign": comparison.objective.sign,
        "target": _finite(comparison.target),
        "rateName": rate_key or "peak learning rate",
        "candidates": [_candidate_data(candidate) for candidate in comparison.contest.in_order]
        if comparison.contest.has_candidates
        else [],
        "ladder": _ladder_data(comparison.ladder) if comparison.ladder else [],
        "settings": [
            {
                "label": row.setting.label,
                "candidate": row.setting.candidate,
                "judged": row in judged,
                "rated": row in rated,
                "failed": bool(row.setting.lost_seeds),
                "selected": row in opening,
                "mean": _finite(row.setting.mean),
                "margin": _finite(row.setting.margin),
                "seeds": list(row.setting.seeds.values()),
                "rate": _finite(number(row.setting.shown.get(rate_key) if rate_key else row.setting.fact("lr"))),
                "runs": [
                    {
                        "name": run.name,
                        "status": run.status,
                        "failed": run.failed,
                        "curves": {config_value(key): _drawn(curve, points) for key, curve in run.curves.items()},
                    }
                    for run in row.setting.runs
                ],
            }
            for row in comparison.rows
        ],
    }


def _shows_a_rate(row: RankedSetting, comparison: Comparison) -> bool:
    """In a comparison the tuning runs do, which are all on one seed."""
    if row.apart or not (row.setting.finished or row.setting.lost_seeds):
        return False
    if comparison.trials:
        return row.standing is Standing.TUNING
    return comparison.contest.length in (None, row.setting.length)


def _candidate_data(candidate: Contender) -> dict[str, Any]:
    speedup = candidate.speedup
    factors = (speedup.updates, speedup.seconds) if speedup else ()
    return {
        "name": candidate.name,
        "speedups": [{"factor": _finite(factor), "text": speedup.text(factor)} for factor in factors if speedup],
        "lengths": [
            {"updates": _finite(setting.updates), "mean": setting.mean, "margin": _finite(setting.margin)}
            for setting in candidate.by_length
        ],
    }


def _ladder_data(ladder: Ladder) -> list[dict[str, Any]]:
    lines = []
    for candidate, rungs in ladder.rungs.items():
        done = [(rung.fact("flops"), rung.setting) for rung in rungs if rung.setting and rung.fact("flops") > 0]
        points = [{"flops": flops, "mean": s.mean, "margin": _finite(s.margin)} for flops, s in done]
        line: dict[str, Any] = {"name": candidate.name, "rungs": points}
        if (own := ladder.forecasts.get(candidate)) and own.law:
            along = np.geomspace(min(flops for flops, _ in done), own.run.flops, 30).tolist()
            line["fit"] = {"x": along, "y": list(map(own.law, along))}
            line["forecast"] = {"flops": own.run.flops, "mean": own.mean, "interval": own.interval}
        lines.append(line)
    return lines


def _opening_rows(comparison: Comparison) -> list[RankedSetting]:
    """Returns the settings drawn when the page opens: few enough to tell apart."""
    if comparison.trials and comparison.ranked:
        return comparison.ranked[:10]
    rows = [row for row in comparison.rows if not row.apart]
    return rows if len(rows) <= 8 else rows[:5] + comparison.best_of_each_candidate[:5]


def _drawn(curve: History, points: int) -> dict[str, list[float | None]]:
    thin = curve.thinned(points)
    return {
        "steps": _rounded(thin.steps, 15),
        "seconds": _rounded(thin.seconds, 5),
        "values": _rounded(thin.values, 6),
    }


def _rounded(values: np.ndarray, digits: int) -> list[float | None]:
    return [_finite(float(f"{value:.{digits}g}")) for value in values.tolist()]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
