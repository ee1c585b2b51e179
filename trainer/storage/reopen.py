"""Reads the checkpoint that a run goes on from, on all ranks, and judges what has changed since."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from trainer import secrets
from trainer.config.instantiate import is_curve
from trainer.config.schema import Config, Role
from trainer.errors import UsageError
from trainer.parallel.ranks import Ranks
from trainer.storage import checkpoint, migrate
from trainer.storage.changes import START_ANEW, Changes
from trainer.storage.download import replace_damaged
from trainer.storage.resume import Start
from trainer.storage.run_folder import RunFolder, is_run_folder


@dataclass(frozen=True)
class Resumption:
    """The checkpoint that a run goes on from, and the checks that have to wait for the data."""

    path: Path
    state: dict[str, Any]
    changes: Changes
    in_place: bool
    eval_only: bool
    best: dict[str, float] | None  # what this folder's best checkpoint scored, which may be newer than `state`
    damaged: list[Path]  # to be set aside
    was_finished: bool  # the run goes on in place, and its summary says finished
    best_step: int | None  # of this folder's best checkpoint, whether or not its score still counts
    best_group_size: int | None  # the samples that were scored together for it, if the loss couples them
    stretches: list[dict[str, Any]]  # the code that has trained the run so far

    def has_fingerprint(self, fingerprint: str, is_only_length: bool) -> bool:
        texts = fingerprint, self.state["data_fingerprint"]
        return (
            len({re.sub(r"(?<= samples), [0-9a-f]{16}", "", text) if is_only_length else text for text in texts}) == 1
        )

    def check_data(self, fingerprint: str, is_only_length: bool, changed_sets: list[str], option: str | None) -> None:
        """Refuses data that is not what the run was trained and validated on. `changed_sets` are config keys."""
        if not self.has_fingerprint(fingerprint, is_only_length):
            raise UsageError(
                f"Cannot resume: the data set (data={option}) has changed. Its fingerprint was "
                f"'{self.state['data_fingerprint']}' and is '{fingerprint}'. Restore it, or {START_ANEW}"
            )
        replaced = self.changes.of(Role.TRAINING)  # as one of `data.val_sets` may be
        for key in [] if self.eval_only else changed_sets:
            if not any(change.startswith(f"{key}.") for change in replaced):
                raise UsageError(f"Cannot resume: the samples of {key} have changed. Restore them, or {START_ANEW}")

    def check_length(self, max_steps: int) -> None:
        """Refuses a run that has no update left for what is asked of it."""
        step = self.state["step"]
        if self.eval_only or step < max_steps:
            return
        if step > max_steps or not self.in_place:
            raise UsageError(
                f"{self.path} is at step {step}, and the run ends at {max_steps}. Raise train.max_steps to go on."
            )
        served = ("train.max_", "eval.metrics.", "eval.predictions") if self.changes.of(Role.TEST) else ("train.max_",)
        for key in self.changes.of(Role.SCHEDULE, Role.TRAINING, Role.OUTPUT):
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
        prefix = f"{optimizer_key}."
        return [key.removeprefix(prefix) for key in self.changes.of(Role.TRAINING) if key.startswith(prefix)]


def reopen(start: Start, ranks: Ranks, world_size: int) -> tuple[Start, Resumption | None]:
    """Reads the checkpoint, if there is one. Returns `start` with the config and the notes that follow from it.

    `world_size` is that of the run, which a dry run only plans.
    """
    config, source = start.config, start.source
    secrets.remember(config.model_dump())
    if source is None:
        return start, None
    path, saved, damaged = None, None, list[Path]()
    if ranks.rank == 0 and is_run_folder(source):
        path, saved, damaged = _newest_whole(RunFolder(source), config, start.in_place)
    elif ranks.rank == 0:
        path, saved = source, checkpoint.load_run_state(source, verify=not config.dry_run)
    if (path := ranks.broadcast(path)) is None:
        if config.eval.only:
            raise UsageError(f"{source} has no checkpoint to evaluate.")
        note = "the run has no checkpoint yet, so it starts again from step 0"
        return replace(start, notes=[*start.notes, note]), None
    saved = saved or checkpoint.load_run_state(path, verify=False)
    for part in set(saved["unsaved"]) - {"stream"}:
        raise UsageError(f"{path} lacks the state of the {part}. You can {START_ANEW}")

    changes = Changes(saved["config"], config)
    changes.refuse_for(start.in_place)
    derived = _judge_schedules(changes, saved, config, start.in_place)
    notes = [*start.notes, *(f"passed over {file.name}, which is damaged" for file in damaged)]
    if world_size != saved["world_size"]:
        notes.append(f"saved on {saved['world_size']} rank(s): the effective batch is kept")
        if config.train.batch_size and "train.grad_accum" not in changes.values:
            derived["train.grad_accum"] = None
    verb = "evaluating" if config.eval.only else "resuming from" if start.in_place else "branching from"
    notes += [f"{verb} {path} at step {saved['step']}", *changes.describe()]

    if saved["left_out"]:
        notes.append(f"not an exact resume: the checkpoint could not hold {', '.join(saved['left_out'][:5])}")
    best, home = _Best(), RunFolder.containing(path)
    summary = home.summary() if home and ranks.rank == 0 else {}
    if start.in_place and ranks.rank == 0:
        best = _best_so_far(source, saved, config, notes, damaged)
    best, summary = ranks.broadcast((best, summary))
    resumption = Resumption(
        path=path,
        state=saved,
        changes=changes,
        in_place=start.in_place,
        eval_only=config.eval.only,
        best=best.scores,
        damaged=damaged,
        was_finished=start.in_place and summary.get("status") == "finished",
        best_step=best.step,
        best_group_size=best.group_size,
        stretches=saved["progress"].get("stretches") or migrate.stretches(summary),
    )
    return replace(start, config=config.with_values(derived), notes=notes), resumption


def _newest_whole(
    folder: RunFolder, config: Config, in_place: bool
) -> tuple[Path | None, dict[str, Any] | None, list[Path]]:
    """As `checkpoint.newest_whole`, but what is damaged is first looked for in the run's mirror."""
    if (url := config.checkpoint.mirror) and in_place and not config.dry_run:
        with contextlib.suppress(UsageError):  # all are damaged
            if not (found := checkpoint.newest_whole(folder))[2]:
                return found
        with contextlib.suppress(UsageError):  # the folder's own may still do
            replace_damaged(folder, url)
    return checkpoint.newest_whole(folder, verify=not config.dry_run)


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


class _Best(NamedTuple):
    scores: dict[str, float] | None = None
    step: int | None = None
    group_size: int | None = None


def _best_so_far(
    folder: Path, saved: Mapping[str, Any], config: Config, notes: list[str], damaged: list[Path]
) -> _Best:
    """Where the scores of the best checkpoint are lost or no longer comparable, `notes` gets the reason."""
    step = None
    if (path := RunFolder(folder).best_checkpoint()) is None:
        cause = "the best checkpoint is missing" if saved["progress"]["best"] else None
    else:
        try:
            best = checkpoint.load_run_state(path)
            if not (keys := Changes(best["config"], config).of_objective()):
                return _Best(best["progress"]["best"], best["step"], best["eval_group_size"])
            step, cause = best["step"], f"{keys[0]} has changed"
        except checkpoint.Damaged:
            cause = f"{path.name} is damaged"
            damaged.append(path)
    if cause:
        notes.append(best_is_reset(cause, step))
    return _Best(step=step)


def best_is_reset(cause: str, former_step: int | None) -> str:
    kept = "" if former_step is None else f", and the former best is kept as best_of_step_{former_step:08d}"
    return f"the best score is reset, as {cause}: the next evaluation is the best so far{kept}"
