"""verdict.json: a comparison's answer, for programs."""

import msgspec

from trainer.report.candidates import Contender
from trainer.report.ranking import Comparison
from trainer.report.verdict import Verdict


def render_json(comparison: Comparison, verdict: Verdict) -> str:
    assert comparison.trials is not None
    named = dict(zip(comparison.trials.candidates, comparison.contest.candidates, strict=True))
    answer = {
        "winner": next((name for name, candidate in named.items() if candidate is verdict.winner), None),
        "headline": verdict.headline,
        "metric": comparison.objective.metric,
        "mode": comparison.objective.mode,
        "candidates": {name: _record(candidate, comparison) for name, candidate in named.items()},
    }
    return msgspec.json.format(msgspec.json.encode(answer)).decode() + "\n"  # It writes NaN as null.


def _record(candidate: Contender, comparison: Comparison) -> dict[str, object]:
    assert comparison.trials is not None
    confirming = [row.setting for row in candidate.rows if (why := row.setting.purpose) and why.stage == "confirming"]
    values = {run.seed: run.value for s in confirming if s.length == 1 for run in s.finished}
    gap = candidate.gap.interval if candidate.gap.pairs else None
    speedup = None if candidate.speedup is None or candidate.speedup.is_rough else candidate.speedup
    return {
        "tuned": candidate.tuned,
        "at_edge": bool(candidate.edges),
        "seeds": comparison.trials.seeds,
        "values": [values.get(str(seed)) for seed in comparison.trials.seeds],
        "mean": candidate.setting.mean if candidate.best else None,
        "gap_ci95": (0.0, 0.0) if [candidate] == comparison.contest.ranked[:1] else gap,
        "standing": str(candidate.standing),
        "speedup": speedup and speedup.updates,
        "speedup_seconds": speedup and speedup.seconds,
        "speedup_bound": speedup and speedup.bound,
    }
