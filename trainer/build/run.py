"""From a config to the objects of a run, at the point where it starts: new, from saved weights, or resumed."""

import functools
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from trainer.build import checks, pretrained, same_run, speed
from trainer.build.branch import resumed_origin
from trainer.build.carry import with_default_base
from trainer.build.evaluator import build_evaluator, check_eval_metric
from trainer.build.learner import build_learner
from trainer.build.model import is_on_meta
from trainer.build.optimizer import settle_ns_dtype
from trainer.build.packing import choose_packing
from trainer.build.phases import build_phases
from trainer.build.ramps import build_ramps
from trainer.config.instantiate import instantiate, locate
from trainer.config.schema import Config
from trainer.engine.averaging import Ema
from trainer.engine.context import MAIN
from trainer.engine.frozen_parts import FrozenParts
from trainer.engine.hooks import EVENTS, Hooks
from trainer.engine.learner import Learner
from trainer.engine.phase import config_key
from trainer.engine.requires_grad import RequiresGrad
from trainer.engine.state import Progress, TrainState
from trainer.errors import UsageError
from trainer.loading.data import Data
from trainer.loading.seeding import derive, seed_all
from trainer.parallel.device import Device
from trainer.parallel.strategy import Strategy
from trainer.plan.origin import Origin
from trainer.plan.run import Plan, plan_batch, plan_run
from trainer.storage.download import local_copy
from trainer.storage.reopen import Resumption, best_is_reset
from trainer.storage.resume import Start
from trainer.storage.weights import load_weights, read_weights


def build(start: Start, given: Mapping[str, Any], strategy: Strategy, resumed: Resumption | None) -> TrainState:
    """`given` has the objects that were passed to `trainer.fit`. All ranks call this, and it writes nothing."""
    ranks, device, notes = strategy.ranks, strategy.device, list[str]()
    config = start.config if start.stated is None else pretrained.with_models_normalisation(start.config, start.stated)
    # What `hardware.compile=auto` came to holds for the rest of the run, on that kind of device.
    keeps_compile = resumed and "hardware.compile" not in resumed.changes.values
    chosen_on = resumed.state["progress"].get("compile_chosen_on") if resumed and keeps_compile else None
    if chosen_on not in (None, device.torch.type):
        config = config.with_values({"hardware.compile": "auto"})
    initial = None
    if not resumed and config.train.init_from is not None:
        with ranks.rank_zero_first():
            initial = _read_initial(config.train.init_from)
    data = Data(config, given, ranks, device)
    if initial is not None:
        saved, names = initial[1], ("alphabet", *(("class_names", "mean", "std") if config.eval.only else ()))
        pretrained.check_same_meaning(saved.get("inference") or {}, data.splits.inference, "train.init_from", names)
        if "format_version" in saved and not data.has_training_set_of(saved["fingerprints"]):
            pretrained.check_same_split(saved["config"]["data"], config.data, "train.init_from")
    plan, has_other_data = _plan(config, data, strategy.world_size, resumed)
    config = _settled(config, plan, data, device, notes)
    config = config if start.stated is None else with_default_base(_pinned(config, data, strategy))
    load_first_weights = None if initial is None else functools.partial(_load_model, *initial)
    learner, preflight, frozen_parts, _ = built = build_learner(
        config, given, data, strategy, load_first_weights, notes
    )
    if resumed and not is_on_meta(learner):
        saved, source = resumed.state, str(resumed.path)
        load_weights(learner.model, saved["model"], source)
        load_weights(learner.task_module, saved["task"], source, absent=frozen_parts.left_out_of(saved, source))
    has_all_weights = (
        initial is not None and not is_on_meta(learner) and _start_from(learner, frozen_parts, *initial, notes)
    )
    if not is_on_meta(learner):
        choose_packing(config, learner, data, strategy, notes)
    time = speed.update_time(config, plan, learner, ranks.broadcast(preflight.flops_per_sample))
    replays = speed.choose_graph(config, plan, learner, strategy, time, notes)
    phases = build_phases(config, plan, built, strategy, data, resumed, notes, replays)
    trained_before = pretrained.pretrained_parameters(config, learner, has_all_weights)
    if start.stated is not None and not config.eval.only:
        checks.check_task_state(learner)
        pretrained.check_learning_rates(config, start.stated, learner, phases, trained_before)
    ranks.broadcast_tensors(learner.buffers())  # DDP and FSDP have done so for the parameters

    couples_samples = ranks.broadcast(preflight.couples_samples)
    if frozen := learner.keep_frozen_parts({p for phase in phases for p in phase.moving_parameters()}):
        notes.append(f"{len(frozen)} frozen norm layer(s) keep their statistics, the first being {frozen[0]}")
    if not config.eval.only:
        same_run.check_split(config, plan.batch, learner, couples_samples)
    depends_on = same_run.depends_on(config, plan.batch, learner, preflight)
    step = resumed.state["step"] if resumed else 0
    learner.keep_frozen_parts({p for phase in phases for p in phase.moving_parameters(step)})
    trained, decay = [p for p in learner.parameters() if p.requires_grad], config.train.ema_decay
    ema = None if decay is None else Ema(trained, learner.saved_buffers, decay, strategy)
    evaluator = build_evaluator(config, plan, learner, strategy, data, preflight)
    hooks = _hooks(config, learner, strategy)
    if not is_on_meta(learner):
        check_eval_metric(config, data, evaluator, preflight, hooks, phases)

    progress = _progress(resumed, evaluator.group_size, notes) if resumed else Progress()
    progress.compile_chosen_on = device.torch.type if config.hardware.compile == "auto" else chosen_on
    is_required = progress.compile_chosen_on is None
    is_compiled = speed.choose_compiling(config, plan, learner, phases, strategy, data, time, step, is_required, notes)
    config = config.with_values({"hardware.compile": is_compiled})
    state = TrainState(
        config=config,
        plan=plan,
        strategy=strategy,
        data=data,
        learner=learner,
        frozen_parts=frozen_parts,
        phases=phases,
        ema=ema,
        ema_model=strategy.ema_model(learner.model, ema) if ema and config.hooks and not is_on_meta(learner) else None,
        evaluator=evaluator,
        hooks=hooks,
        progress=replace(progress, origin=asdict(plan.origin)),
        flops_per_sample=preflight.flops_per_sample,
        activations_per_sample=preflight.activations_per_sample,
        evaluates_at_start=_evaluates_at_start(config, data, any(p.requires_grad for p in trained_before)),
        ramps=build_ramps(config, plan.max_steps, learner, phases, ema),
        depends_on=depends_on,
        notes=[
            *notes,
            *strategy.notes,
            *checks.cautions(config, plan, data, learner),
            *same_run.cautions(plan.batch, learner),
        ],
    )
    if resumed:
        state.restore(resumed, has_other_data)
    elif initial is not None and config.eval.only and has_all_weights:
        state.load_ema(initial[1])
    if not config.eval.only:
        checks.check_can_be_saved(state)
    return state


def _plan(config: Config, data: Data, world_size: int, resumed: Resumption | None) -> tuple[Plan, bool]:
    """Also returns whether a branch has other data."""
    batch, origin, has_other_data = plan_batch(config, world_size), Origin(), False
    if resumed:
        origin, has_other_data = resumed_origin(config, data, batch.effective, resumed)
        if found := resumed.found_batch_size(config):
            batch = batch.with_micro(found)
    plan = plan_run(config, batch, data.samples, data.tokens_per_sample, origin)
    checks.check_batch(plan, data)
    if resumed:
        resumed.check_length(plan.max_steps)
    return plan, has_other_data


def _evaluates_at_start(config: Config, data: Data, is_pretrained: bool) -> bool:
    if config.eval.at_start is True and not data.validations:
        raise UsageError("eval.at_start needs validation data, and this data has none. Add a validation set.")
    return bool(data.validations) and (is_pretrained if config.eval.at_start == "auto" else config.eval.at_start)


def _hooks(config: Config, learner: Learner, strategy: Strategy) -> Hooks:
    hooks = {}
    for name, node in config.hooks.items():
        seed_all(derive("hook", config.seed, name))
        hook = hooks[name] = instantiate(node, f"hooks.{name}")
        if not any(hasattr(hook, event) for event in EVENTS):
            raise UsageError(
                f"hooks.{name} is a {type(hook).__name__}, which has neither after_update(run) nor "
                "after_evaluation(run). Give it one of the two."
            )
        if hasattr(hook, "load_state_dict") and not hasattr(hook, "state_dict"):
            raise UsageError(f"hooks.{name} has load_state_dict(), but no state_dict() to save. Give it both.")
    names = learner.parameter_names()
    flags = RequiresGrad(names, [p for p in names if p.requires_grad], [p for p in names if not p.requires_grad])
    return Hooks(hooks, config.seed, strategy, flags)


def _settled(config: Config, plan: Plan, data: Data, device: Device, notes: list[str]) -> Config:
    """A config that gives this run again with no data at hand, on any ranks and any processor."""
    values: dict[str, Any] = {"train.effective_batch_size": plan.batch.effective}
    if (base := config.lr_scaling.base) and base.train.effective_batch_size is None:  # a branch may change the run's
        values["lr_scaling.base.train.effective_batch_size"] = plan.batch.effective
    if config.choices["model"] != "given":
        values["model"] = data.with_sizes(config.model, "model")
    optimizers = {MAIN: config.optimizer} | {name: phase.optimizer for name, phase in config.phases.items()}
    for name, settings in optimizers.items():
        values |= settle_ns_dtype(settings, config_key(name, "optimizer"), config.hardware.precision, device.torch)
    if data.val is None and config.eval.metric == "val/loss":
        metric = values["eval.metric"] = f"{data.validations[0].prefix()}loss" if data.validations else "train/loss"
        notes.append(f"there is no {'data.val' if data.validations else 'validation data'}, so eval.metric is {metric}")
    return config.with_values(values)


def _pinned(config: Config, data: Data, strategy: Strategy) -> Config:
    """A new run stores the sizes that its task takes from the data, and what its model's name stands for today."""
    if "_target_" in config.task:
        config = config.with_values({"task": data.with_sizes(config.task, "task")})
    pinned = getattr(locate(config.model, "model"), "pinned", None) if "_target_" in config.model else None
    if pinned is None:
        return config
    keys = strategy.ranks.broadcast(pinned(config.model) if strategy.ranks.rank == 0 else None)
    return config.with_values({"model": config.model | keys})


def _read_initial(source: str) -> tuple[Path, dict[str, Any]]:
    try:
        return read_weights(local_copy(source))
    except UsageError as error:
        raise UsageError(f"train.init_from: {error}") from None


def _load_model(path: Path, saved: Mapping[str, Any], model: nn.Module) -> None:
    load_weights(model, saved["model"], f"train.init_from={path}", same_model=False)


def _start_from(
    learner: Learner, frozen_parts: FrozenParts, path: Path, saved: Mapping[str, Any], notes: list[str]
) -> bool:
    """Loads the weights of `train.init_from`. Returns whether those of the task were among them."""
    _load_model(path, saved, learner.model)
    notes.append(f"weights from {path}")
    own, task = learner.task_module.state_dict(), saved.get("task") or {}
    absent = frozen_parts.keys_of(frozen_parts.unchanged()) - task.keys()  # a new run may have another teacher
    if own and task.keys() != own.keys() - absent:
        notes.append("the task's own weights are not in that file, and stay as the task has built them")
        return False
    load_weights(learner.task_module, task if own else {}, f"train.init_from={path}", False, absent)
    return True


def _progress(resumed: Resumption, eval_group_size: int | None, notes: list[str]) -> Progress:
    progress = Progress(**resumed.state["progress"] | {"best": resumed.best, "stretches": resumed.stretches})
    if progress.best and resumed.best_group_size != eval_group_size:
        progress.best = None
        notes.append(best_is_reset("the loss is now evaluated in groups of another size", resumed.best_step))
    if resumed.was_finished and progress.step not in progress.finished_at:
        progress.finished_at.append(progress.step)
    if resumed.was_finished or not resumed.in_place:  # whoever resumes a finished run wants it to go on
        progress.ended_by = None
    if not resumed.in_place:
        progress.evaluated_step, progress.finished_at = progress.step, []
    if progress.best is None:
        progress.evaluations_since_best = 0
    return progress
