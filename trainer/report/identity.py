"""Says which part of a run's config decides its result. Runs that agree in that part are seeds of one setting."""

from typing import Any

from trainer.config.roles import is_users_own, role_of
from trainer.report.runs import Run


def makes_a_setting(key: str) -> bool:
    return key.partition(".")[0].partition("/")[0] not in ("seed", "hydra") and not role_of(key).is_bookkeeping


def under(key: str, *sections: str) -> bool:
    return any(key == section or key.startswith(section + ".") for section in sections)


def deciding_configs(runs: list[Run]) -> dict[Run, dict[str, Any]]:
    """Returns each run's config without the seed and without what cannot change its result."""
    keys = {key for run in runs for key in run.config if makes_a_setting(key)}
    keys -= {key for key in keys if _follows_seed(key, runs)}
    if all(run.summary.get("world_size", 1) == 1 for run in runs):
        keys.discard("hardware.sync_batchnorm")  # it acts between ranks
    ours = {key for key in keys if not is_users_own(key)}
    data_paths: dict[str, Any] = {}
    configs = {}
    for run in runs:
        given = {
            f"{part}.given": run.summary[key]
            for part in ("model", "data", "task")
            if (key := f"given.{part}") in run.summary
        }
        # A user's own key, such as paths.root, acts only through the keys that interpolate it, or a given object.
        kept = keys if given else ours
        kept = {key for key in kept if not _is_unused_default(key, run)}
        config = {key: _without_folder(value, run) for key, value in run.config.items() if key in kept}
        config = {key: value for key, value in config.items() if not _is_default_speed(key, value, run)}
        if "data.path" in config and (fingerprint := run.summary.get("data_fingerprint")):
            config["data.path"] = data_paths.setdefault(fingerprint, config["data.path"])  # A copy is the same data.
        configs[run] = config | given
    return configs


def _is_default_speed(key: str, value: Any, run: Run) -> bool:
    """A fast path that is off, or left to the run, makes no other setting. So a longer run may compile by itself."""
    is_off_or_auto = value in ("auto", False) or (key == "hardware.compile" and "compiled_by_auto" in run.summary)
    return key in ("hardware.compile", "hardware.workers", "data.pack") and is_off_or_auto


def _is_unused_default(key: str, run: Run) -> bool:
    optimizer, is_default, _ = key.partition(".default_lr")
    return bool(is_default and (run.config.get(f"{optimizer}.lr") or run.config.get(f"{optimizer}.blr")))


def _follows_seed(key: str, runs: list[Run]) -> bool:
    return key.endswith("seed") and all(run.config[key] == run.config.get("seed") for run in runs if key in run.config)


def _without_folder(value: Any, run: Run) -> Any:
    """A path into the run's own folder differs for every run, and makes no other setting."""
    folder = str(run.summary.get("folder"))
    is_inside = isinstance(value, str) and f"{value}/".startswith(f"{folder}/")
    return value.replace(folder, "RUN_FOLDER", 1) if is_inside else value
