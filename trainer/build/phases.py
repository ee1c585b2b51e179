"""Shares the parameters out among a run's phases, and builds each one's optimizer, schedule and updater."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor

from trainer.build.carry import absolute_lr_key, carry_groups
from trainer.build.optimizer import build_groups, build_optimizer, first_matches, scaling_rule
from trainer.build.scheduler import build_schedule
from trainer.build.speed import choose_graph
from trainer.build.widths import Pair
from trainer.config.layers import WARMUP_LENGTHS
from trainer.config.schema import Config, Rule, Scheduler
from trainer.engine.context import MAIN
from trainer.engine.cuda_graph import GraphUpdater
from trainer.engine.learner import Learner
from trainer.engine.objective import Objective, SumOverSamples
from trainer.engine.phase import Phase, config_key, train_only
from trainer.engine.requires_grad import RequiresGrad
from trainer.engine.schedule import Schedule
from trainer.engine.spikes import Spikes
from trainer.engine.state import TrainState
from trainer.engine.update import Updater
from trainer.engine.whole_batch import OverWholeBatch
from trainer.errors import UsageError, suggest
from trainer.loading.data import Data
from trainer.parallel.loss_scale import LossScale
from trainer.parallel.strategy import Strategy
from trainer.plan.run import Plan, given_lr, plan_phase
from trainer.start.resume import Resume
from trainer.storage import migrate

CONSTANT_SCHEDULER = {"_target_": "trainer.schedules.noop", "interval": "step"}
_TRIAL_UPDATES = 2


def build_phases(state: TrainState, pairs: Mapping[Tensor, Pair], resumed: Resume | None) -> list[Phase]:
    """A phase is built while only its parameters require gradients."""
    config, plan, strategy, data, learner = state.config, state.plan, state.strategy, state.data, state.learner
    hardware, device = config.hardware, strategy.device
    names = {p: aliases for p, aliases in learner.parameter_names().items() if p.requires_grad}
    rule_of = first_matches(config.param_groups.rules, names)
    frozen = {p for p, rule in rule_of.items() if rule.frozen}
    trained = {p: aliases for p, aliases in names.items() if p not in frozen}
    expected_count = state.trial.count_per_sample * plan.batch.effective
    all_names = learner.parameter_names()
    untrained = [p for p in all_names if p not in trained]

    make_updater: Any = Updater
    if choose_graph(state):
        is_required = hardware.cuda_graph is True
        make_updater = partial(
            GraphUpdater, learner=learner, is_required=is_required, step_needs_host=config.log.diagnostics
        )
    phases = []
    for name, parameters in _share_out(config, trained).items():
        settings: Any = config if name == MAIN else config.phases[name]
        key, label = config_key(name, "optimizer"), _label(config, name, "optimizer")
        own_plan = plan if name == MAIN else plan_phase(config, plan, settings, scaling_rule(settings.optimizer, key))

        train_only([*parameters, *(frozen if name == MAIN else ())], list(names))
        rules = [rule for rule in config.param_groups.rules if _concerns(rule, name, parameters, rule_of)]
        base_lr = given_lr(config, settings.optimizer, plan.batch.effective)[0]
        fresh, own_decay = build_groups(settings.optimizer, key, config.param_groups.no_decay, rules, learner, base_lr)
        fresh, carried = carry_groups(fresh, pairs, rule_of, settings.optimizer, key, own_plan)
        groups = fresh
        if resumed and name == MAIN:
            groups = migrate.param_groups(groups, resumed.state["optimizer"]["param_groups"])
        if groups is not fresh:
            state.notes.append("the parameters stay in the optimizer's groups that this run began with")
        optimizer = build_optimizer(settings.optimizer, key, label, groups, own_plan.peak_lr)
        strategy.prepare_optimizer(optimizer, label)

        scheduler, label = (
            settings.scheduler or Scheduler.model_validate(CONSTANT_SCHEDULER),
            _label(config, name, "scheduler"),
        )
        if any(one.factors["lr"] != 1 for one in carried.values()) and (rate := absolute_lr_key(scheduler.node)):
            raise UsageError(
                f"{label}: its {rate} would override the learning rates that are transferred to each group. Leave it "
                "out, or use one of our schedules, as in scheduler=cosine scheduler.final_lr=1e-5."
            )
        schedule = _schedule(state, scheduler, config_key(name, "scheduler"), label, own_plan, optimizer)
        strategy.add_phase(name, learner)
        updater = make_updater(
            phase=name,
            objective=_objective(config, learner, strategy, data, RequiresGrad(all_names, parameters, untrained)),
            strategy=strategy,
            optimizer=optimizer,
            names={p: names[p][0] for p in parameters},
            buffers=learner.saved_buffers,
            clip_grad_norm=config.train.clip_grad_norm,
            loss_scale=LossScale.of(hardware.loss_scale) if device.precision == "fp16" else None,
            spikes=Spikes(config.train.skip_spikes) if config.train.skip_spikes else None,
            expected_count=expected_count,
        )
        start, every = (0, 1) if name == MAIN else (settings.start_step, settings.every)
        starts = {p: rule_of[p].start_step for p in parameters if p in rule_of and rule_of[p].start_step}
        phase = Phase(
            name, own_plan, parameters, optimizer, schedule, updater, start, every, starts, own_decay, carried
        )
        if not phase.parameters_at(start):
            raise UsageError(
                f"The start_step of param_groups.rules leaves {key} nothing to train at step {start}. Narrow the rule."
            )
        phases.append(phase)
    train_only(list(trained), list(names))
    return phases


def _schedule(state: TrainState, scheduler: Scheduler, key: str, label: str, plan: Plan, optimizer: Any) -> Schedule:
    """A run that only tries things out gives up a warm-up that does not fit into it."""
    config = state.config
    try:
        return build_schedule(scheduler, key, label, plan, optimizer, config.eval.mode)
    except UsageError:
        is_trial = config.train.debug or state.plan.max_steps <= _TRIAL_UPDATES
        if not (is_trial and any(map(scheduler.node.get, WARMUP_LENGTHS))):
            raise
    without = scheduler.model_copy(update=dict.fromkeys(scheduler.node.keys() & WARMUP_LENGTHS))
    state.notes.append("the warm-up does not fit into so short a run, so the schedule's default is used")
    return build_schedule(without, key, label, plan, optimizer, config.eval.mode)


def _objective(config: Config, learner: Learner, strategy: Strategy, data: Data, flags: RequiresGrad) -> Objective:
    if not learner.is_whole_batch:
        return SumOverSamples(learner, strategy, data.example, flags)
    objective = OverWholeBatch(learner, strategy, data.example, flags)
    objective.may_be_redone = config.train.batch_size == "auto"
    return objective


def _share_out(config: Config, names: Mapping[Tensor, list[str]]) -> dict[str, list[Tensor]]:
    """The parameters of each phase, `main` first. `names` has the trainable parameters."""
    owners = dict.fromkeys(names, MAIN)
    for phase, settings in config.phases.items():
        for pattern in [settings.match] if isinstance(settings.match, str) else settings.match:
            matched = [p for p, aliases in names.items() if any(fnmatchcase(name, pattern) for name in aliases)]
            if not matched:
                known = [name for aliases in names.values() for name in aliases]
                parts = {f"{name[:end]}.*" for name in known for end, letter in enumerate(name) if letter == "."}
                hint = suggest(pattern, parts) or f" The names begin: {', '.join(known[:5])}."
                raise UsageError(f"phases.{phase}.match={pattern} matches no parameter that is trained.{hint}")
            for p in matched:
                if owners[p] not in (MAIN, phase):
                    raise UsageError(
                        f"phases.{owners[p]} and phases.{phase} both match {names[p][0]}. Narrow one of the two."
                    )
                owners[p] = phase
    shares = {phase: [p for p in names if owners[p] == phase] for phase in (MAIN, *config.phases)}
    if config.phases and not shares[MAIN]:
        raise UsageError("The phases take every parameter, and leave none to the main optimizer. Narrow their match.")
    return shares


def _concerns(rule: Rule, phase: str, parameters: list[Tensor], rule_of: Mapping[Tensor, Rule]) -> bool:
    """The rules that freeze parameters, or decide on none, are `main`'s to apply and to check."""
    if rule.frozen or not any(rule is other for other in rule_of.values()):
        return phase == MAIN
    return any(rule_of.get(p) is rule for p in parameters)


def _label(config: Config, phase: str, part: str) -> str:
    return f"{part}={config.choices[part]}" if phase == MAIN else config_key(phase, part)
