"""Says which part of a run's config decides its result. Runs that agree in that part are seeds of one setting."""

import functools
from typing import Any

from trainer.config import CONF
from trainer.report.files import read_mapping
from trainer.report.runs import Run

GROUPS = ("optimizer", "scheduler", "model", "data", "task", "hardware", "recipe", "experiment")
SECTIONS = (*GROUPS, "train", "lr_scaling", "param_groups", "eval", "phases", "hooks")
BOOKKEEPING = (
    *("seed", "resume", "dry_run", "profile", "wandb", "tracker", "log", "checkpoint", "sweep", "hydra"),
    *("train.time_limit", "eval.predictions"),
)


def under(key: str, *sections: str) -> bool:
    return any(key == section or key.startswith(section + ".") for section in sections)


def deciding_configs(runs: list[Run]) -> dict[Run, dict[str, Any]]:
    """Returns each run's config without the seed and without what cannot change its result."""
    keys = {key for run in runs for key in run.config if not under(key.removeprefix("choices."), *BOOKKEEPING)}
    keys -= {key for key in keys if _follows_seed(key, runs)}
    ours = {key for key in keys if under(key.removeprefix("choices."), *SECTIONS)}
    data_paths: dict[str, Any] = {}
    configs = {}
    for run in runs:
        # A run from before a key existed has its default. One that lacks it by `~key` has not.
        known = run.config.keys() | run.overrides.keys()
        lacking = {key: value for key, value in _defaults(run).items() if key not in known}
        given = _given_objects(run)
        # A user's own key, such as paths.root, acts only through the keys that interpolate it, or a given object.
        kept = keys if given else ours
        config = {key: _without_folder(value, run) for key, value in (run.config | lacking).items() if key in kept}
        if "data.path" in config and (fingerprint := run.summary.get("data_fingerprint")):
            config["data.path"] = data_paths.setdefault(fingerprint, config["data.path"])  # A copy is the same data.
        configs[run] = config | given
    return configs


def _follows_seed(key: str, runs: list[Run]) -> bool:
    return key.endswith("seed") and all(run.config[key] == run.config.get("seed") for run in runs if key in run.config)


def _without_folder(value: Any, run: Run) -> Any:
    """A path into the run's own folder differs for every run, and makes no other setting."""
    folder = str(run.summary.get("folder"))
    is_inside = isinstance(value, str) and f"{value}/".startswith(f"{folder}/")
    return value.replace(folder, "RUN_FOLDER", 1) if is_inside else value


def _given_objects(run: Run) -> dict[str, Any]:
    """Describes the model and the data that `trainer.fit` was given. Older runs have only a class and a size."""
    count = run.summary.get("parameters")
    parameters = f"{count:,} parameters" if isinstance(count, int) else None
    sizes = {"model": parameters, "data": run.summary.get("data_fingerprint")}
    described = {}
    for part, size in sizes.items():
        name = run.config.get(f"{part}.given")
        if description := run.summary.get(f"given.{part}") or (f"{name}, {size}" if name and size else name):
            described[f"{part}.given"] = description
    return described


def _defaults(run: Run) -> dict[str, Any]:
    """Returns today's defaults of the main config, and of the shipped options that the run chose."""
    defaults = {key: value for main in _shipped("").values() for key, value in main.items()}
    for group in GROUPS:
        option = _shipped(group).get(run.config.get(f"choices.{group}"), {})
        if "_target_" in option and option["_target_"] == run.config.get(f"{group}._target_"):
            defaults |= {f"{group}.{key}": value for key, value in option.items()}
    return defaults


@functools.cache
def _shipped(group: str) -> dict[Any, dict[str, Any]]:
    return {path.stem: read_mapping(path, []) for path in (CONF / group).glob("*.yaml")}
