"""The plan of a run, for a person to read before it starts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainer.config.objective import direction
from trainer.data.inspect import digest
from trainer.data.loader import Reader
from trainer.data.mixture_order import describe_shares
from trainer.engine.memory import describe_memory
from trainer.engine.phase import MAIN, Phase, config_key, group_names
from trainer.engine.run import Run
from trainer.optim.muon import MuonBase
from trainer.tracking.console import plot, table, wrapped

_NAMES_SHOWN = 4
_PLOT_WIDTH = 60
_WRAP_INDENT = 15


def describe(run: Run, notes: Sequence[str], brief: bool) -> str:
    """`brief` leaves out what the jobs of a sweep are likely to share."""
    config, plan, batch, choices = run.config, run.plan, run.plan.batch, run.config.choices
    frozen = sum(p.numel() for p in run.learner.parameters() if not p.requires_grad)
    tokens = run.data.splits.sizes.get("block_size")
    even = batch.micro * batch.ranks * batch.passes == batch.effective
    split = f"{batch.effective} = {'' if even else 'at most '}{batch.micro} per pass × {_some(batch.ranks, 'rank')}"
    split += f" × {batch.passes} accumulation" + (f" ({batch.effective * tokens:,} tokens)" if tokens else "")
    per_epoch = plan.steps_per_epoch
    epochs = f" ({plan.max_steps / per_epoch:.3g} epochs of {per_epoch:,})" if per_epoch else ""
    clip = f", gradients clipped at {config.train.clip_grad_norm:g}" if config.train.clip_grad_norm else ""
    ema = f", EMA {config.train.ema_decay:g}" if run.ema else ""
    size = f"{run.headline()['parameters']:,} parameters" + (f", {frozen:,} frozen" if frozen else "")
    rows = [
        ("model", f"{choices['model']}: {size}"),
        ("data", f"{choices['data']}: {_data(run)}"),
        *(("source", line) for line in describe_shares(run.data.splits.shares, plan.max_steps * batch.effective)),
        *run.data.splits.details,
        ("device", run.learner.device.describe() + (", compiled" if config.hardware.compile else "")),
        *describe_memory(run),
        ("batch", split + (", or smaller passes if need be" if config.train.batch_size == "auto" else "")),
        ("length", f"{_some(plan.max_steps, 'update')}{epochs}{clip}{ema}"),
        *(row for phase in run.phases for row in _phase(run, phase)),
        *_evaluation(run),
    ]
    if brief:
        rows = [row for row in rows if row[0] in ("batch", "rate")]
    return wrapped(table(rows + [("note", note) for note in (*notes, *run.notes)]), indent=_WRAP_INDENT)


def draw_schedule(run: Run) -> str:
    drawings = []
    for phase in run.phases:
        done, length = phase.tally.updates, phase.plan.max_steps
        rates, last = phase.schedule.preview(min(done, length - 1), _PLOT_WIDTH)
        title = "" if phase.name == MAIN else f"phases.{phase.name}, in its own updates\n"
        cut = f"\n(the first {last:,} of {length:,} updates)" if last < length else ""
        drawings.append(title + plot(rates, min(done + 1, length), last) + cut)
    return "\n\n".join(drawings)


def identify_given(given: Mapping[str, Any], run: Run) -> dict[str, str]:
    """What tells the objects given to `trainer.fit` from other ones. Not their weights, which differ by seed."""
    identity = {}
    if "model" in given:
        model = run.learner.model
        shapes = [(name, tuple(p.shape), p.requires_grad) for name, p in model.named_parameters()]
        structure = digest([re.sub(r"0x[0-9a-f]+", "", repr(model)), shapes])
        identity["model"] = (
            f"{type(model).__name__}, {sum(p.numel() for p in model.parameters()):,} parameters, {structure}"
        )
    if "train" in given:
        identity["data"] = f"{type(given['train']).__name__}, {run.data.fingerprint}"
    return identity


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _data(run: Run) -> str:
    data = run.data
    further = [held_out for held_out in (*data.validations, *data.tests) if held_out.name != "val"]
    more = "".join(f"; {s.name}: {'a stream' if s.samples is None else _some(s.samples, 'sample')}" for s in further)
    if data.splits.description:
        return data.splits.description + more
    if not isinstance(data.train, Reader):
        how = "each rank reads its own shard" if data.train.sharded else "each rank takes its slice of every batch"
        return (f"a stream; {how}" if run.ranks.size > 1 else "a stream") + more
    val = f", {len(data.val.dataset):,} for validation" if isinstance(data.val, Reader) else ""
    return f"{data.samples:,} samples{val}{more}"


def _phase(run: Run, phase: Phase) -> Iterator[tuple[str, str]]:
    config, plan, is_main = run.config, phase.plan, phase.name == MAIN
    if not is_main:
        period = "at every update" if phase.every == 1 else f"every {phase.every} updates"
        size = sum(p.numel() for p in phase.parameters)
        yield "phase", f"{phase.name}: {size:,} parameters, from step {phase.start_step:,} {period}"
    settings = config.optimizer if is_main else config.phases[phase.name].optimizer
    keys = [f"{key}={value}" for key, value in settings.node.items() if key[0] != "_" and value]
    optimizer = phase.optimizer
    how = optimizer.describe() if isinstance(optimizer, MuonBase) else f"{type(optimizer).__name__}({', '.join(keys)})"
    derivation = plan.lr_derivation.replace("optimizer.lr", config_key(phase.name, "optimizer.lr"))
    yield "rate", f"{plan.peak_lr:.4g} = {derivation}"
    yield "optimizer", f"{config.choices['optimizer']}: {how}" if is_main else how
    yield "schedule", (f"{config.choices['scheduler']}: " if is_main else "") + phase.schedule.describe()
    yield from (("" if index else "groups", line) for index, line in enumerate(_groups(run, phase).split("\n")))


def _groups(run: Run, phase: Phase) -> str:
    names, rows = run.learner.parameter_names(), []
    for name, group in zip(group_names(phase.optimizer), phase.optimizer.param_groups, strict=True):
        patterns = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", names[p][0]) for p in group["params"] if p in names))
        shown = patterns if run.config.dry_run else patterns[:_NAMES_SHOWN]
        more = f" and {len(patterns) - len(shown)} more" if len(shown) < len(patterns) else ""
        peak, size = group.get("max_lr", group.get("initial_lr", group["lr"])), sum(p.numel() for p in group["params"])
        decay = group.get("weight_decay", 0)
        rows.append((name, f"{size:,}", f"lr {float(peak):.3g}", f"decay {decay:g}", ", ".join(shown) + more))
    return table(rows)


def _evaluation(run: Run) -> Iterator[tuple[str, str]]:
    goal = run.config.eval
    if goal.metric != "val/loss" or goal.mode != "min" or goal.patience:
        way, other = ("lower", "max") if goal.mode == "min" else ("higher", "min")
        usual, doubt = direction(goal.metric, goal.metrics), ""
        if usual != goal.mode:
            reason = "its name does not tell" if usual is None else "usually it is the other way"
            doubt = f": {reason}, so set eval.mode={other} if that is wrong"
        patience = f"; finish after {_some(goal.patience, 'evaluation')} with no new best" if goal.patience else ""
        yield "objective", f"{goal.metric}, {way} is better{doubt or ' (eval.mode)'}{patience}"
    for label, names in (("metrics", goal.metrics), ("hooks", run.config.hooks)):
        if names:
            yield label, ", ".join(names)
