"""Loads the data, and fills in what the config leaves to it. The result is the config that the run saves."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from trainer.build.carry import default_base
from trainer.build.inputs import data_for_the_weights
from trainer.build.optimizer import scaling_rule
from trainer.build.restore import Initial
from trainer.config.instantiate import locate
from trainer.config.schema import Config
from trainer.engine.context import MAIN
from trainer.engine.phase import config_key
from trainer.engine.state import Progress, TrainState
from trainer.loading.data import Data
from trainer.parallel.strategy import Strategy
from trainer.plan.batch import BatchSplit
from trainer.plan.origin import Origin
from trainer.plan.run import plan_batch, plan_run, steps_per_epoch
from trainer.start.decide import Start
from trainer.start.resume import Resume


def settle(start: Start, given: Mapping[str, Any], strategy: Strategy, initial: Initial | None) -> TrainState:
    """Returns a run that has its config, its data, its plan and its progress, and nothing else yet."""
    resume, notes = start.resume, list[str]()
    config = start.config.with_values({"data": data_for_the_weights(start, given.get("model"), initial)})
    if resume and resume.state["world_size"] != strategy.world_size:
        notes.append(f"saved on {resume.state['world_size']} rank(s): the effective batch is kept")
        if config.train.batch_size and "train.grad_accum" not in resume.changes.values:
            config = config.with_values({"train.grad_accum": None})
    data, batch = Data(config, given, strategy.ranks, strategy.device), plan_batch(config, strategy.world_size)
    progress, origin, has_other_data = Progress(), Origin(), False
    if resume:
        batch, has_other_data = _found_batch(batch, config, resume), _has_other_data(data, resume)
        progress, origin = _progress(resume), _origin(config, data, batch.effective, resume, has_other_data)
    if progress.compile_chosen_on not in (None, strategy.device.torch.type):  # that choice was for another device
        config = config.with_values({"hardware.compile": "auto"})
    rule = scaling_rule(config.optimizer, "optimizer")
    plan = plan_run(config, batch, data.samples, data.tokens_per_sample, origin, rule)
    config = config.with_values(_filled_in(start, config, data, batch, strategy, notes))
    state = TrainState(config, plan, data, strategy, replace(progress, origin=asdict(origin)))
    state.notes, state.has_other_data = notes, has_other_data
    return state


def _filled_in(
    start: Start, config: Config, data: Data, batch: BatchSplit, strategy: Strategy, notes: list[str]
) -> dict[str, Any]:
    """The values that give this run again with no data at hand, on any ranks and any processor."""
    values: dict[str, Any] = {"train.effective_batch_size": batch.effective}
    if (base := config.lr_scaling.base) and base.train.effective_batch_size is None:  # a branch may change the run's
        values["lr_scaling.base.train.effective_batch_size"] = batch.effective
    if "_target_" in config.task and start.is_open("task."):
        values["task"] = data.with_sizes(config.task, "task")
    if config.choices["model"] != "given":
        values["model"], ranks = data.with_sizes(config.model, "model"), strategy.ranks
        if start.is_open("model.") and (pinned := getattr(locate(config.model, "model"), "pinned", None)):
            values["model"] |= ranks.broadcast(pinned(values["model"]) if ranks.rank == 0 else None)
    if config.optimizer.default_lr and start.is_open("optimizer.default_lr."):
        values["optimizer.default_lr.model"] = default_base(config.with_values(values))
    for phase, settings in ({MAIN: config} | config.phases).items():
        key, node = config_key(phase, "optimizer"), settings.optimizer.node
        if pinned := getattr(locate(node, key), "pinned", None):
            own = pinned(node, config.hardware.precision, strategy.device.torch)
            values |= {f"{key}.{name}": value for name, value in own.items()}
    if data.val is None and config.eval.metric == "val/loss":
        metric = values["eval.metric"] = f"{data.validations[0].prefix()}loss" if data.validations else "train/loss"
        notes.append(f"there is no {'data.val' if data.validations else 'validation data'}, so eval.metric is {metric}")
    return values


# Where a resumed run goes on


def _found_batch(batch: BatchSplit, config: Config, resume: Resume) -> BatchSplit:
    """With the micro-batch that `train.batch_size=auto` had come to, unless the hardware or that key has changed."""
    has_changed = any(key.startswith(("hardware.", "train.batch_size")) for key in resume.changes.values)
    is_kept = config.train.batch_size == "auto" and not has_changed
    return batch.with_micro(resume.state["micro_batch_size"]) if is_kept else batch


def _has_other_data(data: Data, resume: Resume) -> bool:
    saved = resume.state
    return (
        bool(resume.changed_data_keys())
        and data.differs_from(saved)
        and not data.has_training_set_of(saved["fingerprints"])
    )


def _origin(config: Config, data: Data, batch_size: int, resume: Resume, is_other: bool) -> Origin:
    """A branch may have another effective batch, or other data."""
    saved = resume.state
    old, before = Origin(**saved["progress"].get("origin", {})), saved["config"]["train"]["effective_batch_size"]
    is_mixed_anew = any(key.startswith("data.sources.") for key in resume.changed_data_keys())
    if before == batch_size and not (is_other or is_mixed_anew):
        return old
    step, position = saved["step"], saved["progress"]["position"]
    each = saved["inference"].get("block_size") if is_other else data.tokens_per_sample
    new = replace(old, step=step, position=position, samples=old.first_sample(position, before))
    new = replace(new, tokens=old.tokens + (step - old.step) * before * (each or data.tokens_per_sample or 0))
    if is_other or is_mixed_anew:
        new = replace(new, mixed_from=new.samples, drawn=saved["drawn"])
    if is_other or data.samples is None:
        return replace(new, epoch=0, offset=0, epochs=0)
    if config.train.rollout.samples:  # they go through the training set at their own pace
        return replace(new, epochs=old.epochs_at(position, steps_per_epoch(config.train, data.samples, before)))
    epoch, offset = old.place(position, before, data.samples, config.train.drop_last)
    return replace(new, epoch=epoch, offset=offset, epochs=epoch + offset / data.samples)


def _progress(resume: Resume) -> Progress:
    progress = Progress(
        **copy.deepcopy(resume.state["progress"]) | {"best": resume.best.scores, "stretches": resume.stretches}
    )
    if resume.was_finished and progress.step not in progress.finished_at:
        progress.finished_at.append(progress.step)
    if resume.was_finished or not resume.in_place:  # whoever resumes a finished run wants it to go on
        progress.ended_by = None
    if not resume.in_place:
        progress.evaluated_step, progress.finished_at = progress.step, []
    if "hardware.compile" in resume.changes.values:
        progress.compile_chosen_on = None
    return progress
