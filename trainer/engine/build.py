"""From a config to the objects of a run, at the point where it starts: new, from saved weights, or resumed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.resume import Resumption
from trainer.checkpoint.state import revived
from trainer.checkpoint.weights import load_weights, read_weights
from trainer.config.plan import Plan, plan_batch, plan_run
from trainer.config.schema import Config
from trainer.data.base import BatchedDataset
from trainer.engine import checks
from trainer.engine.build_learner import build_learner
from trainer.engine.build_phases import build_phases
from trainer.engine.data import Data
from trainer.engine.ema import Ema
from trainer.engine.evaluate import Evaluator
from trainer.engine.hooks import Hooks
from trainer.engine.learner import Learner
from trainer.engine.optimizer import settle_ns_dtype
from trainer.engine.phase import MAIN, config_key
from trainer.engine.probe import Probe
from trainer.engine.run import Progress, Run
from trainer.errors import UsageError
from trainer.hardware.device import Device
from trainer.hardware.ranks import Ranks
from trainer.hardware.workarounds import mend_average_pools


def build(config: Config, given: Mapping[str, Any], ranks: Ranks, device: Device, resumed: Resumption | None) -> Run:
    """`given` has the objects that were passed to `trainer.fit`. All ranks call this, and it writes nothing."""
    notes: list[str] = []
    initial = None if resumed or config.train.init_from is None else _read_initial(Path(config.train.init_from))
    data = Data(config, given, ranks, device)
    if resumed:
        resumed.check_data(data.fingerprint, config.choices["data"])
    batch = plan_batch(config, ranks.size)
    if resumed and (found := resumed.found_batch_size(config)):
        batch = batch.in_passes_of(found)
    plan = plan_run(config, batch, data.samples)
    checks.check_batch(config, plan, data)
    if resumed:
        resumed.check_length(plan.max_steps)
    config = _settled(config, plan, data, device, notes)

    placed = build_learner(config, given.get("model"), data, ranks, device, notes)
    learner, seen, is_outline = placed.learner, placed.probe or Probe(), placed.probe is None
    if resumed:
        for module, part in ((learner.model, "model"), (learner.task_module, "task")):
            load_weights(module, revived(resumed.state[part]), str(resumed.path))
    has_all_weights = initial is not None and _start_from(learner, *initial, notes)
    runnable = None if is_outline else _compiled(config, learner, data)
    phases = build_phases(config, plan, learner, runnable, data, seen, resumed, notes)
    ranks.copy_from_first(learner.buffers())  # DDP and FSDP have shared the parameters out

    moving = {p for phase in phases for p in phase.moving_parameters()}
    if frozen := learner.keep_frozen_parts(moving, seen.without_gradients):
        notes.append(f"{len(frozen)} frozen norm layer(s) keep their statistics, the first being {frozen[0]}")
    trained, decay = [p for p in learner.parameters() if p.requires_grad], config.train.ema_decay
    ema = None if decay is None else Ema(trained, learner.saved_buffers, decay, learner.layout)
    twin = placed.twin(learner.model, ema) if ema and config.hooks else None
    evaluator, hooks = Evaluator(config, plan, learner, ranks, seen), Hooks(config.hooks, config.seed, ranks)
    if not is_outline:
        checks.check_objective(config, data, evaluator, hooks, phases)
    notes += checks.cautions(config, plan, data, seen)

    progress = _progress(resumed) if resumed else Progress()
    batches = data.training_batches(plan, progress.position)
    run = Run(config, plan, ranks, data, learner, seen, phases, ema, twin, evaluator, hooks, batches, progress, notes)
    if resumed:
        run.restore(resumed)
    elif initial is not None and config.eval.only and has_all_weights:
        run.load_ema(initial[1])
    return run


def _settled(config: Config, plan: Plan, data: Data, device: Device, notes: list[str]) -> Config:
    """A config that gives this run again with no data at hand, on any ranks and any processor."""
    values: dict[str, Any] = {"train.effective_batch_size": plan.batch.effective}
    if config.choices["model"] != "given":
        values["model"] = data.with_sizes(config.model, "model")
    optimizers = {MAIN: config.optimizer} | {name: phase.optimizer for name, phase in config.phases.items()}
    for name, settings in optimizers.items():
        values |= settle_ns_dtype(settings, config_key(name, "optimizer"), config.hardware.precision, device.torch)
    if data.val is None and config.eval.metric == "val/loss":
        metric = values["eval.metric"] = f"{data.validations[0].prefix()}loss" if data.validations else "train/loss"
        notes.append(f"there is no {'data.val' if data.validations else 'validation data'}, so eval.metric is {metric}")
    return config.with_values(values)


def _compiled(config: Config, learner: Learner, data: Data) -> Any:
    if not config.hardware.compile:
        return learner
    mend_average_pools(learner)
    # Shapes that turn dynamic along the way would give a resumed run other kernels.
    return torch.compile(learner, dynamic=False if isinstance(data.splits.train, BatchedDataset) else None)


def _read_initial(path: Path) -> tuple[Path, dict[str, Any]]:
    try:
        return read_weights(path)
    except UsageError as error:
        raise UsageError(f"train.init_from: {error}") from None


def _start_from(learner: Learner, path: Path, saved: Mapping[str, Any], notes: list[str]) -> bool:
    """Loads the weights of `train.init_from`. Returns whether those of the task were among them."""
    load_weights(learner.model, revived(saved["model"]), f"train.init_from={path}", same_model=False)
    notes.append(f"weights from {path}")
    own, task = learner.task_module.state_dict(), saved.get("task") or {}
    if own and task.keys() != own.keys():
        notes.append("the task's own weights are not in that file, and start anew")
        return False
    load_weights(learner.task_module, revived(task) if own else {}, f"train.init_from={path}", same_model=False)
    return True


def _progress(resumed: Resumption) -> Progress:
    progress = Progress(**resumed.state["progress"] | {"best": resumed.best})
    if resumed.was_finished or not resumed.in_place:  # whoever resumes a finished run wants it to go on
        progress.ended_by = None
    if not resumed.in_place:
        progress.evaluated_step = progress.step
    if resumed.best is None:
        progress.evaluations_since_best = 0
    return progress
