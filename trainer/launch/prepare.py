"""Decides what a command asks for: a new run, a resumed one, a branch, or nothing."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.config.changes import Changes
from trainer.config.compose import Composer
from trainer.config.layers import Request
from trainer.config.resolve import resolve, resolve_saved
from trainer.config.schema import Config
from trainer.engine.job import InSweep, Job, Outcome
from trainer.errors import UsageError
from trainer.hardware.launcher import submitit_job
from trainer.tracking.folder import holds_run, read_file, refuse_overwrite
from trainer.tracking.secrets import redact

# Overrides that do not make a sweep's job another job.
_INCIDENTAL = ("resume=auto", "train.time_limit=", "sweep.fail_fast=", "dry_run=")


def prepare(
    composer: Composer,
    lines: Sequence[str],
    folder: Path,
    folder_is_named: bool,
    command: str,
    sweep: InSweep | None = None,
    given: Mapping[str, Any] | None = None,
) -> Job | Outcome:
    """The job to run, or the outcome of a run that `resume=auto` found finished."""
    request = _with_given(composer.request(lines), given or {})
    resume = asked_resume(request)
    if resume == "auto" and not folder_is_named:
        raise UsageError("resume=auto needs a folder to look in. Add hydra.run.dir=FOLDER, or hydra.sweep.dir with -m.")
    summary = read_file(folder / "summary.json") or {}
    is_own = _is_own_folder(folder, summary, request, resume, in_sweep=sweep is not None)
    is_finished = is_own and summary.get("status") == "finished"
    source = None if resume in (None, "auto") else Path(str(resume)).expanduser().absolute()
    if is_finished or (is_own and (_has_checkpoint(folder) or _branched_from(folder))):
        source = folder

    if source is None:
        (config, notes), overrides = resolve(request), request.lines
    else:
        saved, saved_lines = saved_run(source)
        _require_same_objects(saved, request)
        config, notes = resolve_saved(request, saved, saved_lines, composer.request)
        if is_finished and _asks_nothing_new(saved, config):
            return Outcome("finished", folder, summary)
        overrides = request.lines
        if source.is_dir() and not config.eval.only:
            if folder_is_named and sweep is None and folder.resolve() != source.resolve():
                raise UsageError(
                    f"hydra.run.dir has no effect: resume={resume} continues in place. "
                    "Leave it out, or give a checkpoint file to branch into a new folder."
                )
            folder, folder_is_named, is_own = source, True, True
            skipped = ("resume=", *_INCIDENTAL)
            overrides = saved_lines + [
                line for line in overrides if line not in saved_lines and not line.startswith(skipped)
            ]
            source = _branched_from(folder) or folder
        elif source == folder:
            raise UsageError(f"eval.only writes a folder of its own. Use resume={folder} without hydra.run.dir.")
        config.resume = str(source)
    if folder_is_named and not is_own and not config.dry_run:
        refuse_overwrite(folder)
    return Job(config, overrides, notes, folder, folder_is_named, command, source, is_own, dict(given or {}), sweep)


def _is_own_folder(
    folder: Path, summary: Mapping[str, Any], request: Request, resume: str | None, in_sweep: bool
) -> bool:
    """Whether the folder holds an earlier attempt at this very job."""
    saved_lines = read_file(folder / "overrides.yaml")
    if submitit_job() is not None and summary.get("submitit_job") == submitit_job():
        return True
    if not in_sweep:
        return resume == "auto" and (saved_lines is not None or _has_checkpoint(folder))
    if resume is None or saved_lines is None:
        return False
    if _identity(saved_lines) != _identity(redact(request.lines)):
        raise UsageError(
            f"{folder} holds another job ({' '.join(saved_lines)}), not this one ({' '.join(request.lines)}). "
            "Repeat the sweep's first command, or choose another hydra.sweep.dir."
        )
    return True


def _branched_from(folder: Path) -> Path | None:
    """Where a branch that has saved nothing yet starts again."""
    config = read_file(folder / "config.yaml")
    origin = str(config.get("resume")) if isinstance(config, dict) and not _has_checkpoint(folder) else ""
    return Path(origin) if origin.endswith(".pt") else None


def _require_same_objects(saved: Mapping[str, Any], request: Request) -> None:
    for part in ("model", "data"):
        if (saved["choices"][part] == "given") != (request.choices[part] == "given"):
            how = "was" if saved["choices"][part] == "given" else "was not"
            raise UsageError(
                f"Cannot resume: this run's {part} {how} an object given to trainer.fit. Do the same again."
            )


def _asks_nothing_new(saved: Mapping[str, Any], config: Config) -> bool:
    changes = Changes(saved, redact(config.model_dump()))
    changes.refuse_fixed()
    return not (changes.of_training() or config.dry_run or config.eval.only != saved["eval"]["only"])


def asked_resume(request: Request) -> str | None:
    values = [
        request.base.get("resume"),
        *(layer.values["resume"] for layer in request.layers if "resume" in layer.values),
    ]
    values += [typed.value for typed in request.typed if typed.key == "resume"]
    return None if values[-1] is None else str(values[-1])


def saved_run(source: Path) -> tuple[dict[str, Any], list[str]]:
    """The config and the overrides of a run folder or a checkpoint."""
    if not source.exists():
        raise UsageError(f"resume={source} does not exist. Give a run folder, a checkpoint file, or auto.")
    if source.is_dir():
        config = read_file(source / "config.yaml")
        if isinstance(config, dict) and "choices" in config:
            return config, read_file(source / "overrides.yaml") or []
        if not _has_checkpoint(source):
            hint = "Start it again." if holds_run(source) else "A sweep continues by its command with resume=auto."
            raise UsageError(f"resume={source} holds no run that could continue. {hint}")
    from trainer.engine import checkpoints

    state = checkpoints.newest_whole(source)[1] if source.is_dir() else checkpoints.load_ours(source, verify=False)
    assert state is not None
    _refuse_foreign_targets(state["config"], source)
    return state["config"], state["overrides"]


def _refuse_foreign_targets(value: Any, source: Path) -> None:
    """A checkpoint may have come from anyone, and no model or data set is built by os.system or eval."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        if key in ("_target_", "collate") and isinstance(item, str):
            if item.split(".")[0] in sys.stdlib_module_names and item != "pathlib.Path":
                raise UsageError(
                    f"The config in {source} would call {item}. If you trust it, resume its run folder instead; "
                    "train.init_from takes the weights alone."
                )
        else:
            _refuse_foreign_targets(item, source)


def _has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("checkpoints/*.pt"))


def _identity(lines: Sequence[str]) -> list[str]:
    return sorted(line for line in lines if not line.startswith(_INCIDENTAL))


def _with_given(request: Request, given: Mapping[str, Any]) -> Request:
    """Objects given to `trainer.fit` take the place of their options."""
    for group, key in (("model", "model"), ("data", "train")):
        if key not in given:
            continue
        keys = [t.key for t in request.typed if t.key.split(".")[0] == group and not t.key.startswith("data.collate")]
        if keys or group in request.picked:
            raise UsageError(f"{(keys or [group])[0]} has no effect: the {group} is given as an object. Leave it out.")
        base = request.base | {group: {"given": type(given[key]).__qualname__}}
        request = replace(request, base=base, choices=request.choices | {group: "given"})
    return request
