"""The whole resume policy: what a command continues, from which checkpoint, and what it may change.

`decide` runs once, before torch is imported. `reopen` runs on every rank, before anything is built.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.checkpoint import store
from trainer.config.instantiate import is_curve
from trainer.config.layers import WARMUP_LENGTHS, Request, flatten, merge
from trainer.config.resolve import finish, resolve
from trainer.config.schema import Config, with_defaults
from trainer.errors import UsageError
from trainer.files import read_file
from trainer.hardware.launcher import submitit_job
from trainer.secrets import redact
from trainer.tracking.folder import holds_run, refuse_overwrite

if TYPE_CHECKING:
    from trainer.hardware.ranks import Ranks

Recompose = Callable[[list[str]], Request]

# Overrides that do not make a sweep's job another job.
_INCIDENTAL = ("resume=auto", "train.time_limit=", "sweep.fail_fast=", "dry_run=")
# They describe one invocation, so a resumed run does not inherit them.
_ONE_OFF = {"resume": None, "dry_run": False, "train.time_limit": None, "eval.only": False}
_INVOCATION = ("resume", "dry_run", "train.time_limit", "train.init_from", "eval.only", "sweep.*")
# The fingerprint judges moved data.
_PLACES = ("data.path", "data.*.path", "data.root", "data.*.root")
_BOOKKEEPING = ("hardware.*", "choices.hardware", "wandb.*", "log.*", "checkpoint.*", "eval.every", *_PLACES)
_SPLIT = ("train.batch_size", "train.grad_accum", "eval.batch_size")
_GROUP_SETTINGS = ("weight_decay", "betas", "eps", "momentum")
_CURVE = (
    *("optimizer.lr", "optimizer.blr", "optimizer.adamw_lr", "lr_scaling.*"),
    *("train.max_steps", "train.max_epochs", "scheduler.*", "choices.scheduler"),
)
_OTHER = (
    "train.clip_grad_norm",
    "train.ema_decay",
    "eval.*",
    *(f"optimizer.{key}" for key in _GROUP_SETTINGS),
)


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

    @property
    def in_place(self) -> bool:
        return self.source == self.folder


def decide(request: Request, folder: Path, folder_is_named: bool, in_sweep: bool, recompose: Recompose) -> Start:
    """Looks at `resume` and at what the folder holds. It writes nothing."""
    resume = asked_resume(request)
    if resume == "auto" and not folder_is_named:
        raise UsageError("resume=auto needs a folder to look in. Add hydra.run.dir=FOLDER, or hydra.sweep.dir with -m.")
    summary = read_file(folder / "summary.json") or {}
    is_own = _is_own_folder(folder, summary, request, resume, in_sweep)
    is_finished = is_own and summary.get("status") == "finished"
    source = None if resume in (None, "auto") else Path(str(resume)).expanduser().absolute()
    if is_finished or (is_own and (store.has_checkpoint(folder) or _branched_from(folder))):
        source = folder

    overrides = request.lines
    if source is None:
        config, notes = resolve(request)
    else:
        saved, saved_lines = saved_run(source)
        _require_same_objects(saved, request)
        config, notes = resolve_saved(request, saved, saved_lines, recompose)
        if is_finished and _asks_nothing_new(saved, config):
            return Start(config, overrides, notes, folder, folder_is_named, finished=summary)
        if source.is_dir() and not config.eval.only:
            if folder_is_named and not in_sweep and folder.resolve() != source.resolve():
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
        config = config.with_values({"resume": str(source)})
    if folder_is_named and not is_own and not config.dry_run:
        refuse_overwrite(folder)
    return Start(config, overrides, notes, folder, folder_is_named, source, is_own)


@dataclass(frozen=True)
class Resumption:
    """The checkpoint that a run goes on from, and the checks that have to wait for the data."""

    path: Path
    state: dict[str, Any]
    changes: "Changes"
    in_place: bool
    eval_only: bool
    best: dict[str, float] | None  # what this folder's best checkpoint scored, which may be newer than `state`
    damaged: list[Path]  # newer checkpoints that were passed over
    was_finished: bool  # the run is continued in place, and its summary says finished

    def check_data(self, fingerprint: str, option: str | None) -> None:
        if fingerprint != self.state["data_fingerprint"]:
            raise UsageError(
                f"Cannot resume: the data set (data={option}) has changed. Its fingerprint was "
                f"'{self.state['data_fingerprint']}' and is '{fingerprint}'. "
                "Restore it, or start anew with train.init_from."
            )

    def check_length(self, max_steps: int) -> None:
        step = self.state["step"]
        if self.eval_only:
            return
        if step > max_steps or (step == max_steps and not self.in_place):
            raise UsageError(
                f"{self.path} is at step {step}, and the run ends at {max_steps}. Raise train.max_steps to go on."
            )
        pending = [key for key in self.changes.of_training() if not key.startswith("train.max_")]
        if step == max_steps and pending:
            raise UsageError(
                f"{pending[0]} has no effect: the run has done its {step} updates. Raise train.max_steps too."
            )

    def changed_settings(self, optimizer_key: str) -> list[str]:
        """The settings of an optimizer's groups that were typed anew, and so go over the saved ones."""
        return [name for name in _GROUP_SETTINGS if f"{optimizer_key}.{name}" in self.changes.values]


def reopen(start: Start, ranks: "Ranks") -> tuple[Start, Resumption | None]:
    """Reads the checkpoint, if there is one. Returns `start` with the config and the notes that follow from it."""
    if start.source is None:
        return start, None
    config, notes = start.config, list(start.notes)
    path: Path | None = start.source
    saved = None
    damaged: list[Path] = []
    if not start.source.is_dir():
        saved = store.load_ours(start.source)
    elif ranks.rank == 0:
        path, saved, damaged = store.newest_whole(start.source)
    if (path := ranks.from_first(path)) is None:
        if config.eval.only:
            raise UsageError(f"{start.source} has no checkpoint to evaluate.")
        return replace(start, notes=[*notes, "the run has no checkpoint yet, so it starts again from step 0"]), None
    saved = saved or store.load_ours(path, verify=False)
    notes += [f"passed over {file.name}, which is damaged" for file in damaged]
    for part in set(saved["unsaved"]) - {"stream"}:
        raise UsageError(f"{path} lacks the state of the {part}. Start anew with train.init_from.")

    changes = Changes(saved["config"], redact(config.model_dump()))
    changes.refuse_fixed()
    old_scheduler, scheduler = saved["config"]["scheduler"], config.scheduler.node
    if not (is_curve(scheduler) and is_curve(old_scheduler)):
        changes.refuse_curve()
    is_cooldown = not start.in_place and scheduler["_target_"] != old_scheduler["_target_"]
    if is_cooldown and scheduler.get("decay_start_steps", 0) is None:
        config = config.with_values({"scheduler.decay_start_steps": saved["step"]})
    if ranks.size != saved["world_size"]:
        notes.append(f"saved on {saved['world_size']} rank(s): the effective batch is kept")
        if config.train.grad_accum and "train.grad_accum" not in changes.values:
            size = config.train.batch_size or saved["micro_batch_size"]
            config = config.with_values({"train.batch_size": size, "train.grad_accum": None})
    verb = "evaluating" if config.eval.only else "resuming from" if start.in_place else "branching from"
    notes += [f"{verb} {path} at step {saved['step']}", *(f"changed {change}" for change in changes.describe())]

    best, is_same_goal = None, not {"eval.metric", "eval.mode", "eval.max_samples"} & changes.values.keys()
    if start.in_place and ranks.rank == 0 and is_same_goal and (best_path := store.best_checkpoint(start.folder)):
        with contextlib.suppress(UsageError):
            best = store.load_ours(best_path, verify=False)["progress"]["best"]
    was_finished = start.in_place and (read_file(start.folder / "summary.json") or {}).get("status") == "finished"
    best, was_finished = ranks.from_first((best, was_finished))
    resumption = Resumption(path, saved, changes, start.in_place, config.eval.only, best, damaged, was_finished)
    return replace(start, config=config, notes=notes), resumption


class Changes:
    """The keys in which a resumed run's config differs from the saved one, with the old and the new values."""

    def __init__(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        old, new = dict(flatten(with_defaults(saved))), dict(flatten(now))
        self.values = {
            key: (old.get(key), new.get(key))
            for key in {**old, **new}
            if old.get(key) != new.get(key) and not _matches(key, _INVOCATION)
        }

    def refuse_fixed(self) -> None:
        for key in self.values:
            if not _matches(key, (*_BOOKKEEPING, *_SPLIT, *_CURVE, *_OTHER)):
                self._refuse(key, "it is part of what the run is")

    def refuse_curve(self) -> None:
        for key in self.values:
            if _matches(key, _CURVE):
                self._refuse(key, "torch's schedulers keep their own state, so rate, length and schedule are fixed")

    def of_training(self) -> list[str]:
        """The changed keys that need further updates or evaluations to have an effect."""
        return [key for key in self.values if not _matches(key, (*_BOOKKEEPING, *_SPLIT))]

    def describe(self) -> list[str]:
        hidden = ("scheduler.*",) if "choices.scheduler" in self.values else ()
        return [self._show(key) for key in self.values if not _matches(key, hidden)]

    def _show(self, key: str) -> str:
        old, new = ("null" if value is None else value for value in self.values[key])
        return f"{key.removeprefix('choices.')}: {old} → {new}"

    def _refuse(self, key: str, reason: str) -> None:
        raise UsageError(
            f"Cannot resume with a changed {self._show(key)}: {reason}. "
            "Leave it as it was, or start a new run from these weights with train.init_from."
        )


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def resolve_saved(
    request: Request,
    saved: Mapping[str, Any],
    saved_lines: list[str],
    recompose: Callable[[list[str]], Request],
) -> tuple[Config, list[str]]:
    """A saved config with the typed overrides over it. `Changes` judges the result."""
    base = _escape(copy.deepcopy(with_defaults(saved)))
    for key, value in _ONE_OFF.items():
        section, _, last = key.rpartition(".")
        (base[section] if section else base)[last] = value
    choices = base.pop("choices")
    changed = sorted(group for group in request.picked if request.choices[group] != choices[group])
    for group in changed:
        if group not in ("scheduler", "hardware"):
            raise UsageError(
                f"Cannot resume with {group}={request.choices[group]}: the run has {group}={choices[group]}. "
                "Leave it out, or start a new run from its weights with train.init_from."
            )
        choices[group] = request.choices[group]
        base[group] = _switch_option(group, base, choices, request, recompose)

    flat = dict(flatten(saved))
    # Repeating the first command changes nothing, even where the engine has filled in an `auto` since.
    typed = [
        t
        for t in request.typed
        if t.key in _ONE_OFF
        or t.key.partition(".")[0] in changed
        or not (flat.get(t.key, ...) == t.value or (t.line in saved_lines and t.value in ("auto", None)))
    ]
    if any(t.key == "train.init_from" and t.line not in saved_lines for t in typed):
        raise UsageError("train.init_from has no effect with resume, which brings its own weights. Keep one.")
    request = replace(request, base=base, layers=[], typed=typed, choices=choices)
    return finish(merge(request, keep_batch=True), typed)


def _switch_option(
    group: str,
    base: Mapping[str, Any],
    choices: Mapping[str, str | None],
    request: Request,
    recompose: Callable[[list[str]], Request],
) -> dict[str, Any]:
    old = base[group]
    if group == "hardware":  # other devices, the same arithmetic
        return {
            **old,
            **{key: request.base[group][key] for key in ("device", "processes", "needs_launcher", "threads")},
        }
    # A recipe may carry values for the new schedule.
    picks = [f"{name}={choices[name]}" for name in ("scheduler", "recipe") if choices[name]]
    new: dict[str, Any] = merge(recompose(picks)).values[group]
    warmup = (*WARMUP_LENGTHS, "start_lr", "warmup_from_zero")
    if all(key in old and key in new for key in warmup):
        new.update({key: old[key] for key in warmup})
    return new


def _escape(value: Any) -> Any:
    """A saved config is resolved already: a '${' in it is text."""
    if isinstance(value, dict):
        return {key: _escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


def _is_own_folder(
    folder: Path, summary: Mapping[str, Any], request: Request, resume: str | None, in_sweep: bool
) -> bool:
    """Whether the folder holds an earlier attempt at this very job."""
    saved_lines = read_file(folder / "overrides.yaml")
    if submitit_job() is not None and summary.get("submitit_job") == submitit_job():
        return True
    if not in_sweep:
        return resume == "auto" and (saved_lines is not None or store.has_checkpoint(folder))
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
    origin = str(config.get("resume")) if isinstance(config, dict) and not store.has_checkpoint(folder) else ""
    return Path(origin) if store.is_checkpoint(Path(origin)) else None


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
        if not store.has_checkpoint(source):
            hint = "Start it again." if holds_run(source) else "A sweep continues by its command with resume=auto."
            raise UsageError(f"resume={source} holds no run that could continue. {hint}")
    state = store.newest_whole(source)[1] if source.is_dir() else store.load_ours(source, verify=False)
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


def _identity(lines: Sequence[str]) -> list[str]:
    return sorted(line for line in lines if not line.startswith(_INCIDENTAL))
