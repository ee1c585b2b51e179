"""A phase: one optimizer with its parameters and schedule. Every run has `main`; a GAN has one more."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from trainer.engine.context import MAIN
from trainer.engine.schedule import Schedule
from trainer.engine.update import Update, Updater
from trainer.errors import RunError
from trainer.optim._base import BaseOptimizer
from trainer.plan.run import Plan
from trainer.storage.shards import materialize_all
from trainer.storage.snapshot import lacks_anything, revived

_MAX_SKIPPED_IN_A_ROW = 50


@dataclass
class UpdateCounts:
    updates: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0


class Carried(NamedTuple):
    """How the settings of one parameter group follow from those of a base run."""

    factors: dict[str, float]  # on the config's values, by setting
    reason: str


@dataclass
class Phase:
    """One optimizer, the parameters that it alone trains, and when it runs. Its schedule counts its own updates."""

    name: str
    plan: Plan
    parameters: list[Tensor]
    optimizer: Optimizer
    schedule: Schedule
    updater: Updater
    start_step: int = 0
    every: int = 1
    starts: Mapping[Tensor, int] = field(default_factory=dict)  # the parameters that are frozen up to a step
    with_own_decay: Collection[Tensor] = ()
    carried: Mapping[str, Carried] = field(default_factory=dict)  # by group
    counts: UpdateCounts = field(default_factory=UpdateCounts)

    def is_due(self, step: int) -> bool:
        """`step` is the number of updates that the run has done."""
        return step >= self.start_step and (step - self.start_step) % self.every == 0

    def parameters_at(self, step: int) -> list[Tensor]:
        return [p for p in self.parameters if self.starts.get(p, 0) <= step]

    @contextlib.contextmanager
    def only_started_groups(self, step: int) -> Iterator[None]:
        """An optimizer may count its steps by group, and would take a group that joins late for an old one."""
        groups, before = self.optimizer.param_groups, list(self.optimizer.param_groups)
        if self.starts and not isinstance(self.optimizer, BaseOptimizer):
            groups[:] = [group for group in before if any(self.starts.get(p, 0) <= step for p in group["params"])]
        try:
            yield
        finally:
            groups[:] = before

    def label(self, kind: str, *parts: str) -> str:
        """The name under which a value of this phase is logged, as in `lr/critic/decay`. `main` goes unnamed."""
        return "/".join([kind, *parts] if self.name == MAIN else [kind, self.name, *parts])

    def learning_rates(self) -> dict[str, float]:
        """Returns the phase's learning rate for its next update, and each group's."""
        groups = zip(group_names(self.optimizer), self.optimizer.param_groups, strict=True)
        return {self.label("lr"): self.schedule.lr(), **{self.label("lr", n): float(g["lr"]) for n, g in groups}}

    def moving_parameters(self, step: float = math.inf) -> list[Tensor]:
        """Its parameters, less those that start after `step`, and those whose learning rate is zero throughout."""
        groups = self.optimizer.param_groups
        moving = (p for group in groups if group.get("initial_lr", group["lr"]) for p in group["params"])
        return [p for p in moving if self.starts.get(p, 0) <= step]

    def count_update(self, update: Update) -> None:
        """Counts an update, and fails a run that only skips."""
        counts = self.counts
        counts.updates += not update.skipped
        counts.skipped += bool(update.skipped)
        counts.skipped_in_a_row = counts.skipped_in_a_row + 1 if update.skipped else 0
        if counts.skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
            whose = "" if self.name == MAIN else f" in phases.{self.name}"
            raise RunError(
                f"{_MAX_SKIPPED_IN_A_ROW} updates in a row were skipped{whose}, the last because {update.skipped}. "
                + (
                    "Lower the learning rate, or resume without train.skip_spikes."
                    if update.is_spike
                    else "Check the targets; in fp16, lower the learning rate or hardware.loss_scale, or use bf16."
                )
            )

    def state_dict(self) -> dict[str, Any]:
        scale = self.updater.loss_scale
        return {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.schedule.state_dict(),
            "loss_scale": scale and dataclasses.asdict(scale),
            "spikes": list(self.updater.spikes.window) if self.updater.spikes else [],
            "tally": dataclasses.asdict(self.counts),
        }

    def load_state_dict(self, state: Mapping[str, Any], changed_settings: Callable[[str], list[str]]) -> None:
        # Loading brings back the saved settings, over those that were typed since.
        keys = changed_settings(config_key(self.name, "optimizer")) + (["initial_lr"] if self.schedule.is_curve else [])
        keys += ["weight_decay", "eps"] if self.plan.base else []  # they follow the length
        typed = [{key: group[key] for key in keys if key in group} for group in self.optimizer.param_groups]
        self.optimizer.load_state_dict(_materialized(state["optimizer"], self.optimizer))
        for group, settings in zip(self.optimizer.param_groups, typed, strict=True):
            group.update(settings)
        self.schedule.load_state_dict(revived(state["scheduler"]))
        scale, saved = self.updater.loss_scale, state["loss_scale"]
        if scale and saved and scale.dynamic and saved["dynamic"]:
            scale.value, scale.good_updates = saved["value"], saved["good_updates"]
        if self.updater.spikes:
            self.updater.spikes.window.extend(state["spikes"])
        self.counts = UpdateCounts(**state["tally"])


def _materialized(saved: Mapping[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer's saved state, with each tensor laid out as its parameter is here."""
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    owners = dict(zip(numbers, (p for group in optimizer.param_groups for p in group["params"]), strict=False))
    states, fresh = saved["state"].items(), optimizer.state_dict()
    # Of a state that was not saved whole, the optimizer makes a new one.
    whole = {n: materialize_all(revived(state), owners.get(n)) for n, state in states if not lacks_anything(state)}
    return {"state": whole, **{key: revived(saved[key], fresh.get(key)) for key in saved.keys() - {"state"}}}


def config_key(phase: str, part: str) -> str:
    return part if phase == MAIN else f"phases.{phase}.{part}"


def group_names(optimizer: Optimizer) -> list[str]:
    return [group.get("name", f"group_{index}") for index, group in enumerate(optimizer.param_groups)]


def train_only(parameters: Sequence[Tensor], trained: Sequence[Tensor]) -> None:
    """Of the `trained` parameters, only `parameters` get gradients from now on."""
    own = set(parameters)
    for p in trained:
        p.requires_grad = p in own
