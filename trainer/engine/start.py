"""Builds a run at the point where it starts: new, from saved weights, or resumed."""

import contextlib
from pathlib import Path
from typing import Any

from trainer.config.changes import Changes
from trainer.engine import checkpoints
from trainer.engine.build import Run, build
from trainer.engine.data import Data
from trainer.engine.job import Job
from trainer.engine.schedule import is_curve
from trainer.engine.state import restore, restore_ema
from trainer.engine.weights import load_weights, read_weights
from trainer.errors import UsageError
from trainer.hardware.device import Device
from trainer.hardware.ranks import Ranks
from trainer.tracking.secrets import redact


def start(job: Job, ranks: Ranks, device: Device) -> tuple[Run, list[Path]]:
    """The run, and the damaged checkpoints that were passed over."""
    if job.source is None:
        return _new(job, ranks, device), []
    path: Path | None = job.source
    saved = None
    damaged: list[Path] = []
    if not job.source.is_dir():
        saved = checkpoints.load_ours(job.source)
    elif ranks.rank == 0:
        path, saved, damaged = checkpoints.newest_whole(job.source)
    path = ranks.from_first(path)
    if path is None:
        if job.config.eval.only:
            raise UsageError(f"{job.source} has no checkpoint to evaluate.")
        job.notes.append("the run has no checkpoint yet, so it starts again from step 0")
        return _new(job, ranks, device), []
    job.notes += [f"passed over {file.name}, which is damaged" for file in damaged]
    return _resumed(job, ranks, device, path, saved or checkpoints.load_ours(path, verify=False)), damaged


def _new(job: Job, ranks: Ranks, device: Device) -> Run:
    config = job.config
    if config.train.init_from is None:
        run = build(config, job.given, Data(config, job.given, ranks, device), ranks, device, job.notes)
        run.start()
        return run
    try:
        path, saved = read_weights(Path(config.train.init_from))
    except UsageError as error:
        raise UsageError(f"train.init_from: {error}") from None
    run = build(config, job.given, Data(config, job.given, ranks, device), ranks, device, job.notes)
    load_weights(run.learner.model, saved["model"], f"train.init_from={path}")
    has_task = saved.get("task") and saved["task"].keys() == run.learner.task_module.state_dict().keys()
    if has_task:
        load_weights(run.learner.task_module, saved["task"], f"train.init_from={path}")
    elif run.learner.task_module.state_dict():
        run.notes.append("the task's own weights are not in that file, and start anew")
    run.notes.append(f"weights from {path}")
    run.start()
    if config.eval.only and (has_task or not run.learner.task_module.state_dict()):
        restore_ema(run, saved)
    return run


def _resumed(job: Job, ranks: Ranks, device: Device, path: Path, saved: dict[str, Any]) -> Run:
    config, step = job.config, saved["step"]
    changes = Changes(saved["config"], redact(config.model_dump()))
    changes.refuse_fixed()
    old_scheduler, scheduler = saved["config"]["scheduler"], config.scheduler
    if not (is_curve(scheduler.node) and is_curve(old_scheduler)):
        changes.refuse_curve()
    is_cooldown = not job.in_place and scheduler.node["_target_"] != old_scheduler["_target_"]
    if is_cooldown and scheduler.node.get("decay_start_steps", 0) is None:
        scheduler.node["decay_start_steps"] = step
    if ranks.size != saved["world_size"]:
        job.notes.append(f"saved on {saved['world_size']} rank(s): the effective batch is kept")
        if config.train.grad_accum and "train.grad_accum" not in changes.values:
            config.train.batch_size = config.train.batch_size or saved["micro_batch_size"]
            config.train.grad_accum = None

    data = Data(config, job.given, ranks, device)
    if data.fingerprint != saved["data_fingerprint"]:
        raise UsageError(
            f"Cannot resume: the data set (data={config.choices['data']}) has changed. Its fingerprint was "
            f"'{saved['data_fingerprint']}' and is '{data.fingerprint}'. "
            "Restore it, or start anew with train.init_from."
        )
    run = build(config, job.given, data, ranks, device, job.notes)
    if not config.eval.only and (step > run.plan.max_steps or (step == run.plan.max_steps and not job.in_place)):
        raise UsageError(
            f"{path} is at step {step}, and the run ends at {run.plan.max_steps}. Raise train.max_steps to go on."
        )
    pending = [key for key in changes.of_training() if not key.startswith("train.max_")]
    if step == run.plan.max_steps and pending and not config.eval.only:
        raise UsageError(f"{pending[0]} has no effect: the run has done its {step} updates. Raise train.max_steps too.")
    restore(run, saved, changes, str(path))
    verb = "evaluating" if config.eval.only else "resuming from" if job.in_place else "branching from"
    run.notes += [f"{verb} {path} at step {step}", *(f"changed {change}" for change in changes.describe())]

    # `best` describes the best.pt of this folder, which may be newer than the checkpoint.
    best = None
    if (
        job.in_place
        and ranks.rank == 0
        and not {"eval.metric", "eval.mode", "eval.max_samples"} & changes.values.keys()
    ):
        with contextlib.suppress(UsageError):
            best = checkpoints.load_ours(job.folder / "checkpoints" / "best.pt", verify=False)["progress"]["best"]
    run.progress.best = ranks.from_first(best)
    if not job.in_place:
        run.progress.evaluated_step = step
    return run
