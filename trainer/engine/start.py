"""Builds a run at the point where it starts: new, from saved weights, or resumed."""

from pathlib import Path
from typing import Any

from trainer.checkpoint.resume import Resumption, Start
from trainer.checkpoint.weights import load_weights, read_weights
from trainer.engine.build import Run, build
from trainer.engine.data import Data
from trainer.engine.state import restore, restore_ema
from trainer.errors import UsageError
from trainer.hardware.device import Device
from trainer.hardware.ranks import Ranks


def start_run(start: Start, resumption: Resumption | None, given: Any, ranks: Ranks, device: Device) -> Run:
    config = start.config
    if resumption is not None:
        data = Data(config, given, ranks, device)
        resumption.check_data(data.fingerprint, config.choices["data"])
        run = build(config, given, data, ranks, device, start.notes)
        resumption.check_length(run.plan.max_steps)
        restore(run, resumption)
        run.progress.best = resumption.best
        if not resumption.in_place:
            run.progress.evaluated_step = run.progress.step
        return run
    if config.train.init_from is None:
        run = build(config, given, Data(config, given, ranks, device), ranks, device, start.notes)
        run.start()
        return run
    try:
        path, saved = read_weights(Path(config.train.init_from))
    except UsageError as error:
        raise UsageError(f"train.init_from: {error}") from None
    run = build(config, given, Data(config, given, ranks, device), ranks, device, start.notes)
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
