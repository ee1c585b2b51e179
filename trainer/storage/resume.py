"""What a command asks for: a new run, a resumed one, a branch, or nothing. It writes nothing, and needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer import secrets
from trainer.config.layers import Request, merge
from trainer.config.resolve import resolve
from trainer.config.roles import role_of
from trainer.config.schema import Config, Role
from trainer.errors import UsageError
from trainer.files import is_url
from trainer.parallel.launcher import submitit_job
from trainer.secrets import redact
from trainer.storage import checkpoint
from trainer.storage.changes import START_ANEW, Changes
from trainer.storage.download import local_copy
from trainer.storage.mirror import split_url
from trainer.storage.overlay import Recompose, overlay
from trainer.storage.run_folder import RunFolder, is_checkpoint, is_run_folder
from trainer.storage.stored_config import leaves, unsafe_targets

_FIXED_GROUPS = ("optimizer", "model", "data", "task", "recipe", "experiment")


@dataclass(frozen=True)
class Start:
    """What a command asks for: a new run, a resumed one, a branch from a checkpoint, or nothing."""

    config: Config
    overrides: list[str]
    notes: list[str]
    folder: Path
    folder_is_named: bool  # else a taken name gets a number
    source: Path | None = None  # the folder or checkpoint to resume
    owns_folder: bool = False  # what is in the folder is an earlier attempt at this job
    finished: dict[str, Any] | None = None  # the run's summary, if there is nothing to do
    stated: set[str] | None = None  # the keys that the user has chosen; None for a stored config, where all stand

    @property
    def in_place(self) -> bool:
        """Whether the run goes on in the folder that it is resumed from."""
        return self.source == self.folder


def decide(request: Request, path: Path, folder_is_named: bool, in_sweep: bool, recompose: Recompose) -> Start:
    """Looks at `resume`, and at what the output folder `path` holds."""
    resume, folder = asked_resume(request), RunFolder(path)
    if resume == "auto" and not folder_is_named:
        raise UsageError("resume=auto needs a folder to look in. Add hydra.run.dir=FOLDER, or hydra.sweep.dir with -m.")
    summary = folder.summary()
    is_own = _is_own_folder(folder, summary, request, resume, in_sweep)
    is_finished = is_own and summary.get("status") == "finished"
    source = None if resume in (None, "auto") else Path(str(resume)).expanduser().absolute()
    if is_finished or (is_own and (folder.has_checkpoint() or _branched_from(folder))):
        source = path

    overrides = request.lines
    if source is None:
        config, notes = resolve(request)
    else:
        saved, saved_lines = saved_run(source)
        config, notes = resolve_saved(request, saved, saved_lines, recompose)
        if is_finished and _asks_nothing_new(saved, config):
            return Start(config, overrides, notes, path, folder_is_named, finished=summary)
        if is_run_folder(source) and not config.eval.only:
            if folder_is_named and not in_sweep and path.resolve() != source.resolve():
                raise UsageError(
                    f"hydra.run.dir has no effect: resume={resume} continues in place. "
                    "Leave it out, or give a checkpoint to branch into a new folder."
                )
            folder, folder_is_named, is_own = RunFolder(source), True, True
            new_lines = [line for line in redact(overrides) if not _belongs_to_command(line)]
            overrides = saved_lines + [line for line in new_lines if line not in saved_lines]
            source = _branched_from(folder) or source
        elif source == path:
            raise UsageError(f"eval.only writes a folder of its own. Use resume={path} without hydra.run.dir.")
        config = config.with_values({"resume": str(source)})
    secrets.remember(config.model_dump())
    if is_own:
        _refuse_lost_checkpoints(folder)
    elif folder_is_named and not config.dry_run:
        folder.refuse_overwrite()
    stated = merge(request).stated if source is None else None
    return Start(config, overrides, notes, folder.path, folder_is_named, source, is_own, stated=stated)


def asked_resume(request: Request) -> str | None:
    """The value of `resume`, which is needed before the config can be put together."""
    values = [request.base.get("resume")]
    values += [layer.values["resume"] for layer in request.layers if "resume" in layer.values]
    values += [typed.value for typed in request.typed if typed.key == "resume"]
    return None if values[-1] is None else str(values[-1])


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


def _belongs_to_command(line: str) -> bool:
    return role_of(line.partition("=")[0]) is Role.COMMAND


def _is_own_folder(
    folder: RunFolder, summary: Mapping[str, Any], request: Request, resume: str | None, in_sweep: bool
) -> bool:
    """Whether the folder holds an earlier attempt at this very job."""
    saved_lines = folder.overrides()
    if submitit_job() is not None and summary.get("submitit_job") == submitit_job():
        return True
    if not in_sweep:
        return resume == "auto" and (saved_lines is not None or folder.has_checkpoint())
    if resume is None or saved_lines is None:
        return False
    lines = redact(request.lines)
    differing = (set(saved_lines) ^ set(lines)) - {"resume=auto"}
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


def _refuse_lost_checkpoints(folder: RunFolder) -> None:
    """A run that died before its first checkpoint starts again. One that has had checkpoints would lose its records."""
    summary, config = folder.summary(), folder.config()
    step, every = summary.get("step", 0), config.get("checkpoint", {}).get("every")
    ends_with_a_save = ("finished",) if config.get("eval", {}).get("only") else ("finished", "stopped")
    # The first checkpoint is on disk before the second is begun.
    has_saved = summary.get("status") in ends_with_a_save or (every and step > 2 * every and not _branched_from(folder))
    if step and has_saved and not folder.has_checkpoint():
        raise UsageError(
            f"{folder.path} got to step {step}, but has no checkpoint now, and starting again would erase its metrics. "
            "Put its checkpoints back, or start a new run in another folder."
        )


def _asks_nothing_new(saved: Mapping[str, Any], config: Config) -> bool:
    changes = Changes(saved, config)
    changes.refuse_for(in_place=True)
    is_same_command = not config.dry_run and config.eval.only == saved["eval"]["only"]
    return is_same_command and changes.of(Role.FREE, Role.OWN, Role.RECORDING) == list(changes.values)


def resolve_saved(
    request: Request, saved: Mapping[str, Any], saved_lines: list[str], recompose: Recompose
) -> tuple[Config, list[str]]:
    """A saved config with what the command asks for over it, and notes. `Changes` judges the keys later."""
    old, new, resume = saved["choices"], request.choices, str(asked_resume(request))
    for part in ("model", "data", "task"):
        if (old[part] == "given") != (new[part] == "given"):
            how = "was" if old[part] == "given" else "was not"
            raise UsageError(
                f"Cannot resume: this run's {part} {how} an object given to trainer.fit. Do the same again."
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
