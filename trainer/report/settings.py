"""Groups the runs that differ only by seed, and names each group by the keys that set it apart."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from trainer.config.layers import GROUPS
from trainer.report import intervals
from trainer.report.files import number
from trainer.report.identity import deciding_configs, makes_a_setting, under
from trainer.report.runs import Run
from trainer.report.text import config_value, shorten
from trainer.report.trials import Purpose

_Item = TypeVar("_Item")

RATE_KEYS = ("optimizer.lr", "optimizer.blr")
LENGTH_KEYS = ("train.max_steps", "train.max_epochs", "train.max_tokens")
# Equal configs can still be other experiments: the data's file changed, or the model's code.
_SUMMARY_FACTS = ("data_fingerprint", "parameters", "effective_batch_size")
# Null here only says that the other key of the pair is in use.
_ALTERNATIVES = (*RATE_KEYS, *LENGTH_KEYS)
_NAMED_BY_OPTION = ("choices.optimizer", "choices.scheduler", "choices.model", "model.given")
_ALWAYS_NAMED = (*_NAMED_BY_OPTION, *RATE_KEYS)


@dataclass(eq=False)
class Setting:
    """The runs that differ only by seed, with their mean result."""

    config: dict[str, Any]  # empty when its runs left no config
    runs: list[Run]
    label: str = ""
    shown: dict[str, Any] = field(default_factory=dict)  # its values of the keys that differ
    candidate: str = ""  # the name of what it is a try of

    @cached_property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished" and not math.isnan(run.value)]

    @cached_property
    def counted(self) -> list[Run]:
        """Returns the runs behind the mean: the finished ones, else those under way."""
        return self.finished or [run for run in self.runs if not run.failed and not math.isnan(run.value)]

    @cached_property
    def seeds(self) -> dict[str, float]:
        """Returns one value for each seed. Copies are averaged, since they are no independent evidence."""
        copies = group_by(self.counted, lambda run: run.seed)
        return {seed: intervals.mean([run.value for run in runs]) for seed, runs in copies.items()}

    @cached_property
    def lost_seeds(self) -> set[str]:
        """Returns the seeds that failed, unless a second try finished."""
        return {run.seed for run in self.runs if run.failed} - {run.seed for run in self.finished}

    @cached_property
    def mean(self) -> float:
        return intervals.mean(list(self.seeds.values()))

    @cached_property
    def margin(self) -> float:
        return intervals.margin(list(self.seeds.values()))

    @property
    def updates(self) -> float:
        return intervals.mean([run.updates for run in self.counted])

    @property
    def seconds(self) -> float:
        return intervals.mean([run.seconds for run in self.counted])

    @property
    def optimizer(self) -> str:
        return config_value(self.config.get("choices.optimizer") or "optimizer")

    @property
    def purpose(self) -> Purpose | None:
        return self.runs[0].purpose

    @property
    def length(self) -> Any:
        """Returns a value that is equal for settings that were meant to train equally long."""
        return self.purpose.length if self.purpose else tuple(map(self.config.get, LENGTH_KEYS))

    def fact(self, key: str) -> Any:
        """Returns `key` from the summary of the first run that has it."""
        return next((run.summary[key] for run in self.runs if run.summary.get(key) is not None), None)

    def final(self, key: str) -> list[float]:
        """Returns each seed's value of `key` in its summary, or nothing unless every finished run has one."""
        copies = group_by(self.finished, lambda run: run.seed).values()
        values = [intervals.mean([number(run.summary.get(key)) for run in runs]) for runs in copies]
        return [] if any(map(math.isnan, values)) else values

    def section(self, name: str) -> frozenset[tuple[str, Any]]:
        return _identity({key: value for key, value in self.config.items() if under(key, name)})


def group_by(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> dict[Any, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def display_key(key: str) -> str:
    return config_value(key.removeprefix("choices."))


def group_runs(runs: list[Run]) -> tuple[list[Setting], list[str]]:
    """Returns the settings, and the config keys that differ between them."""
    configs = deciding_configs([run for run in runs if run.config])
    settings = [
        setting
        for alike in group_by(configs, lambda run: (run.purpose, _identity(configs[run]))).values()
        for setting in _split_by_facts(configs[alike[0]], alike)
    ]
    keys = _differing_keys(settings)
    for setting in settings:
        setting.shown = {
            key: setting.config[key]
            for key in keys
            if key in setting.config and not (setting.config[key] is None and key in _ALTERNATIVES)
        }
    settings += _adopt([run for run in runs if not run.config], settings)
    keys = list(dict.fromkeys([*keys, *(key for setting in settings for key in setting.shown)]))
    label_settings(settings, keys)
    return settings, keys


def _identity(config: dict[str, Any]) -> frozenset[tuple[str, Any]]:
    return frozenset((key, value) for key, value in config.items() if value is not None)


def _split_by_facts(config: dict[str, Any], runs: list[Run]) -> list[Setting]:
    settings = [Setting(config, runs)]
    for key in _SUMMARY_FACTS:
        known = [run.summary[key] for run in runs if run.summary.get(key) is not None]
        if len(set(known)) > 1:
            facts = {run: run.summary.get(key) or known[0] for run in runs}
            settings = [
                Setting({**setting.config, key: value}, alike)
                for setting in settings
                for value, alike in group_by(setting.runs, facts.get).items()
            ]
    return settings


def _differing_keys(settings: list[Setting]) -> list[str]:
    """Returns the keys that differ, but for those that merely follow from the choice of another option."""
    typed = {key for setting in settings for run in setting.runs for key in run.overrides}
    differing = []
    for key in dict.fromkeys(key for setting in settings for key in setting.config):
        owners = [f"choices.{group}" for group in (key.partition(".")[0], "recipe", "experiment")]
        if key.startswith("choices.") or key in typed:
            owners = []
        values = defaultdict(set)
        for setting in settings:
            values[tuple(map(setting.config.get, owners))].add(setting.config.get(key))
        if any(len(distinct) > 1 for distinct in values.values()):
            differing.append(key)
    first = [key for key in _ALWAYS_NAMED if key in differing]
    return first + [key for key in differing if key not in first]


def _typed(run: Run) -> dict[str, Any]:
    """Returns the run's command-line overrides, under the keys that its config would have."""
    return {
        f"choices.{key}" if key in GROUPS else key: value if math.isnan(number(value)) else number(value)
        for key, value in run.overrides.items()
        if makes_a_setting(key)
    }


def _adopt(orphans: list[Run], settings: list[Setting]) -> list[Setting]:
    """Put each run without a config with the runs that were typed alike; the rest make new settings."""
    homes = defaultdict(list)
    for setting in settings:
        for run in setting.runs:
            homes[_identity(_typed(run))].append((run.folder.parent, setting))
    strays = []
    for run in orphans:
        alike = homes.get(_identity(_typed(run)), []) if run.overrides else []
        if fingerprint := run.summary.get("data_fingerprint"):
            alike = [home for home in alike if home[1].fact("data_fingerprint") in (None, fingerprint)]
        matches = {setting for sweep, setting in alike if sweep == run.folder.parent}
        matches = matches or {setting for _, setting in alike}
        matches = {setting for setting in matches if setting.purpose == run.purpose}
        if len(matches) == 1:
            matches.pop().runs.append(run)
        else:
            strays.append(run)
    if not strays:
        return []
    everyone = [_typed(run) for run in (*orphans, *(setting.runs[0] for setting in settings)) if run.overrides]
    new = []
    for runs in group_by(strays, lambda run: (run.purpose, _identity(_typed(run))) if run.overrides else run).values():
        typed = _typed(runs[0])
        apart = [key for key in typed if any(other.get(key) != typed[key] for other in everyone)]
        new.append(Setting({}, runs, shown={key: typed[key] for key in apart}))
    return new


def label_settings(settings: list[Setting], keys: list[str]) -> None:
    """Gives each setting a label of its own, from its shown values."""
    endings = Counter(map(_ending, keys))
    shares = Counter(item for setting in settings for item in setting.shown.items())

    def label(setting: Setting, exact: bool) -> str:
        words = []
        for key, value in setting.shown.items():
            if not exact and key not in _ALWAYS_NAMED and shares[key, value] > 0.8 * len(settings):
                continue  # Only the few that depart from the usual value say so.
            ending = _ending(key)
            text = config_value(value, 15) if exact else shorten(config_value(value), 40)
            name = display_key(ending if endings[ending] == 1 else key)
            words.append(text if key in _NAMED_BY_OPTION else f"{name}={text}")
        return " ".join(words) or (setting.optimizer if setting.config else setting.runs[0].name)

    def clashing() -> list[Setting]:
        uses = Counter(setting.label for setting in settings)
        return [setting for setting in settings if uses[setting.label] > 1]

    for setting in settings:
        setting.label = label(setting, exact=False)
    for setting in clashing():
        setting.label = label(setting, exact=True)
    for setting in clashing():
        setting.label += f" ({setting.runs[0].name})"


def _ending(key: str) -> str:
    """The last part of a key. A size of the base must not read as the run's own."""
    name = key.rpartition(".")[2]
    return f"base.{name}" if key.startswith("lr_scaling.base.") else name
