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
    summary = read_file(folder / "summary.json") or {}
    saved_lines = read_file(folder / "overrides.yaml")
    is_requeued = submitit_job() is not None and summary.get("submitit_job") == submitit_job()
    if sweep is not None and resume is not None and saved_lines is not None:
        if _identity(saved_lines) != _identity(redact(request.lines)):
            raise UsageError(
                f"{folder} holds another job ({' '.join(saved_lines)}), not this one ({' '.join(request.lines)}). "
                "Repeat the sweep's first command, or choose another hydra.sweep.dir."
            )
        resume = "auto"  # a sweep of branches continues by its own command
    elif is_requeued:
        resume = "auto"

    def job(resolved: tuple[Any, list[str]], overrides: list[str], **fields: Any) -> Job:
        defaults = {"folder": folder, "folder_is_named": folder_is_named, "command": command, "sweep": sweep}
        return Job(resolved[0], overrides, resolved[1], given=dict(given or {}), **defaults | fields)

    if resume == "auto" and not folder_is_named:
        raise UsageError(
            "resume=auto needs a folder to look in. Add hydra.run.dir=FOLDER, or hydra.sweep.dir with -m."
        )
    if resume is None or (
        resume == "auto" and not _has_checkpoint(folder) and summary.get("status") != "finished"
    ):
        may_restart = resume == "auto" and saved_lines is not None
        new = job(resolve(request), request.lines, may_restart=may_restart)
        if folder_is_named and not may_restart and not new.config.dry_run:
            refuse_overwrite(folder)
        return new

    source = folder if resume == "auto" else Path(resume).expanduser().absolute()
    saved, saved_lines = saved_run(source)
    for part in ("model", "data"):
        if (saved["choices"][part] == "given") != (request.choices[part] == "given"):
            how = "was" if saved["choices"][part] == "given" else "was not"
            raise UsageError(
                f"Cannot resume: this run's {part} {how} an object given to trainer.fit. Do the same again."
            )
    resolved = resolve_saved(request, saved, saved_lines, composer.request)
    config = resolved[0]
    if resume == "auto" and summary.get("status") == "finished" and not config.dry_run:
        changes = Changes(saved, redact(config.model_dump()))
        changes.refuse_fixed()
        if not changes.of_training() and config.eval.only == saved["eval"]["only"]:
            return Outcome("finished", folder, summary)
    if not source.is_dir() or config.eval.only:
        if folder_is_named and not config.dry_run:
            refuse_overwrite(folder)
        return job(resolved, request.lines, source=source)
    if folder_is_named and sweep is None and folder.resolve() != source.resolve():
        raise UsageError(
            f"hydra.run.dir has no effect: resume={resume} continues in place. "
            "Leave it out, or give a checkpoint file to branch into a new folder."
        )
    added = [
        line
        for line in request.lines
        if line not in saved_lines and not line.startswith(("resume=", *_INCIDENTAL))
    ]
    return job(resolved, saved_lines + added, source=source, folder=source, folder_is_named=True)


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
            hint = (
                "Start it again."
                if holds_run(source)
                else "A sweep continues by its command with resume=auto."
            )
            raise UsageError(f"resume={source} holds no run that could continue. {hint}")
    from trainer.engine import checkpoints

    state = (
        checkpoints.newest_whole(source)[1]
        if source.is_dir()
        else checkpoints.load_ours(source, verify=False)
    )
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
        keys = [
            t.key
            for t in request.typed
            if t.key.split(".")[0] == group and not t.key.startswith("data.collate")
        ]
        if keys or group in request.picked:
            raise UsageError(
                f"{(keys or [group])[0]} has no effect: the {group} is given as an object. Leave it out."
            )
        base = request.base | {group: {"given": type(given[key]).__qualname__}}
        request = replace(request, base=base, choices=request.choices | {group: "given"})
    return request
