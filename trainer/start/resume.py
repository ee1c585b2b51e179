"""Finds the checkpoint that a run goes on from, and refuses the changes that it cannot take."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trainer.config.changes import START_ANEW, Changes
from trainer.config.instantiate import is_curve
from trainer.config.schema import Config, Role
from trainer.errors import UsageError
from trainer.storage import checkpoint, migrate
from trainer.storage.download import replace_damaged
from trainer.storage.run_folder import RunFolder, is_run_folder


class Best(NamedTuple):
    """The best checkpoint in the run's folder, which may be newer than the one that it goes on from."""

    scores: dict[str, float] | None = None  # None if they no longer count
    step: int | None = None
    group_size: int | None = None  # the samples that were scored together, if the loss couples them


@dataclass
class Resume:
    """The checkpoint that a run goes on from."""

    path: Path
    in_place: bool  # else the run is a branch, or an evaluation
    changes: Changes  # of the config, since it was saved
    derived: dict[str, Any]  # the keys that follow from those
    notes: list[str]
    best: Best
    damaged: list[Path]  # to be set aside
    was_finished: bool
    stretches: list[dict[str, Any]]  # the code that has trained the run so far

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """Each rank opens it for itself."""
        return checkpoint.load_run_state(self.path, verify=False)

    def changed_data_keys(self) -> list[str]:
        """Those by which a branch may have other data."""
        keys = [] if self.in_place else self.changes.of(Role.BRANCH, Role.EXECUTION)
        return [key for key in keys if key.startswith("data.")]

    def changed_settings(self, optimizer_key: str) -> list[str]:
        """The settings of an optimizer's groups that were typed anew, and so go over the saved ones."""
        prefix = f"{optimizer_key}."
        return [key.removeprefix(prefix) for key in self.changes.of(Role.TRAINING) if key.startswith(prefix)]


def find_resume(source: Path, config: Config, in_place: bool, writes: bool) -> Resume | None:
    """`source` is a checkpoint or a run folder. None if that has none. Only a command that `writes` verifies it."""
    if not is_run_folder(source):
        path, saved, damaged = source, checkpoint.load_run_state(source, verify=writes), list[Path]()
    else:
        newest, state, damaged = _newest_whole(
            RunFolder(source), config.checkpoint.mirror if in_place else None, writes
        )
        if newest is None or state is None:
            if config.eval.only:
                raise UsageError(f"{source} has no checkpoint to evaluate.")
            return None
        path, saved = newest, state
    for part in set(saved["unsaved"]) - {"stream"}:
        raise UsageError(f"{path} lacks the state of the {part}. You can {START_ANEW}")
    changes = Changes(saved["config"], config)
    changes.refuse_for(in_place)
    derived = _judge_schedules(changes, saved, config, in_place)

    verb = "evaluating" if config.eval.only else "resuming from" if in_place else "branching from"
    notes = [f"passed over {file.name}, which is damaged" for file in damaged]
    notes += [f"{verb} {path} at step {saved['step']}", *changes.describe()]
    if saved["left_out"]:
        notes.append(f"not an exact resume: the checkpoint could not hold {', '.join(saved['left_out'][:5])}")
    best = _best_so_far(source, saved, config, notes, damaged) if in_place else Best()
    summary = home.summary() if (home := RunFolder.containing(path)) else {}
    was_finished = in_place and summary.get("status") == "finished"
    stretches = saved["progress"].get("stretches") or migrate.stretches(summary)
    return Resume(path, in_place, changes, derived, notes, best, damaged, was_finished, stretches)


def _newest_whole(
    folder: RunFolder, url: str | None, writes: bool
) -> tuple[Path | None, dict[str, Any] | None, list[Path]]:
    """As `checkpoint.newest_whole`, but what is damaged is first looked for in the run's mirror."""
    if url and writes:
        with contextlib.suppress(UsageError):  # all are damaged
            if not (found := checkpoint.newest_whole(folder))[2]:
                return found
        with contextlib.suppress(UsageError):  # the folder's own may still do
            replace_damaged(folder, url)
    return checkpoint.newest_whole(folder, verify=writes)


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
            changes.refuse([key for key in changes.of(Role.SCHEDULE, Role.BRANCH) if key.startswith(own)], reason)
        if not in_place and new.get("_target_") != old.get("_target_") and new.get("decay_start_steps", 0) is None:
            derived[f"{prefix}scheduler.decay_start_steps"] = saved["step"]
    return derived


def _best_so_far(folder: Path, saved: Mapping[str, Any], config: Config, notes: list[str], damaged: list[Path]) -> Best:
    """Where the scores of the best checkpoint are lost or no longer comparable, `notes` gets the reason."""
    step = None
    if (path := RunFolder(folder).best_checkpoint()) is None:
        cause = "the best checkpoint is missing" if saved["progress"]["best"] else None
    else:
        try:
            best = checkpoint.load_run_state(path)
            if not (keys := Changes(best["config"], config).of_objective()):
                return Best(best["progress"]["best"], best["step"], best["eval_group_size"])
            step, cause = best["step"], f"{keys[0]} has changed"
        except checkpoint.Damaged:
            cause = f"{path.name} is damaged"
            damaged.append(path)
    if cause:
        notes.append(best_is_reset(cause, step))
    return Best(step=step)


def best_is_reset(cause: str, former_step: int | None) -> str:
    kept = "" if former_step is None else f", and the former best is kept as best_of_step_{former_step:08d}"
    return f"the best score is reset, as {cause}: the next evaluation is the best so far{kept}"
