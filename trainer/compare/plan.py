"""From a command to the candidates and their budget. It finds the mistakes before any run, and writes nothing."""

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import pydantic
from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig, OmegaConf

from trainer.compare.candidate import Candidate, key_of
from trainer.compare.ladder import Compose, carried_to, planned
from trainer.config.adopt import adopt
from trainer.config.compose import Composer
from trainer.config.hydra_bridge import as_hydra_config, grid
from trainer.config.layers import Request, flatten, leaves, merge
from trainer.config.overrides import parse_lines
from trainer.config.schema import Config
from trainer.config.secrets import redact
from trainer.errors import UsageError, suggest
from trainer.launch.sweep import MAX_JOBS, count_grid
from trainer.plan.run import given_lr, plan_batch
from trainer.report.text import counted, listed
from trainer.report.trials import ForecastRun, read_trials
from trainer.start.decide import preview
from trainer.storage import migrate


class _Settings(pydantic.BaseModel, extra="forbid", strict=True):
    tune: list[str]
    seeds: pydantic.PositiveInt
    lengths: list[Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]]
    max_runs: Annotated[int, pydantic.Field(gt=0, le=MAX_JOBS)]
    ladder: list[str]
    forecast: str | None
    over: str | None
    allow_unequal_data: bool


@dataclass(frozen=True)
class ComparisonPlan:
    """What a comparison will run, as far as that is known before the tuning."""

    candidates: list[Candidate]
    tuning_seed: int
    fresh_seeds: range
    lengths: list[float]  # the run's own, 1, comes first
    tuning_runs: int  # the most that one candidate gets
    compose: Compose  # gives the config of any run's overrides
    repeats: list[str]  # the overrides of the key in `over`, or one empty text
    ladder: list[list[str]]  # as it was typed
    forecasts: dict[Candidate, ForecastRun]  # with the overrides that go over the tuned candidate's
    allow_unequal_data: bool

    @property
    def confirming_runs(self) -> int:
        """Returns how many runs one tuned candidate gets."""
        return len(self.fresh_seeds) * len(self.repeats) * (len(self.lengths) + len(self.ladder))

    def __str__(self) -> str:
        keys = dict.fromkeys(key for candidate in self.candidates for key in candidate.starts)
        most = sum(self.confirming_runs + (self.tuning_runs if c.starts else 0) for c in self.candidates)
        tuning = (
            f"up to {self.tuning_runs} runs to tune {listed(keys)} on seed {self.tuning_seed}, then " if keys else ""
        )
        seeds = f"{'seeds' if len(self.fresh_seeds) > 1 else 'seed'} {listed(map(str, self.fresh_seeds))}"
        lengths = f" at {len(self.lengths)} lengths" if len(self.lengths) > 1 else ""
        lengths += f", for {len(self.repeats)} values of {key_of(self.repeats[0])}" if self.repeats[0] else ""
        lengths += f", at {len(self.ladder) + 1} sizes" if self.ladder else ""
        return (
            f"Comparing {counted(len(self.candidates), 'candidate')} in at most {counted(most, 'run')}.\n"
            f"Each gets {tuning}{counted(self.confirming_runs, 'run')} on {seeds}{lengths}."
        )


def plan_comparison(hydra_config: DictConfig, loader: ConfigLoader, arguments: list[str]) -> ComparisonPlan:
    settings = _read_settings(hydra_config.hydra.sweeper)
    overrides = parse_lines(arguments, loader)
    swept = [override.get_key_element() for override in overrides if override.is_sweep_override()]
    _refuse_overlap([key.lstrip("+~") for key in swept], settings.tune)
    lengths = list(dict.fromkeys([1, *sorted(settings.lengths)]))
    over = [override for override in overrides if override.get_key_element().lstrip("+") == settings.over]
    if settings.over and not any(override.is_sweep_override() for override in over):
        raise UsageError(
            f"hydra.sweeper.over={settings.over} needs the values of that key, as in {settings.over}=0,1,2."
        )
    overrides, each_seed = [override for override in overrides if override not in over], count_grid(over[-1:])
    count, confirming = count_grid(overrides), settings.seeds * each_seed * (len(lengths) + len(settings.ladder))
    if (least := count * (confirming + bool(settings.tune))) > settings.max_runs:
        raise UsageError(
            f"hydra.sweeper.max_runs={settings.max_runs} is too few: {counted(count, 'candidate')} need at least "
            f"{least:,} runs, and tuning takes about 5 a key for each. Raise it, or compare fewer."
        )

    compose = cache(partial(_compose, hydra_config, loader))
    repeats = [line for (line,) in grid(over[-1:])] if over else [""]
    earlier = read_trials(Path(hydra_config.hydra.sweep.dir).expanduser())
    candidates = {}
    for lines in grid(overrides):
        name = " ".join(line for line in redact(lines) if line.partition("=")[0] in swept)
        if name in candidates:
            raise UsageError(f"The candidate {name} is given twice. List each value once.")
        lines += filter(None, repeats[:1])
        if earlier and name in earlier.configs:
            has_default_lr = compose(tuple(lines))[0].optimizer.uses_default_lr
            lines += [
                line for line in migrate.compared_defaults(earlier.configs[name]) if has_default_lr or "blr" not in line
            ]
        config, request = compose(tuple(lines))
        written = dict(flatten(redact(merge(request, strict=False).values)))
        candidates[name] = Candidate(name, lines, config, written, _starts(config, settings.tune, name))
    first, *_ = chosen = list(candidates.values())
    _check_together(chosen, settings.tune)
    if len(lengths) > 1:
        for candidate in chosen:
            _check_lengths(candidate, lengths, compose)
    _check_comparable(chosen, compose)
    forecasts = {c: run for c in chosen if (run := _add_ladder(c, settings, compose, loader))}
    seed = first.config.seed
    fresh = range(seed + 1, seed + 1 + settings.seeds)
    tuning_runs, ladder = settings.max_runs // count - confirming, [shlex.split(text) for text in settings.ladder]
    return ComparisonPlan(
        chosen, seed, fresh, lengths, tuning_runs, compose, repeats, ladder, forecasts, settings.allow_unequal_data
    )


def _add_ladder(
    candidate: Candidate, settings: _Settings, compose: Compose, loader: ConfigLoader
) -> ForecastRun | None:
    """Gives the candidate its rungs, each planned once to find mistakes now. Returns the run to forecast, if any."""
    if settings.forecast is not None and (len(settings.ladder) < 2 or candidate.config.eval.mode != "min"):
        raise UsageError("hydra.sweeper.forecast needs two or more rungs in hydra.sweeper.ladder, and a loss to fit.")
    if not settings.ladder:
        return None
    if candidate.config.optimizer.uses_default_lr and "optimizer.lr" not in candidate.starts:
        # A default would be carried from a base of its own on the first rung, and not on the others.
        rate = _starts(candidate.config, ["optimizer.lr"], candidate.name)
        candidate.lines = candidate.lines_with(rate)
        candidate.config = compose(tuple(candidate.lines))[0]

    def larger_run(key: str, text: str, smaller_flops: float) -> ForecastRun:
        try:
            words = carried_to(text, candidate, compose, loader)
            summary = planned(candidate.lines_with(candidate.starts, words), compose)
            if words in candidate.rungs or not summary.get("flops"):
                raise UsageError("it is given twice." if words in candidate.rungs else "its FLOPs cannot be counted.")
            if summary["flops"] < 0.9 * smaller_flops:  # a length is rounded to whole updates
                raise UsageError("it takes fewer FLOPs than the size before it. Go from the smallest to the largest.")
        except UsageError as error:
            raise UsageError(f"hydra.sweeper.{key} has '{redact(text)}': {error}") from None
        return ForecastRun(words, summary["parameters"], summary["flops"])

    flops = planned(candidate.lines_with(candidate.starts), compose).get("flops", 0)
    for text in settings.ladder:
        rung = larger_run("ladder", text, flops)
        candidate.rungs.append(rung.overrides)
        flops = rung.flops
    return None if settings.forecast is None else larger_run("forecast", settings.forecast, 0)


def _check_comparable(candidates: list[Candidate], compose: Compose) -> None:
    """Refuses candidates that the report would set apart. Only those whose keys leave that open are planned."""
    first = candidates[0]
    facts = cache(lambda candidate: planned(candidate.lines, compose))
    for other in candidates[1:]:
        ours, theirs = first.config, other.config
        reason = "another task" if ours.choices["task"] != theirs.choices["task"] else None
        sizes = [(config.train.effective_batch_size, config.eval.batch_size) for config in (ours, theirs)]
        if not reason and (ours.data != theirs.data or sizes[0] != sizes[1]):
            causes = {"data_fingerprint": "other data", "eval_group_size": "evaluation groups of another size"}
            with contextlib.suppress(Exception):  # the runs will say; a user's application may bring its own objects
                reason = next((cause for key, cause in causes.items() if facts(first)[key] != facts(other)[key]), None)
        if reason:
            raise UsageError(
                f"{other.name} has {reason} than {first.name}, so their {ours.eval.metric} cannot be compared. "
                "If they are folds, name the key in hydra.sweeper.over; else sweep without hydra/sweeper=compare."
            )


def _read_settings(node: DictConfig) -> _Settings:
    values: Any = OmegaConf.to_container(node, resolve=True)
    try:
        return _Settings(**{key: value for key, value in values.items() if key != "_target_"})
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        key = fault["loc"][0]
        hint = f" Write hydra.sweeper.{key}=[{fault['input']}]." if fault["type"] == "list_type" else ""
        raise UsageError(f"hydra.sweeper.{key}={values.get(key)}: {fault['msg'].lower()}.{hint}") from None


def _refuse_overlap(swept: list[str], tune: list[str]) -> None:
    if "seed" in (*swept, *tune):
        raise UsageError("A comparison chooses its seeds. Leave seed to it, and set hydra.sweeper.seeds=COUNT.")
    for key in swept:
        if key in tune or key.replace("optimizer.blr", "optimizer.lr") in tune:
            raise UsageError(
                f"{key} is both swept and tuned. Give it one value to start from, "
                "or compare the values as they are with hydra.sweeper.tune=[]."
            )


def _compose(hydra_config: DictConfig, loader: ConfigLoader, lines: Sequence[str]) -> tuple[Config, Request]:
    with as_hydra_config(hydra_config, stand_in=True):
        if isinstance(loader, Composer):
            composer, request = loader, loader.request(lines)
        else:  # a user's own application, which will hand this config to trainer.fit
            job = loader.load_sweep_config(hydra_config, list(lines))
            composer, request = adopt(job, job.hydra)
        return preview(request, composer.request), request


def _starts(config: Config, tune: list[str], name: str) -> dict[str, float]:
    """Returns the value of each tuned key that this candidate has. A rate that comes from `blr` is worked out."""
    values = dict(flatten(config.model_dump())) | dict(leaves(config.model_dump()))
    batch = config.train.effective_batch_size or plan_batch(config, ranks=1).effective
    optimizers = {f"phases.{key}.": phase.optimizer for key, phase in config.phases.items()}
    for prefix, optimizer in {"": config.optimizer, **optimizers}.items():
        digits = 2 if optimizer.uses_default_lr else 12  # the rates end up in folder names and commands
        values[f"{prefix}optimizer.lr"] = float(f"{given_lr(config, optimizer, batch)[0]:.{digits}g}")
    starts = {key: values[key] for key in tune if key in values}
    for key, value in starts.items():
        if type(value) not in (int, float) or not value > 0:
            raise UsageError(
                f"Cannot tune {key} by doubling and halving: it is {redact(value)} for {name or 'this run'}. "
                f"Give it a number above 0 to start from, with {key}=VALUE."
            )
    return starts


def _check_together(candidates: list[Candidate], tune: list[str]) -> None:
    first = candidates[0]
    for key in tune:
        if not any(key in candidate.starts for candidate in candidates):
            raise UsageError(f"hydra.sweeper.tune: no candidate has the key {key}.{suggest(key, first.written)}")
    for candidate in candidates:
        ours, theirs = (f"{c.config.eval.metric} ({c.config.eval.mode})" for c in (first, candidate))
        if ours != theirs:
            raise UsageError(
                f"{first.name} is judged by {ours}, and {candidate.name} by {theirs}. Give both one eval.metric."
            )


def _check_lengths(candidate: Candidate, lengths: list[float], compose: Compose) -> None:
    for key in ("scheduler.decay_start_steps", "scheduler.decay_end_steps", "scheduler.decay_end_epoch"):
        if candidate.written.get(key) is not None:
            raise UsageError(f"hydra.sweeper.lengths needs a decay that follows each run's length. Set {key}=null.")
    start = (0,) * len(candidate.starts)
    trains = [compose(candidate.trial(start, candidate.config.seed, length).lines)[0].train for length in lengths]
    if len({(train.max_steps, train.max_epochs, train.max_tokens) for train in trains}) < len(lengths):
        raise UsageError("Two of hydra.sweeper.lengths come to the same number of updates. Space them further.")
