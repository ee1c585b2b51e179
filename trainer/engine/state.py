"""What a checkpoint holds, and how a run is put back from it."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from trainer.checkpoint.resume import Resumption
from trainer.checkpoint.state import NotPlain, plain, revived
from trainer.checkpoint.store import FORMAT_VERSION
from trainer.checkpoint.weights import load_weights
from trainer.engine.build import Progress, Run
from trainer.engine.evaluate import add_up
from trainer.secrets import redact


def capture(run: Run, overrides: list[str]) -> tuple[dict[str, Any] | None, list[str]]:
    """The checkpoint, on rank 0, and warnings about it. All ranks call this."""
    progress, learner, ema, scale = run.progress, run.learner, run.ema, run.updater.loss_scale
    metrics = run.ranks.gather({name: float(value) for name, value in progress.metrics.items()})
    stream = run.batches.state_dict() if hasattr(run.batches, "state_dict") else None
    if run.ranks.rank != 0:
        return None, []
    state = {
        "format_version": FORMAT_VERSION,
        "step": progress.step,
        "model": learner.model.state_dict(),
        "task": learner.task_module.state_dict(),
        "ema": ema and ema.state_of(learner.model),
        "task_ema": ema and ema.state_of(learner.task_module),
        "optimizer": run.optimizer.state_dict(),
        "scheduler": _data_of(run.schedule.scheduler.state_dict()),
        "config": redact(run.config.model_dump()),
        "overrides": redact(overrides),
        "progress": vars(progress)
        | {"loss_sum": float(progress.loss_sum), "count": float(progress.count), "metrics": metrics},
        "loss_scale": scale and dataclasses.asdict(scale),
        "stream": stream,
        "data_fingerprint": run.data.fingerprint,
        "class_names": run.data.splits.class_names,
        "world_size": run.ranks.size,
        "micro_batch_size": run.plan.batch.micro,
        "unsaved": [],
    }
    warnings, unsaved = [], []
    for key, value in state.items():
        try:
            state[key] = plain(value, copy=True)
        except NotPlain as kind:
            state[key] = None
            unsaved.append(key)
            warnings.append(
                f"the {key}'s state holds a {kind}, which a checkpoint cannot: this run cannot resume exactly. "
                "Return tensors and plain values from its state_dict()"
            )
    return state | {"unsaved": unsaved}, warnings


def _data_of(scheduler_state: Mapping[str, Any]) -> dict[str, Any]:
    """Less the functions that some schedulers keep, which the config rebuilds."""
    kept = {}
    for key, value in scheduler_state.items():
        with contextlib.suppress(NotPlain):
            kept[key] = plain(value, copy=True)
    return kept


def restore(run: Run, resumption: Resumption) -> None:
    saved, source = revived(resumption.state), str(resumption.path)
    learner, optimizer = run.learner, run.optimizer
    load_weights(learner.model, saved["model"], source)
    load_weights(learner.task_module, saved["task"], source)

    metrics = saved["progress"]["metrics"]
    if len(metrics) != run.ranks.size:
        metrics = [add_up(metrics), *({} for _ in range(run.ranks.size))]
    run.progress = Progress(**saved["progress"] | {"metrics": metrics[run.ranks.rank]})

    # Loading brings back the saved settings, over those that were typed since.
    keys = resumption.changed_settings("optimizer")
    keys += ["initial_lr"] if run.schedule.is_curve else []
    settings = [{key: group[key] for key in keys if key in group} for group in optimizer.param_groups]
    optimizer.load_state_dict(saved["optimizer"])
    for group, fresh in zip(optimizer.param_groups, settings, strict=True):
        group.update(fresh)
    run.schedule.scheduler.load_state_dict(saved["scheduler"])

    scale, saved_scale = run.updater.loss_scale, saved["loss_scale"]
    if scale and saved_scale and scale.dynamic and saved_scale["dynamic"]:
        scale.value, scale.good_updates = saved_scale["value"], saved_scale["good_updates"]

    run.start()
    restore_ema(run, saved)
    if saved["unsaved"] or (saved["stream"] is not None and not run.batches.load_state_dict(saved["stream"])):
        run.notes.append(
            "not an exact resume: the stream starts anew, as no state for these ranks and workers was saved"
        )


def restore_ema(run: Run, saved: Mapping[str, Any]) -> None:
    if run.ema is not None and saved.get("ema") is not None:
        run.ema.load(run.learner.model, saved["ema"])
        run.ema.load(run.learner.task_module, saved["task_ema"])
