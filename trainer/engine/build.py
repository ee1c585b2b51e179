"""From a config to the objects of a run, at the point where it starts: new, from saved weights, or resumed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.checkpoint.resume import Resumption
from trainer.checkpoint.state import revived
from trainer.checkpoint.weights import load_weights, read_weights
from trainer.config.instantiate import filled, instantiate, is_ours, locate, required
from trainer.config.plan import Plan, plan_batch, plan_run
from trainer.config.schema import Config
from trainer.data.base import BatchedDataset
from trainer.data.seeding import seed_all
from trainer.engine import checks
from trainer.engine.build_phases import build_phases
from trainer.engine.data import Data
from trainer.engine.ema import Ema
from trainer.engine.evaluate import Evaluator
from trainer.engine.hooks import Hooks
from trainer.engine.learner import Learner
from trainer.engine.optimizer import settle_ns_dtype
from trainer.engine.phase import MAIN, config_key
from trainer.engine.probe import misfit, probe
from trainer.engine.run import Progress, Run
from trainer.errors import UsageError
from trainer.hardware.device import Device
from trainer.hardware.ranks import Ranks
from trainer.hardware.workarounds import mend_average_pools

_DATA_SIZES = ("vocab_size", "block_size", "num_classes", "in_channels", "image_size", "in_features", "out_features")


def build(config: Config, given: Mapping[str, Any], ranks: Ranks, device: Device, resumed: Resumption | None) -> Run:
    """`given` has the objects that were passed to `trainer.fit`. All ranks call this, and it writes nothing."""
    notes: list[str] = []
    initial = None if resumed or config.train.init_from is None else _read_initial(Path(config.train.init_from))
    data = Data(config, given, ranks, device)
    if resumed:
        resumed.check_data(data.fingerprint, config.choices["data"])
    plan = plan_run(config, plan_batch(config, ranks.size), data.samples)
    checks.check_batch(config, plan, data)
    if resumed:
        resumed.check_length(plan.max_steps)
    config = _settled(config, plan, data, device, notes)

    learner = _learner(config, given.get("model"), data, ranks, device)
    seen = probe(config, learner, data)
    if resumed:
        for module, part in ((learner.model, "model"), (learner.task_module, "task")):
            load_weights(module, revived(resumed.state[part]), str(resumed.path))
    has_all_weights = initial is not None and _start_from(learner, *initial, notes)
    phases = build_phases(config, plan, learner, _compiled(config, learner, data), ranks, seen, resumed, notes)
    ranks.copy_from_first(learner.buffers())  # DDP has shared the parameters out

    moving = {p for phase in phases for p in phase.moving_parameters()}
    if frozen := learner.keep_frozen_parts(moving, seen.without_gradients):
        notes.append(f"{len(frozen)} frozen norm layer(s) keep their statistics, the first being {frozen[0]}")
    trained, decay = [p for p in learner.parameters() if p.requires_grad], config.train.ema_decay
    ema = None if decay is None else Ema(trained, learner.saved_buffers, decay)
    evaluator, hooks = Evaluator(config, plan, learner, ranks, seen), Hooks(config.hooks, config.seed, ranks)
    checks.check_objective(config, data, evaluator, hooks, phases)
    notes += checks.cautions(config, plan, data, seen)

    progress = _progress(resumed) if resumed else Progress()
    batches = data.training_batches(plan, progress.position)
    run = Run(config, plan, ranks, data, learner, seen, phases, ema, evaluator, hooks, batches, progress, notes)
    if resumed:
        run.restore(resumed)
    elif initial is not None and config.eval.only and has_all_weights:
        run.load_ema(initial[1])
    return run


def _settled(config: Config, plan: Plan, data: Data, device: Device, notes: list[str]) -> Config:
    """A config that gives this run again with no data at hand, on any ranks and any processor."""
    values: dict[str, Any] = {"train.effective_batch_size": plan.batch.effective}
    if config.choices["model"] != "given":
        values["model"] = _with_sizes(config.model, "model", data)
    optimizers = {MAIN: config.optimizer} | {name: phase.optimizer for name, phase in config.phases.items()}
    for name, settings in optimizers.items():
        values |= settle_ns_dtype(settings, config_key(name, "optimizer"), config.hardware.precision, device.torch)
    if data.val is None and config.eval.metric == "val/loss":
        metric = values["eval.metric"] = f"{data.validations[0].prefix()}loss" if data.validations else "train/loss"
        notes.append(f"there is no {'data.val' if data.validations else 'validation data'}, so eval.metric is {metric}")
    return config.with_values(values)


def _with_sizes(node: Mapping[str, Any], key: str, data: Data) -> dict[str, Any]:
    return filled(node, key, lambda name: data.size(name) if name in _DATA_SIZES else None)


def _learner(config: Config, given: nn.Module | None, data: Data, ranks: Ranks, device: Device) -> Learner:
    task_node = _with_sizes(config.task, "task", data)
    seed_all(config.seed)  # as torch.manual_seed(seed) would, just before the model is made
    with ranks.first_goes_first():
        model = _model(config) if given is None else getattr(given, "_orig_mod", given)
        task = _task(task_node)
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model is a {type(model).__name__}; it must be a torch.nn.Module.")
    return Learner(model, task, device, config.hardware.sync_batchnorm and ranks.size > 1)


def _model(config: Config) -> Any:
    if not is_ours(config.model):
        return instantiate(config.model, "model")
    for name in required(locate(config.model, "model")):
        if name in _DATA_SIZES and config.model.get(name) is None:
            raise misfit(config, f"it needs model.{name}, which this data does not give")
    try:
        return instantiate(config.model, "model")
    except (ValueError, TypeError) as error:
        raise UsageError(f"model={config.choices['model']}: {error}") from None


def _task(node: Mapping[str, Any]) -> Any:
    """A function of (model, batch) or (model, batch, context) is the task. Any other target makes one."""
    target = locate(node, "task")
    is_the_task = not isinstance(target, type) and sum(name not in node for name in required(target)) in (2, 3)
    task = instantiate({"_partial_": is_the_task, **node}, "task")
    if not callable(task):
        raise UsageError(f"task._target_={node['_target_']} must give something callable as task(model, batch).")
    return task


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
