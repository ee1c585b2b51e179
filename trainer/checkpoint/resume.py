"""The whole resume policy: what a command continues, from which checkpoint, and what it may change.

`decide` runs once, before torch is imported, and gives a `Start`. `reopen` runs on every rank, before anything is
built, and gives a `Resumption`. Neither writes anything.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer import secrets
from trainer.checkpoint import store
from trainer.checkpoint.overlay import Recompose, overlay
from trainer.checkpoint.stored_config import leaves, unsafe_targets
from trainer.config.instantiate import is_curve, locate
from trainer.config.layers import Request, flatten
from trainer.config.resolve import resolve
from trainer.config.schema import Config, with_defaults
from trainer.errors import UsageError
from trainer.files import read_file
from trainer.hardware.launcher import submitit_job
from trainer.secrets import redact
from trainer.tracking.folder import holds_run, refuse_overwrite

if TYPE_CHECKING:
    from trainer.hardware.ranks import Ranks

_GROUP_SETTINGS = ("weight_decay", "betas", "eps", "momentum")
# What may change, by kind; the first match counts. A phase's optimizer and scheduler go by the main ones' patterns.
# Keys of the user's own are "free". Any other key is "fixed".
_KINDS = {
    # They belong to one command, and are no change to the run.
    "command": "resume dry_run profile train.time_limit train.init_from eval.only sweep.*",
    # They need no further update: the test comes after the last.
    "test": "data.test.*",
    # Learning rate, length and schedule, which may change only under a schedule that is a function of the step.
    "curve": "optimizer.lr optimizer.blr optimizer.adamw_lr lr_scaling.* train.max_* scheduler.* choices.scheduler",
    # They need a further evaluation, even where only a path has changed.
    "sets": "data.val_sets.*",
    # They leave the result as it is. The fingerprint judges data that has moved.
    "free": "hardware.* train.batch_size train.grad_accum eval.batch_size eval.every log.* checkpoint.* wandb.*"
    " tracker.* choices.* data.*path data.*root data.*dir data.*folder *.cache_dir",
    # They need further updates or evaluations.
    "training": "train.clip_grad_norm train.ema_decay task.class_axis eval.* hooks.* "
    + " ".join(f"optimizer.{name}" for name in _GROUP_SETTINGS),
}
_FIXED_GROUPS = ("optimizer", "model", "data", "task", "recipe", "experiment")
# Overrides that do not make a sweep's job another job.
_INCIDENTAL = ("resume=auto", "train.time_limit=", "sweep.fail_fast=", "dry_run=", "profile=")
_START_ANEW = "start a new run from its weights with train.init_from."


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
        """Whether the run goes on in the folder that it is resumed from."""
        return self.source == self.folder


@dataclass(frozen=True)
class Resumption:
    """The checkpoint that a run goes on from, and the checks that have to wait for the data."""

    path: Path
    state: dict[str, Any]
    changes: "Changes"
    in_place: bool
    eval_only: bool
    best: dict[str, float] | None  # what this folder's best checkpoint scored, which may be newer than `state`
    damaged: list[Path]  # to be set aside
    was_finished: bool  # the run goes on in place, and its summary says finished

    def check_data(self, fingerprint: str, option: str | None) -> None:
        """Refuses data that is not what the run was trained on."""
        if fingerprint != self.state["data_fingerprint"]:
            raise UsageError(
                f"Cannot resume: the data set (data={option}) has changed. Its fingerprint was "
                f"'{self.state['data_fingerprint']}' and is '{fingerprint}'. Restore it, or {_START_ANEW}"
            )

    def check_length(self, max_steps: int) -> None:
        """Refuses a run that has no update left for what is asked of it."""
        step = self.state["step"]
        if self.eval_only or step < max_steps:
            return
        if step > max_steps or not self.in_place:
            raise UsageError(
                f"{self.path} is at step {step}, and the run ends at {max_steps}. Raise train.max_steps to go on."
            )
        served = ("train.max_", "eval.metrics.", "eval.predictions") if self.changes.of("test") else ("train.max_",)
        for key in self.changes.of("curve", "sets", "training"):
            if not key.startswith(served):
                hint = ", or add eval.only=true" if key.startswith(("eval.", "data.", "hooks.")) else ""
                raise UsageError(
                    f"{key} has no effect: the run has done its {step} updates. Raise train.max_steps too{hint}."
                )

    def found_batch_size(self, config: Config) -> int | None:
        """The micro-batch that `train.batch_size=auto` had come to, unless the hardware or that key has changed."""
        has_changed = any(key.startswith(("hardware.", "train.batch_size")) for key in self.changes.values)
        return self.state["micro_batch_size"] if config.train.batch_size == "auto" and not has_changed else None

    def changed_settings(self, optimizer_key: str) -> list[str]:
        """The settings of an optimizer's groups that were typed anew, and so go over the saved ones."""
        return [name for name in _GROUP_SETTINGS if f"{optimizer_key}.{name}" in self.changes.values]


class Changes:
    """The keys in which a config differs from a saved one. `values` has the old and the new value of each."""

    def __init__(self, saved: Mapping[str, Any], config: Config) -> None:
        self._saved, self._config = with_defaults(saved), config
        old, new = (
            {key: value for key, value in flatten(redact(values)) if value != {}}
            for values in (self._saved, config.model_dump())
        )
        pairs = {key: (old.get(key), new.get(key)) for key in old | new}
        self.values = {key: pair for key, pair in pairs.items() if secrets.differ(*pair) and _kind(key) != "command"}

    def of(self, *kinds: str) -> list[str]:
        """The changed keys of these kinds."""
        return [key for key in self.values if _kind(key) in kinds]

    def refuse(self, keys: Sequence[str], reason: str = "it is part of what the run is") -> None:
        """Raises for the first of `keys`, if there is one."""
        if keys:
            raise UsageError(
                f"Cannot resume with a changed {self._show(keys[0])}: {reason}. Leave it as it was, or {_START_ANEW}"
            )

    def of_objective(self) -> list[str]:
        """The changed keys after which a new score cannot be compared with the best so far."""
        goal, hooks = self._config.eval, self._config.hooks
        names = goal.metric.split("/")[1:]
        prefixes = [f"{table}.{name}." for table in ("eval.metrics", "data.val_sets") for name in names]
        if "loss" not in names and not goal.metrics.keys() & names:  # it may be what a hook returns
            kept = {f"hooks.{name}": hooks[name] for name in hooks if name in self._saved["hooks"]}
            prefixes += [f"{key}." for key, node in kept.items() if hasattr(locate(node, key), "after_evaluation")]
        if 1 in self.values.get("task.class_axis", ()):  # release 0.1 took the last axis where both fit
            prefixes.append("task.class_axis.")
        prefixes += ["eval.metric.", "eval.mode.", "eval.max_samples."]
        return [key for key in self.values if f"{key}.".startswith(tuple(prefixes))]

    def describe(self) -> list[str]:
        """A line for each change."""
        hidden = ("scheduler.",) if "choices.scheduler" in self.values else ()
        return [f"changed {self._show(key)}" for key in self.values if not key.startswith(hidden)]

    def _show(self, key: str) -> str:
        old, new = ("null" if value is None else value for value in self.values[key])
        return f"{key.removeprefix('choices.')}: {old} → {new}"


def _kind(key: str) -> str:
    if key.partition(".")[0] not in Config.model_fields:
        return "free"
    key = re.sub(r"^phases\.[^.]+\.(?=optimizer\.|scheduler\.)", "", key)
    return next((kind for kind, keys in _KINDS.items() if any(fnmatchcase(key, k) for k in keys.split())), "fixed")


def decide(request: Request, folder: Path, folder_is_named: bool, in_sweep: bool, recompose: Recompose) -> Start:
    """Looks at `resume` and at what the folder holds."""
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
        config, notes = resolve_saved(request, saved, saved_lines, recompose)
        if is_finished and _asks_nothing_new(saved, config):
            return Start(config, overrides, notes, folder, folder_is_named, finished=summary)
        if store.is_run_folder(source) and not config.eval.only:
            if folder_is_named and not in_sweep and folder.resolve() != source.resolve():
                raise UsageError(
                    f"hydra.run.dir has no effect: resume={resume} continues in place. "
                    "Leave it out, or give a checkpoint to branch into a new folder."
                )
            folder, folder_is_named, is_own = source, True, True
            new_lines = [line for line in redact(overrides) if not line.startswith(("resume=", *_INCIDENTAL))]
            overrides = saved_lines + [line for line in new_lines if line not in saved_lines]
            source = _branched_from(folder) or folder
        elif source == folder:
            raise UsageError(f"eval.only writes a folder of its own. Use resume={folder} without hydra.run.dir.")
        config = config.with_values({"resume": str(source)})
    secrets.remember(config.model_dump())
    if is_own:
        _refuse_lost_checkpoints(folder)
    elif folder_is_named and not config.dry_run:
        refuse_overwrite(folder)
    return Start(config, overrides, notes, folder, folder_is_named, source, is_own)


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
    if store.is_run_folder(source) and (config := _folder_config(source)):
        return config, redact(read_file(source / "overrides.yaml") or [])
    state = store.newest_whole(source)[1] if store.is_run_folder(source) else store.load_ours(source, verify=False)
    if state is None:
        hint = "Start it again." if holds_run(source) else "A sweep continues by its command with resume=auto."
        raise UsageError(f"resume={source} holds no run that could continue. {hint}")
    # A folder's config.yaml is trusted like any file of settings: the user can read it.
    trusted = [value for _, value in leaves(_folder_config(store.run_folder(source)))]
    for target in unsafe_targets(state["config"]):
        if target not in trusted:
            raise UsageError(
                f"The config in {source} would call {target}. If you trust it, resume its run folder instead; "
                "train.init_from takes the weights alone."
            )
    return state["config"], redact(state["overrides"])


def _folder_config(folder: Path | None) -> dict[str, Any]:
    config = folder and read_file(folder / "config.yaml")
    return config if isinstance(config, dict) and "choices" in config else {}


def _is_own_folder(
    folder: Path, summary: Mapping[str, Any], request: Request, resume: str | None, in_sweep: bool
) -> bool:
    """Whether the folder holds an earlier attempt at this very job."""
    saved_lines = redact(read_file(folder / "overrides.yaml"))
    if submitit_job() is not None and summary.get("submitit_job") == submitit_job():
        return True
    if not in_sweep:
        return resume == "auto" and (saved_lines is not None or store.has_checkpoint(folder))
    if resume is None or saved_lines is None:
        return False
    lines = redact(request.lines)
    if any(not line.startswith(_INCIDENTAL) for line in set(saved_lines) ^ set(lines)):
        raise UsageError(
            f"{folder} holds another job ({' '.join(saved_lines)}), not this one ({' '.join(lines)}). "
            "Repeat the sweep's first command, or choose another hydra.sweep.dir."
        )
    return True


def _branched_from(folder: Path) -> Path | None:
    """Where a branch that has saved nothing yet starts again."""
    origin = Path(str(_folder_config(folder).get("resume")))
    return origin if store.is_checkpoint(origin) and not store.has_checkpoint(folder) else None


def _refuse_lost_checkpoints(folder: Path) -> None:
    """A run that died before its first checkpoint starts again. One that has had checkpoints would lose its records."""
    summary, config = read_file(folder / "summary.json") or {}, _folder_config(folder)
    step, every = summary.get("step", 0), config.get("checkpoint", {}).get("every")
    ends_with_a_save = ("finished",) if config.get("eval", {}).get("only") else ("finished", "stopped")
    # The first checkpoint is on disk before the second is begun.
    has_saved = summary.get("status") in ends_with_a_save or (every and step > 2 * every and not _branched_from(folder))
    if step and has_saved and not store.has_checkpoint(folder):
        raise UsageError(
            f"{folder} got to step {step}, but has no checkpoint now, and starting again would erase its metrics. "
            "Put its checkpoints back, or start a new run in another folder."
        )


def _asks_nothing_new(saved: Mapping[str, Any], config: Config) -> bool:
    changes = Changes(saved, config)
    changes.refuse(changes.of("fixed"))
    is_same_command = not config.dry_run and config.eval.only == saved["eval"]["only"]
    return is_same_command and changes.of("free") == list(changes.values)


def resolve_saved(
    request: Request, saved: Mapping[str, Any], saved_lines: list[str], recompose: Recompose
) -> tuple[Config, list[str]]:
    """A saved config with what the command asks for over it, and notes. `Changes` judges the keys later."""
    old, new = saved["choices"], request.choices
    for part in ("model", "data"):
        if (old[part] == "given") != (new[part] == "given"):
            how = "was" if old[part] == "given" else "was not"
            raise UsageError(
                f"Cannot resume: this run's {part} {how} an object given to trainer.fit. Do the same again."
            )
    for group in _FIXED_GROUPS:
        if group in request.picked and new[group] != old[group]:
            raise UsageError(
                f"Cannot resume with {group}={new[group]}: the run has {group}={old[group]}. "
                f"Leave it out, or {_START_ANEW}"
            )
    for typed in request.typed:
        is_repeated = typed.line in saved_lines or typed.value == saved["train"]["init_from"]
        if typed.key == "train.init_from" and not is_repeated:
            raise UsageError("train.init_from has no effect with resume, which brings its own weights. Keep one.")
    return overlay(request, saved, saved_lines, recompose)


def reopen(start: Start, ranks: "Ranks") -> tuple[Start, Resumption | None]:
    """Reads the checkpoint, if there is one. Returns `start` with the config and the notes that follow from it."""
    config, source = start.config, start.source
    secrets.remember(config.model_dump())
    if source is None:
        return start, None
    path, saved, damaged = None, None, list[Path]()
    if ranks.rank == 0:
        path, saved, damaged = (
            store.newest_whole(source) if store.is_run_folder(source) else (source, store.load_ours(source), [])
        )
    if (path := ranks.from_first(path)) is None:
        if config.eval.only:
            raise UsageError(f"{source} has no checkpoint to evaluate.")
        note = "the run has no checkpoint yet, so it starts again from step 0"
        return replace(start, notes=[*start.notes, note]), None
    saved = saved or store.load_ours(path, verify=False)
    for part in set(saved["unsaved"]) - {"stream"}:
        raise UsageError(f"{path} lacks the state of the {part}. You can {_START_ANEW}")

    changes = Changes(saved["config"], config)
    changes.refuse(changes.of("fixed"))
    derived = _judge_schedules(changes, saved, config, start.in_place)
    notes = [*start.notes, *(f"passed over {file.name}, which is damaged" for file in damaged)]
    if ranks.size != saved["world_size"]:
        notes.append(f"saved on {saved['world_size']} rank(s): the effective batch is kept")
        if config.train.grad_accum and "train.grad_accum" not in changes.values:
            size = config.train.batch_size or saved["micro_batch_size"]
            derived |= {"train.batch_size": size, "train.grad_accum": None}
    verb = "evaluating" if config.eval.only else "resuming from" if start.in_place else "branching from"
    notes += [f"{verb} {path} at step {saved['step']}", *changes.describe()]

    best, was_finished = None, False
    if start.in_place and ranks.rank == 0:
        best = _best_so_far(source, saved, config, notes, damaged)
        was_finished = (read_file(source / "summary.json") or {}).get("status") == "finished"
    best, was_finished = ranks.from_first((best, was_finished))
    resumption = Resumption(path, saved, changes, start.in_place, config.eval.only, best, damaged, was_finished)
    return replace(start, config=config.with_values(derived), notes=notes), resumption


def _judge_schedules(changes: Changes, saved: Mapping[str, Any], config: Config, in_place: bool) -> dict[str, Any]:
    """Refuses what a schedule cannot follow. Returns the keys by which a branch's new schedule decays from here."""
    before, now = saved["config"], config.model_dump()
    owners = {"": (before, now)} | {f"phases.{n}.": (before["phases"][n], now["phases"][n]) for n in config.phases}
    derived = {}
    for prefix, sections in owners.items():
        old, new = (section["scheduler"] or {} for section in sections)
        if not all(is_curve(node) for node in (old, new) if node):
            own = ("train.", "lr_scaling.", f"{prefix}optimizer.", f"{prefix}scheduler.", f"{prefix}choices.")
            reason = "torch's schedulers keep their own state, so learning rate, length and schedule are fixed"
            changes.refuse([key for key in changes.of("curve") if key.startswith(own)], reason)
        if not in_place and new.get("_target_") != old.get("_target_") and new.get("decay_start_steps", 0) is None:
            derived[f"{prefix}scheduler.decay_start_steps"] = saved["step"]
    return derived


def _best_so_far(
    folder: Path, saved: Mapping[str, Any], config: Config, notes: list[str], damaged: list[Path]
) -> dict[str, float] | None:
    """The scores of the best checkpoint. Where they are lost or no longer comparable, `notes` gets the reason."""
    if (path := store.best_checkpoint(folder)) is None:
        cause = "the best checkpoint is missing" if saved["progress"]["best"] else None
    else:
        try:
            best = store.load_ours(path)
            if not (keys := Changes(best["config"], config).of_objective()):
                return best["progress"]["best"]
            cause = f"{keys[0]} has changed"
        except store.Damaged:
            cause = f"{path.name} is damaged"
            damaged.append(path)
    if cause:
        notes.append(f"the best score is reset, as {cause}: the next evaluation is the best so far")
    return None
