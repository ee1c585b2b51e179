"""What a command asks for: a new run, a resumed one, a branch from a checkpoint, or nothing."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.config import secrets
from trainer.config.changes import START_ANEW, Changes
from trainer.config.layers import Request, flatten, last_lines, leaves, merge
from trainer.config.resolve import resolve
from trainer.config.roles import role_of
from trainer.config.schema import Config, Role
from trainer.config.secrets import redact
from trainer.config.stored import Recompose, overlay
from trainer.config.targets import unsafe_targets
from trainer.errors import UsageError
from trainer.files import is_url
from trainer.parallel.launcher import launcher_rank, submitit_job
from trainer.start.recover import recovered
from trainer.start.resume import Resume, find_resume
from trainer.storage import checkpoint
from trainer.storage.download import local_copy
from trainer.storage.mirror import split_url
from trainer.storage.run_folder import RunFolder, is_checkpoint, is_run_folder

_FIXED_GROUPS = ("optimizer", "model", "data", "task", "recipe", "experiment")


@dataclass(frozen=True)
class Start:
    """The config of a run, its folder, and the checkpoint that it goes on from."""

    config: Config
    folder: Path
    folder_is_named: bool = False  # else a taken name gets a number
    overrides: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    resume: Resume | None = None
    in_place: bool = False  # whether it goes on in the folder that its config was read from
    owns_folder: bool = False  # what is in the folder is an earlier attempt at this job
    finished: dict[str, Any] | None = None  # the run's summary, if there is nothing to do
    new_sections: tuple[str, ...] = ("",)  # of the config: all of a new run's, and what a resume adds
    stated: Collection[str] = ()  # the keys that the user has chosen

    def is_open(self, key: str) -> bool:
        """Whether neither the user nor an earlier part of this run has decided on that key."""
        return key.startswith(self.new_sections) and key not in self.stated


def decide(request: Request, path: Path, is_named: bool, in_sweep: bool, recompose: Recompose) -> Start:
    """`path` is the output folder. A launcher's ranks take turns, so that a checkpoint is fetched and verified once."""
    own, rank_info = functools.partial(_decide, request, path, is_named, in_sweep, recompose), launcher_rank()
    if rank_info is None or rank_info.world_size == 1 or not (request.resume or submitit_job()):
        return own(None)
    from trainer.parallel.ranks import in_turns

    seconds = merge(request, strict=False).values["hardware"]["timeout"]
    return in_turns(rank_info, seconds if isinstance(seconds, int | float) else 7200, own)


def _decide(
    request: Request, path: Path, is_named: bool, in_sweep: bool, recompose: Recompose, first: Start | None
) -> Start:
    """`first` is what the first rank has decided, if this is another."""
    writes = not merge(request, strict=False).values["dry_run"]
    request, folder = recovered(request, path, writes), RunFolder(path)
    if request.resume == "auto" and not is_named:
        raise UsageError("resume=auto needs a folder to look in. Add hydra.run.dir=FOLDER, or hydra.sweep.dir with -m.")
    summary = folder.summary()
    if request.resume in (None, "auto") and is_named:
        _refuse_debug_run(folder, request)
    is_own = _is_own_folder(folder, summary, request, in_sweep)
    is_finished = is_own and summary.get("status") == "finished"
    source = None if request.resume in (None, "auto") else Path(str(request.resume)).expanduser().absolute()
    if is_finished or (is_own and (folder.has_checkpoint() or _branched_from(folder))):
        source = path

    if source is None:  # a new run
        config, notes = resolve(request)
        _check_folder(folder, is_own, is_named and writes)
        secrets.remember(config.model_dump())
        return Start(config, path, is_named, request.lines, notes, owns_folder=is_own, stated=merge(request).stated)

    (saved, saved_lines), overrides = saved_run(source), request.lines
    config, notes = resolve_saved(request, saved, saved_lines, recompose)
    secrets.remember(config.model_dump())
    if is_finished and _asks_nothing_new(saved, config) and writes:
        return Start(config, path, finished=summary)
    if is_run_folder(source) and not config.eval.only:  # it goes on in its own folder
        if is_named and writes and not in_sweep and path.resolve() != source.resolve():
            raise UsageError(
                f"hydra.run.dir has no effect: resume={request.resume} continues in place. "
                "Leave it out, or give a checkpoint to branch into a new folder."
            )
        folder, is_named, is_own = RunFolder(source), True, True
        new_lines = [line for line in last_lines(redact(overrides)).values() if not _belongs_to_command(line)]
        overrides = saved_lines + [line for line in new_lines if line not in last_lines(saved_lines).values()]
        source = _branched_from(folder) or source
    elif source == path:
        raise UsageError(f"eval.only writes a folder of its own. Use resume={path} without hydra.run.dir.")
    _check_folder(folder, is_own, is_named and writes)

    config, in_place = config.with_values({"resume": str(source)}), source == folder.path
    with folder.lock() if in_place and writes and not first else contextlib.nullcontext():
        resume = first.resume if first else find_resume(source, config, in_place, writes)
    notes += resume.notes if resume else ["the run has no checkpoint yet, so it starts again from step 0"]
    added = [key for key in Changes(saved, config).values if key.startswith("data.") and key.endswith("._target_")]
    return Start(
        config.with_values(resume.derived if resume else {}),
        folder.path,
        is_named,
        overrides,
        notes,
        resume,
        in_place,
        is_own,
        new_sections=tuple(key.removesuffix("_target_") for key in added),
        stated=merge(request, strict=False).stated,
    )


def preview(request: Request, recompose: Recompose) -> Config:
    """The config that a request will run with, as far as that is known without its folder."""
    if request.resume is None or request.resume == "auto":
        return resolve(request)[0]
    return resolve_saved(request, *saved_run(local_copy(request.resume, with_checkpoints=False)), recompose)[0]


def saved_run(source: Path) -> tuple[dict[str, Any], list[str]]:
    """The config and the overrides of a run folder or a checkpoint."""
    if not source.exists():
        raise UsageError(f"resume={source} does not exist. Give a run folder, a checkpoint file, or auto.")
    folder = RunFolder(source) if is_run_folder(source) else None
    if folder and (config := folder.config()):
        return config, folder.overrides() or []
    state = checkpoint.newest_whole(folder)[1] if folder else checkpoint.load_run_state(source, verify=False)
    if state is None:
        hint = (
            "Start it again." if folder and folder.holds_run() else "A sweep continues by its command with resume=auto."
        )
        raise UsageError(f"resume={source} holds no run that could continue. {hint}")
    # A folder's config.yaml is trusted like any file of settings: the user can read it.
    home = RunFolder.containing(source)
    trusted = [value for _, value in leaves(home.config() if home else {})]
    for target in unsafe_targets(state["config"]):
        if target not in trusted:
            raise UsageError(
                f"The config in {source} would call {target}. If you trust it, resume its run folder instead; "
                "train.init_from takes the weights alone."
            )
    return state["config"], redact(state["overrides"])


def _refuse_debug_run(folder: RunFolder, request: Request) -> None:
    """`resume=auto` would take it for the real run, and find that finished."""
    stored = folder.config().get("train", {}).get("debug")
    if stored and stored != merge(request, strict=False).values["train"].get("debug"):
        raise UsageError(f"{folder.path} holds a run with train.debug={stored}. Delete it, or choose another folder.")


def _belongs_to_command(line: str) -> bool:
    return role_of(line.partition("=")[0]) is Role.COMMAND


def _is_own_folder(folder: RunFolder, summary: Mapping[str, Any], request: Request, in_sweep: bool) -> bool:
    """Whether the folder holds an earlier attempt at this very job."""
    saved_lines, resume = folder.overrides(), request.resume
    if submitit_job() is not None and summary.get("submitit_job") == submitit_job():
        return True
    if not in_sweep:
        return resume == "auto" and (saved_lines is not None or folder.has_checkpoint())
    if resume is None or saved_lines is None:
        return False
    lines = redact(request.lines)
    settled = {f"{key}={value}".lower() for key, value in flatten(folder.config())}
    differing = {*saved_lines} - {*lines} | {
        line for line in {*lines} - {*saved_lines} if line.lstrip("+") not in settled
    }
    differing -= {"resume=auto"}
    if any(line.startswith("resume=") or not _belongs_to_command(line) for line in differing):
        raise UsageError(
            f"{folder.path} holds another job ({' '.join(saved_lines)}), not this one ({' '.join(lines)}). "
            "Repeat the sweep's first command, or choose another hydra.sweep.dir."
        )
    return True


def _branched_from(folder: RunFolder) -> Path | None:
    """Where a branch that has saved nothing yet starts again."""
    if folder.has_checkpoint():
        return None
    origin = Path(str(folder.config().get("resume")))
    if not origin.exists():  # it may have been a download, in the cache of another machine
        for line in folder.overrides() or []:
            if is_url(url := line.removeprefix("resume=").strip("'\"")) and split_url(url)[1]:
                return local_copy(url)
    return origin if is_checkpoint(origin) else None


def _check_folder(folder: RunFolder, is_own: bool, must_be_free: bool) -> None:
    """A run that died before its first checkpoint starts again. One that has had checkpoints would lose its records."""
    if not is_own:
        return folder.refuse_overwrite() if must_be_free else None
    summary, config = folder.summary(), folder.config()
    step, every = summary.get("step", 0), config.get("checkpoint", {}).get("every")
    ends_with_a_save = ("finished",) if config.get("eval", {}).get("only") else ("finished", "stopped")
    # The first checkpoint is on disk before the second is begun.
    has_saved = summary.get("status") in ends_with_a_save or (
        isinstance(every, int) and step > 2 * every and not _branched_from(folder)
    )
    if step and has_saved and not folder.has_checkpoint():
        raise UsageError(
            f"{folder.path} got to step {step}, but has no checkpoint now, and starting again would erase its metrics. "
            "Put its checkpoints back, or start a new run in another folder."
        )


def _asks_nothing_new(saved: Mapping[str, Any], config: Config) -> bool:
    changes = Changes(saved, config)
    changes.refuse_for(in_place=True)
    is_same_command = config.eval.only == saved["eval"]["only"] and "eval.predictions" not in changes.values
    return is_same_command and changes.of(Role.EXECUTION, Role.RECORDING) == list(changes.values)


def resolve_saved(
    request: Request, saved: Mapping[str, Any], saved_lines: list[str], recompose: Recompose
) -> tuple[Config, list[str]]:
    """A saved config with what the command asks for over it, and notes. `Changes` judges the keys later."""
    old, new, resume = saved["choices"], request.choices, str(request.resume)
    for part in ("model", "data", "task"):
        if (old[part] == "given") != (new[part] == "given"):
            how, fix = ("was", "with the same objects") if old[part] == "given" else ("was not", "without it")
            raise UsageError(
                f"Cannot resume: this run's {part} {how} an object given to trainer.fit. Call trainer.fit {fix}."
            )
    is_branch = is_checkpoint(Path(resume).expanduser()) or split_url(resume)[1] is not None
    for group in _FIXED_GROUPS:
        if group in request.picked and new[group] != old[group] and not (group == "data" and is_branch):
            raise UsageError(
                f"Cannot resume with {group}={new[group]}: the run has {group}={old[group]}. "
                f"Leave it out, or {START_ANEW}"
            )
    for typed in request.typed:
        is_repeated = typed.line in saved_lines or typed.value == saved["train"]["init_from"]
        if typed.key == "train.init_from" and not is_repeated:
            raise UsageError("train.init_from has no effect with resume, which brings its own weights. Keep one.")
    return overlay(request, saved, saved_lines, recompose, is_branch)
