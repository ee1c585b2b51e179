"""The `trainer-runs` command: one line for each run. It imports neither torch nor Hydra."""

import argparse
import contextlib
import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.cli import command
from trainer.config.roles import role_of
from trainer.errors import UsageError
from trainer.report.files import flattened, number, read_mapping
from trainer.storage import migrate
from trainer.storage.run_folder import RunFolder
from trainer.tracking.console import say, table

_AGES = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


@command
def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser("trainer-runs", description="List runs, the newest last.")
    parser.add_argument("folders", nargs="*", type=Path, default=[Path()], metavar="FOLDER", help="default: this one")
    parser.add_argument("--json", action="store_true", help="a list of objects in place of the table")
    options = parser.parse_args(words)
    for folder in options.folders:
        if not folder.is_dir():
            raise UsageError(f"{folder} is no folder. Give a run's folder, or one that holds runs.")
    found = {path.resolve(): path for folder in options.folders for path in _run_folders(folder)}
    runs = sorted(map(_read, found.values()), key=lambda run: -run["age_seconds"])
    keys = _differing([run["config"] for run in runs])
    for run in runs:
        config = run.pop("config")
        run["keys"] = {key.removeprefix("choices."): config[key] for key in keys if config.get(key) is not None}
    if options.json:
        say(json.dumps(runs, indent=1))
    else:
        say(table([("folder", "status", "step", "best", "age", "keys"), *map(_cells, runs)]) if runs else "No runs.")
    return 0


def _run_folders(top: Path) -> Iterator[Path]:
    for path, folders, files in os.walk(top):
        is_run = RunFolder.SUMMARY in files and (RunFolder.OVERRIDES in files or RunFolder.CONFIG in files)
        skipped = RunFolder.SUBFOLDERS if is_run else ("site-packages", "node_modules")
        folders[:] = [name for name in folders if name not in skipped and not name.startswith(".")]
        if is_run:
            yield Path(path)


def _read(path: Path) -> dict[str, Any]:
    folder, problems = RunFolder(path), list[str]()
    is_locked = folder.is_locked()  # first, or a run that ends meanwhile would look killed
    summary, stored = (read_mapping(path / name, problems) for name in (folder.SUMMARY, folder.CONFIG))
    config, status = (
        flattened(stored and migrate.config(stored), folder.CONFIG, problems),
        str(summary.get("status", "unknown")),
    )
    best, metric, step = summary.get("best"), config.get("eval.metric"), summary.get("step")
    score = number(best.get(metric) if isinstance(best, dict) else summary.get(str(metric)))
    times = [0.0]
    for name in (folder.SUMMARY, folder.METRICS):
        with contextlib.suppress(OSError):
            times.append((path / name).stat().st_mtime)
    return {
        "folder": str(path),
        "status": "interrupted" if status == "running" and is_locked is False else status,
        "step": (folder.last_logged_step() or step) if status == "running" else step,
        "max_steps": summary.get("max_steps"),
        "metric": metric,
        "best": None if math.isnan(score) else score,
        "age_seconds": max(0.0, time.time() - max(times)),
        "config": config,
    }


def _differing(configs: list[dict[str, Any]]) -> list[str]:
    """Less bookkeeping, and the keys that merely follow from the choice of another option."""
    values: defaultdict[str, defaultdict[Any, set[Any]]] = defaultdict(lambda: defaultdict(set))
    configs = [config for config in configs if config]
    keys = [
        key for key in dict.fromkeys(key for config in configs for key in config) if not role_of(key).is_bookkeeping
    ]
    for key in keys:
        owners = [] if key.startswith("choices.") else [f"choices.{key.partition('.')[0]}", "choices.experiment"]
        for config in configs:
            values[key][tuple(map(config.get, owners))].add(config.get(key))
    return [key for key in keys if any(len(distinct) > 1 for distinct in values[key].values())]


def _cells(run: dict[str, Any]) -> tuple[str, ...]:
    unit, name = next((pair for pair in _AGES if run["age_seconds"] >= pair[0]), _AGES[-1])
    cells = (
        run["folder"],
        run["status"],
        "/".join(str(count) for count in (run["step"], run["max_steps"]) if count is not None),
        "" if run["best"] is None else f"{run['metric']} {run['best']:.4g}",
        f"{run['age_seconds'] // unit:.0f} {name}",
        " ".join(f"{key}={value}" for key, value in run["keys"].items()),
    )
    return tuple(cell if cell.isprintable() else ascii(cell)[1:-1] for cell in cells)
