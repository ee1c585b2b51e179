"""From a config to the objects of a run, at the point where it starts: new, from saved weights, or resumed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.checkpoint.resume import Resumption
from trainer.checkpoint.state import revived
from trainer.checkpoint.weights import load_weights, read_weights
from trainer.config.instantiate import filled, instantiate, is_ours, locate, required
from trainer.config.plan import Plan, plan_batch, plan_phase, plan_run
from trainer.config.schema import Config, Rule, Scheduler
from trainer.data.base import BatchedDataset
from trainer.data.seeding import seed_all
from trainer.engine import checks
from trainer.engine.data import Data
from trainer.engine.ema import Ema
from trainer.engine.evaluate import Evaluator
from trainer.engine.hooks import Hooks
from trainer.engine.learner import Learner
from trainer.engine.optimizer import build_groups, build_optimizer, first_matches, settle_ns_dtype
from trainer.engine.phase import MAIN, Phase, config_key, share_out, train_only
from trainer.engine.probe import Probe, misfit, probe
from trainer.engine.run import Progress, Run
from trainer.engine.schedule import Schedule
from trainer.engine.update import Updater
from trainer.errors import UsageError
from trainer.hardware.device import Device
from trainer.hardware.parallel import parallelise
from trainer.hardware.ranks import Ranks
from trainer.optim.groups import as_saved
from trainer.optim.muon import MuonBase

_DATA_SIZES = ("vocab_size", "block_size", "num_classes", "in_channels", "image_size", "in_features", "out_features")
_CONSTANT = {"_target_": "trainer.schedules.noop", "interval": "step"}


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
    phases = _phases(config, plan, learner, seen, data, ranks, resumed, notes)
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
    for name, settings in {MAIN: config, **config.phases}.items():
        key = config_key(name, "optimizer")
        values |= settle_ns_dtype(settings.optimizer, key, config.hardware.precision, device.torch)  # type: ignore[attr-defined]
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


def _phases(
    config: Config,
    plan: Plan,
    learner: Learner,
    seen: Probe,
    data: Data,
    ranks: Ranks,
    resumed: Resumption | None,
    notes: list[str],
) -> list[Phase]:
    """Each is built while only its own parameters require gradients."""
    names = {p: aliases for p, aliases in learner.parameter_names().items() if p.requires_grad}
    rule_of = first_matches(config.param_groups.rules, names)
    frozen = [p for p, rule in rule_of.items() if rule.frozen]
    trained = {p: aliases for p, aliases in names.items() if p not in rule_of or not rule_of[p].frozen}
    shares = share_out(config, trained)
    module: Any = learner
    if config.hardware.compile:
        # Shapes that turn dynamic along the way would give a resumed run other kernels.
        module = torch.compile(learner, dynamic=False if isinstance(data.splits.train, BatchedDataset) else None)
    count = ranks.from_first(seen.count_per_sample) * plan.batch.effective

    phases = []
    for name, parameters in shares.items():
        # The rules that decide on no parameter, or freeze some, are `main`'s to check and to apply.
        train_only([*parameters, *(frozen if name == MAIN else [])], list(names))
        rules = [rule for rule in config.param_groups.rules if _concerns(rule, name, parameters, rule_of)]
        settings: Any = config if name == MAIN else config.phases[name]
        own_plan = plan if name == MAIN else plan_phase(config, plan, settings)
        key, lr = config_key(name, "optimizer"), own_plan.peak_lr
        groups = build_groups(settings.optimizer, key, config.param_groups.no_decay, rules, learner, lr)
        if (
            resumed
            and name == MAIN
            and (kept := as_saved(groups, resumed.state["optimizer"]["param_groups"])) is not groups
        ):
            groups = kept
            notes.append("the parameters stay in the optimizer's groups that this run began with")
        optimizer = build_optimizer(settings.optimizer, key, _label(config, name, "optimizer"), groups, lr)
        if isinstance(optimizer, MuonBase) and ranks.size > 1:
            optimizer.distribute()
        if isinstance(optimizer, MuonBase) and config.hardware.compile and learner.device.torch.type == "cuda":
            optimizer.compile()
        scheduler, label = settings.scheduler or Scheduler.model_validate(_CONSTANT), _label(config, name, "scheduler")
        schedule = Schedule(scheduler, config_key(name, "scheduler"), label, own_plan, optimizer, config.eval.mode)
        updater = Updater(config, learner, parallelise(module, config.hardware, ranks), optimizer, ranks, count)
        when = () if name == MAIN else (settings.start_step, settings.every)
        phases.append(Phase(name, own_plan, parameters, optimizer, schedule, updater, *when))
    train_only(list(trained), list(names))
    return phases


def _concerns(rule: Rule, phase: str, parameters: list[Tensor], rule_of: Mapping[Tensor, Rule]) -> bool:
    if rule.frozen or not any(rule is other for other in rule_of.values()):
        return phase == MAIN
    return any(rule_of.get(p) is rule for p in parameters)


def _label(config: Config, phase: str, part: str) -> str:
    return f"{part}={config.choices[part]}" if phase == MAIN else config_key(phase, part)


def _progress(resumed: Resumption) -> Progress:
    progress = Progress(**resumed.state["progress"] | {"best": resumed.best})
    if resumed.was_finished or not resumed.in_place:  # whoever resumes a finished run wants it to go on
        progress.ended_by = None
    if not resumed.in_place:
        progress.evaluated_step = progress.step
    if resumed.best is None:
        progress.evaluations_since_best = 0
    return progress
