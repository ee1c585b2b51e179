"""The plan of a run, for a person to read before it starts."""

import itertools
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainer.build.carry import base_sizes
from trainer.config.layers import combine, flatten
from trainer.config.secrets import redact
from trainer.engine.context import MAIN
from trainer.engine.cuda_graph import GraphUpdater
from trainer.engine.learner import task_attributes
from trainer.engine.phase import Phase, config_key, group_names
from trainer.engine.ramps import Ramp
from trainer.engine.schedule import Schedule
from trainer.engine.state import TrainState
from trainer.launch.cautions import cautions, depends_on
from trainer.launch.estimates import describe_memory
from trainer.loading.inspect import digest
from trainer.loading.loader import Reader
from trainer.loading.mixture_order import describe_shares
from trainer.parallel.blocks import describe_blocks
from trainer.plan.batch import BatchSplit
from trainer.plan.run import plan_rollouts
from trainer.tracking.console import columns, plot, table, wrapped

_PLOT_WIDTH = 60
_PREVIEW_STEPS = 20_000  # of one of torch's schedulers, which can only be stepped one by one
_LABEL_COLUMNS = 12
_DEBUG = {"fast": "the run ends after 2 updates", "overfit": "every update takes the first batch"}


def describe(state: TrainState, notes: Sequence[str], brief: bool, estimates: Sequence[tuple[str, str]] = ()) -> str:
    """`brief` leaves out what the jobs of a sweep are likely to share. `estimates` are a dry run's extra rows."""
    config, plan, batch, choices = state.config, state.plan, state.plan.batch, state.config.choices
    frozen = sum(p.numel() for p in state.learner.parameters() if not p.requires_grad)
    tokens = state.data.fixed_tokens
    split = _split(batch) + (f" ({batch.effective * tokens:,} tokens)" if tokens else "")
    per_epoch = plan.steps_per_epoch
    epochs = f" ({plan.max_steps / per_epoch:.3g} × an epoch of {per_epoch:,})" if per_epoch else ""
    clip = f", gradients clipped at {config.train.clip_grad_norm:g}" if config.train.clip_grad_norm else ""
    ema = f", EMA {config.train.ema_decay:g}" if state.ema else ""
    size = f"{state.headline()['parameters']:,} parameters" + (f", {frozen:,} frozen" if frozen else "")
    rows = [
        ("model", f"{choices['model']}: {size}"),
        ("data", f"{choices['data']}: {_data(state)}"),
        *(("source", line) for line in describe_shares(state.data.splits.shares, plan.max_steps * batch.effective)),
        *state.data.splits.details,
        ("device", _device(state)),
        *([("speed", speed)] if (speed := ", ".join(_speed(state))) else []),
        ("memory", describe_memory(state, in_parts=bool(estimates))),
        *estimates,
        *_rollout(state),
        ("batch", split + (", or smaller micro-batches if need be" if config.train.batch_size == "auto" else "")),
        *([("depends", causes)] if (causes := depends_on(state)) else []),
        ("length", f"{_some(plan.max_steps, 'update')}{epochs}{clip}{ema}"),
        *([("debug", _DEBUG[config.train.debug])] if config.train.debug else []),
        *(_compute(state) if estimates else ()),
        *_base(state),
        *(row for phase in state.phases for row in _phase(state, phase, bool(estimates))),
        *(("ramp", _ramp(ramp)) for ramp in state.ramps),
        *_evaluation(state),
    ]
    if brief:
        rows = [row for row in rows if row[0] in ("batch", "lr")]
    rows += [("note", note) for note in (*notes, *state.notes, *state.strategy.notes, *cautions(state))]
    return wrapped(redact(table(rows)), indent=max(len(label) for label, _ in rows) + 4)


def draw_schedule(state: TrainState) -> str:
    drawings = []
    for phase in state.phases:
        done, length = phase.counts.updates, phase.plan.max_steps
        rates, last = _preview(phase.schedule, min(done, length - 1), length - 1)
        title = "" if phase.name == MAIN else f"phases.{phase.name}, in its own updates\n"
        cut = f"\n(the first {last:,} of {length:,} updates)" if last < length else ""
        drawings.append(title + plot(rates, min(done + 1, length), last) + cut)
    step, last = min(state.progress.step, state.plan.max_steps - 1), state.plan.max_steps
    steps = [step + round(i * (last - 1 - step) / (_PLOT_WIDTH - 1)) for i in range(_PLOT_WIDTH)]
    for ramp in state.ramps:
        values = [ramp.value(at) for at in steps]
        drawings.append(f"ramps.{ramp.name}: {ramp.key}\n{plot(values, step + 1, last, floor=min(values))}")
    for rule in state.config.param_groups.rules:
        if rule.start_step:
            is_trained = [float(at >= rule.start_step) for at in steps]
            drawings.append(
                f"{rule.match} is trained from step {rule.start_step:,}\n{plot(is_trained, step + 1, last, 1)}"
            )
    return "\n\n".join(drawings)


def _preview(schedule: Schedule, step: int, last: int) -> tuple[list[float], int]:
    """The learning rates at evenly spaced updates from `step` on, and the last of those. Uses up a torch scheduler."""
    last = last if schedule.is_curve else min(last, step + _PREVIEW_STEPS * schedule.every)
    steps = [step + round(i * (last - step) / (_PLOT_WIDTH - 1)) for i in range(_PLOT_WIDTH)]
    if schedule.is_curve:
        return [schedule.scheduler.curve(at) for at in steps], last + 1
    rates = []
    with warnings.catch_warnings(action="ignore"):  # that no optimizer step came first
        for before, at in itertools.pairwise([step, *steps]):
            for _ in range(at // schedule.every - before // schedule.every):
                schedule.after_update(schedule.every)
            rates.append(schedule.lr())
    return rates, last + 1


def identify_given(given: Mapping[str, Any], state: TrainState) -> dict[str, str]:
    """What tells the objects given to `trainer.fit` from other ones. Not their weights, which differ by seed."""
    identity = {}
    if "model" in given:
        model = state.learner.model
        shapes = [(name, tuple(p.shape), p.requires_grad) for name, p in model.named_parameters()]
        structure = digest([re.sub(r"0x[0-9a-f]+", "", repr(model)), shapes])
        identity["model"] = (
            f"{type(model).__name__}, {sum(p.numel() for p in model.parameters()):,} parameters, {structure}"
        )
    if "task" in given:
        task = given["task"]
        settings = {
            key: value
            for key, value in task_attributes(task).items()
            if isinstance(value, int | float | str) and key != "training"
        }
        identity["task"] = f"{state.config.task['given']}, {digest(repr(settings))}"
    if "train" in given:
        identity["data"] = f"{type(given['train']).__name__}, {state.data.fingerprint}"
    return identity


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _device(state: TrainState) -> str:
    device, wanted = state.learner.device, state.config.hardware.device
    return (
        device.describe()
        if wanted in ("auto", device.torch.type)
        else f"{wanted}, {device.precision}; planned on the CPU"
    )


def _speed(state: TrainState) -> Iterator[str]:
    if state.config.hardware.compile:
        yield f"compiled {describe_blocks(state.learner.compiler.blocks)}"
    if isinstance(state.phases[0].updater, GraphUpdater):
        yield "updates replayed as a CUDA graph"
    if state.learner.packs_rows:
        yield "packed rows"
    if state.data.workers:
        yield _some(state.data.workers, "loader worker")


def _split(batch: BatchSplit) -> str:
    micro = f"{batch.effective} = {'' if batch.micro * batch.count == batch.effective else 'at most '}{batch.micro}"
    if batch.count % batch.ranks:
        return f"{micro} per micro-batch × {batch.count}, on {batch.ranks} ranks, so some sit out the last pass"
    return f"{micro} per micro-batch × {_some(batch.ranks, 'rank')} × {batch.grad_accum} accumulation"


def _rollout(state: TrainState) -> Iterator[tuple[str, str]]:
    if (rollout := state.config.train.rollout).samples:
        calls = plan_rollouts(state.plan, rollout).batch
        text = f"{rollout.samples:,} inputs in {_some(calls.count, 'call')}, then {_some(rollout.updates, 'update')}"
        idle = calls.ranks - calls.count
        yield "rollout", text + f"; {idle} rank(s) get no call, so lower train.rollout.batch_size" * (idle > 0)


def _compute(state: TrainState) -> Iterator[tuple[str, str]]:
    counts, forms = state.compute(), {"samples": "{:,} samples", "tokens": "{:,} tokens", "flops": "{:.3g} FLOPs"}
    yield "compute", ", ".join(forms[name].format(count) for name, count in counts.items())


def _base(state: TrainState) -> Iterator[tuple[str, str]]:
    base, model = base_sizes(state.config), state.config.model
    if base and (any(phase.carried for phase in state.phases) or combine([model, base.model]) != model):
        keys = " ".join(f"{key}={value}" for key, value in flatten(base.model_dump(exclude_defaults=True)))
        what = "settings are" if state.config.lr_scaling.base else "the default learning rate is"
        yield "base", f"{what} transferred from {keys}"


def _ramp(ramp: Ramp) -> str:
    steps = f"{ramp.curve} from step {ramp.start_step:,} to {ramp.end_step:,}"
    return f"{ramp.name}: {ramp.key} from {ramp.first:g} to {ramp.last:g}, {steps}"


def _data(state: TrainState) -> str:
    data = state.data
    further = [held_out for held_out in (*data.validations, *data.tests) if held_out.name != "val"]
    more = "".join(f"; {s.name}: {'a stream' if s.samples is None else _some(s.samples, 'sample')}" for s in further)
    if weighting := state.config.data.get("sample_weights"):
        more += "; classes are drawn equally often" if weighting == "balanced" else "; drawn by their weights"
    if state.config.train.max_samples:
        more += f"; it trains on {data.samples:,} samples only"
    if data.splits.description:
        return data.splits.description + more
    if not isinstance(data.train, Reader):
        how = (
            "each rank reads its own shard"
            if data.train.is_split_by_rank
            else "each rank takes its slice of every batch"
        )
        return (f"a stream; {how}" if state.plan.batch.ranks > 1 else "a stream") + more
    val = f", {len(data.val.dataset):,} for validation" if isinstance(data.val, Reader) else ""
    return f"{len(data.train.dataset):,} samples{val}{more}"


def _phase(state: TrainState, phase: Phase, names_all: bool) -> Iterator[tuple[str, str]]:
    config, plan, is_main = state.config, phase.plan, phase.name == MAIN
    if not is_main:
        period = "at every update" if phase.every == 1 else f"every {phase.every} updates"
        size = sum(p.numel() for p in phase.parameters)
        yield "phase", f"{phase.name}: {size:,} parameters, from step {phase.start_step:,} {period}"
    settings = config.optimizer if is_main else config.phases[phase.name].optimizer
    keys = [f"{key}={value}" for key, value in settings.node.items() if key[0] != "_" and value]
    optimizer = phase.optimizer
    how = optimizer.describe() if hasattr(optimizer, "describe") else f"{type(optimizer).__name__}({', '.join(keys)})"
    derivation = plan.lr_derivation.replace("optimizer.lr", config_key(phase.name, "optimizer.lr"))
    yield "lr", f"{plan.peak_lr:.4g} = {derivation}"
    yield "optimizer", f"{config.choices['optimizer']}: {how}" if is_main else how
    yield "schedule", (f"{config.choices['scheduler']}: " if is_main else "") + phase.schedule.description
    yield from (
        ("" if index else "groups", line) for index, line in enumerate(_groups(state, phase, names_all).split("\n"))
    )
    words = {"lr": "lr", "weight_decay": "weight decay", "eps": "eps"}
    rows = [
        (name, *(f"{words[setting]} × {factor:.3g}" for setting, factor in factors.items()), reason)
        for name, (factors, reason) in phase.carried.items()
    ]
    yield from (
        ("" if index else "factors", line) for index, line in enumerate(table(rows).splitlines() if rows else [])
    )


def _groups(state: TrainState, phase: Phase, names_all: bool) -> str:
    names, rows, members = state.learner.parameter_names(), [], []
    for name, group in zip(group_names(phase.optimizer), phase.optimizer.param_groups, strict=True):
        patterns = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", names[p][0]) for p in group["params"] if p in names))
        members.append(patterns)
        peak, size = group.get("max_lr", group.get("initial_lr", group["lr"])), sum(p.numel() for p in group["params"])
        decay = group.get("weight_decay", 0)
        late = f" from step {start:,}" if (start := phase.starts.get(group["params"][0])) else ""
        rows.append((name, f"{size:,}", f"lr {float(peak):.3g}{late}", f"decay {decay:.3g}"))
    room = math.inf if names_all else columns() - _LABEL_COLUMNS - max(map(len, table(rows).split("\n"))) - 2
    return table([(*row, _first_names(own, room)) for row, own in zip(rows, members, strict=True)])


def _first_names(names: list[str], room: float) -> str:
    """As many as fit into so many columns."""
    for count in range(len(names), 0, -1):
        if len(text := ", ".join(names[:count]) + f" and {len(names) - count} more" * (count < len(names))) <= room:
            return text
    return ""


def _evaluation(state: TrainState) -> Iterator[tuple[str, str]]:
    settings = state.config.eval
    if settings.metric != "val/loss" or settings.mode != "min" or settings.patience:
        way = "lower" if settings.mode == "min" else "higher"
        patience = (
            f"; finish after {_some(settings.patience, 'evaluation')} with no new best" if settings.patience else ""
        )
        yield "objective", f"{settings.metric}, {way} is better (eval.mode){patience}"
    if (size := state.evaluator.group_size) and not state.evaluator.rolls_out:
        yield "evaluation", f"in groups of {size}, since the loss couples samples"
    for label, names in (("metrics", settings.metrics), ("hooks", state.config.hooks)):
        if names:
            yield label, ", ".join(names)
