"""Shares the parameters out among a run's phases, and builds each one's optimizer, schedule and wrapper."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from trainer.checkpoint.resume import Resumption
from trainer.config.plan import Plan, plan_phase, shard_size
from trainer.config.schema import Config, Rule, Scheduler
from trainer.engine.data import Data
from trainer.engine.learner import Learner
from trainer.engine.optimizer import build_groups, build_optimizer, first_matches
from trainer.engine.phase import MAIN, Phase, config_key, train_only
from trainer.engine.probe import Probe
from trainer.engine.schedule import Schedule
from trainer.engine.update import Updater
from trainer.errors import UsageError, suggest
from trainer.hardware.parallel import Parallel
from trainer.optim.groups import as_saved
from trainer.optim.muon import MuonBase
from trainer.optim.shards import is_right_on_shards

_CONSTANT = {"_target_": "trainer.schedules.noop", "interval": "step"}


def build_phases(
    config: Config,
    plan: Plan,
    learner: Learner,
    module: nn.Module | None,
    data: Data,
    seen: Probe,
    resumed: Resumption | None,
    notes: list[str],
) -> list[Phase]:
    """A phase is built while only its parameters require gradients.

    `module` is the learner, perhaps compiled, or None if it will never be run.
    """
    layout, ranks = learner.layout, learner.layout.ranks
    names = {p: aliases for p, aliases in learner.parameter_names().items() if p.requires_grad}
    rule_of = first_matches(config.param_groups.rules, names)
    frozen = {p for p, rule in rule_of.items() if rule.frozen}
    trained = {p: aliases for p, aliases in names.items() if p not in frozen}
    count = ranks.from_first(seen.count_per_sample) * plan.batch.effective

    phases = []
    for name, parameters in _share_out(config, trained).items():
        settings: Any = config if name == MAIN else config.phases[name]
        own_plan = plan if name == MAIN else plan_phase(config, plan, settings)
        key, lr = config_key(name, "optimizer"), own_plan.peak_lr

        train_only([*parameters, *(frozen if name == MAIN else ())], list(names))
        rules = [rule for rule in config.param_groups.rules if _concerns(rule, name, parameters, rule_of)]
        groups = fresh = build_groups(settings.optimizer, key, config.param_groups.no_decay, rules, learner, lr)
        if resumed and name == MAIN:
            groups = as_saved(groups, resumed.state["optimizer"]["param_groups"])
        if groups is not fresh:
            notes.append("the parameters stay in the optimizer's groups that this run began with")
        optimizer = build_optimizer(settings.optimizer, key, _label(config, name, "optimizer"), groups, lr)
        if isinstance(optimizer, MuonBase) and ranks.size > 1 and layout.shards == 1:
            optimizer.distribute()
        if shard_size(config, ranks.size) > 1 and not (
            is_right_on_shards(optimizer) or config.hardware.trust_optimizer
        ):
            raise UsageError(
                f"{_label(config, name, 'optimizer')}: {type(optimizer).__name__} is not known to be right on shards. "
                "One that needs a whole tensor at once, for a norm or a product, may go wrong in silence. Choose "
                "another, or set hardware.trust_optimizer=true if it works element by element or is made for DTensors."
            )
        if isinstance(optimizer, MuonBase) and config.hardware.compile and learner.device.torch.type == "cuda":
            optimizer.compile()

        scheduler, label = settings.scheduler or Scheduler.model_validate(_CONSTANT), _label(config, name, "scheduler")
        schedule = Schedule(scheduler, config_key(name, "scheduler"), label, own_plan, optimizer, config.eval.mode)
        parallel = Parallel(learner, ranks) if module is None else layout.parallel(module, config.hardware)
        updater = Updater(config, learner, parallel, optimizer, data.example, count)
        when = () if name == MAIN else (settings.start_step, settings.every)
        phases.append(Phase(name, own_plan, parameters, optimizer, schedule, updater, *when))
    train_only(list(trained), list(names))
    return phases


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
