"""Treats a swept key, such as a fold, as the report treats the seed."""

from collections.abc import Callable
from typing import Any

from trainer.errors import UsageError, suggest
from trainer.report.runs import Run
from trainer.report.settings import group_by
from trainer.report.text import config_value


def repeat_over(runs: list[Run], key: str) -> None:
    """Each run's repeat becomes its value of `key`. That key, and what follows from it, then set no run apart."""
    known = [run for run in runs if key in run.config]
    if not known:
        raise UsageError(f"--over {key}: no run has that key.{suggest(key, runs[0].config)}")
    groups = group_by(known, lambda run: run.config[key]).values()

    def follows(value: Callable[[Run], Any]) -> bool:
        return all(len(set(map(value, alike))) == 1 for alike in groups) and len(set(map(value, known))) > 1

    typed = {name for run in known for name in run.overrides}
    of_data = [name for name in known[0].config if name.startswith("data.") and name not in typed]
    keys = [key, *(name for name in of_data if follows(lambda run: run.config.get(name)))]  # noqa: B023
    keys += [
        name
        for name in known[0].config
        if all(run.config.get(name) == run.config[key] for run in known) and len(groups) > 1
    ]
    is_other_data = follows(lambda run: run.summary.get("data_fingerprint"))
    for run in known:
        run.repeat = config_value(run.config[key], 15)
        run.config = {name: value for name, value in run.config.items() if name not in keys}
        run.summary |= {"data_fingerprint": f"over {key}"} if is_other_data else {}
    for run in runs:
        run.repeat = run.repeat or run.overrides.get(key)
        run.overrides.pop(key, None)
