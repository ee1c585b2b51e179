"""verdict.json: a comparison's answer, for programs."""

import msgspec

from trainer.report.candidates import Contender
from trainer.report.cautions import Caution
from trainer.report.ladder import Ladder
from trainer.report.ranking import Comparison
from trainer.report.settings import Setting
from trainer.report.verdict import Verdict


def render_json(comparison: Comparison, verdict: Verdict, cautions: list[Caution]) -> str:
    assert comparison.trials is not None
    named = dict(zip(comparison.trials.candidates, comparison.contest.candidates, strict=True))
    answer = {
        "winner": next((name for name, candidate in named.items() if candidate is verdict.winner), None),
        "headline": verdict.headline,
        "metric": comparison.objective.metric,
        "mode": comparison.objective.mode,
        "cautions": [f"{caution.title}. {caution.text}" for caution in cautions],
        "candidates": {name: _record(candidate, comparison) for name, candidate in named.items()},
    }
    return msgspec.json.format(msgspec.json.encode(answer)).decode() + "\n"  # It writes NaN as null.


def _record(candidate: Contender, comparison: Comparison) -> dict[str, object]:
    assert comparison.trials is not None
    confirming = [row.setting for row in candidate.rows if (why := row.setting.purpose) and why.stage == "confirming"]
    repeats = comparison.trials.repeats or list(map(str, comparison.trials.seeds))
    gap = candidate.gap.interval if candidate.gap.pairs else None
    speedup = None if candidate.speedup is None or candidate.speedup.is_rough else candidate.speedup
    return {
        "tuned": candidate.tuned,
        "at_edge": bool(candidate.edges),
        "seeds": comparison.trials.seeds,
        "values": _values(next((setting for setting in confirming if setting.length == 1), None), repeats),
        "mean": candidate.setting.mean if candidate.best else None,
        "gap_ci95": (0.0, 0.0) if [candidate] == comparison.contest.ranked[:1] else gap,
        "standing": str(candidate.standing),
        "speedup": speedup and speedup.updates,
        "speedup_seconds": speedup and speedup.seconds,
        "speedup_bound": speedup and speedup.bound,
        "speedup_ci95": speedup and speedup.interval,
        **({"repeats": repeats} if comparison.over else {}),
        **(_ladder(candidate, comparison.ladder, repeats) if comparison.ladder else {}),
    }


def _values(setting: Setting | None, repeats: list[str]) -> list[float | None]:
    finished = setting.seeds if setting and setting.finished else {}
    return [finished.get(repeat) for repeat in repeats]


def _ladder(candidate: Contender, ladder: Ladder, repeats: list[str]) -> dict[str, object]:
    rungs = [
        {
            "overrides": rung.overrides,
            "parameters": rung.setting and rung.setting.fact("parameters"),
            "flops": rung.fact("flops"),
            "values": _values(rung.setting, repeats),
            "mean": rung.setting and rung.setting.mean,
            "gap_ci95": (0.0, 0.0) if rung.is_best else rung.gap.interval if rung.gap.pairs else None,
        }
        for rung in ladder.rungs[candidate]
    ]
    own = ladder.forecasts.get(candidate)
    forecast = own and {"mean": own.mean, "ci95": own.law and own.interval, **msgspec.structs.asdict(own.run)}
    return {"rungs": rungs, "forecast": forecast}
