"""The plan of a run, for a person to read before it starts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.data.loader import Reader
from trainer.engine.build import Run
from trainer.engine.diagnostics import group_names
from trainer.optim.muon import MuonBase
from trainer.tracking.console import plot, table, wrapped

_NAMES_SHOWN = 4
_PLOT_WIDTH = 60
_WRAP_INDENT = 15


def describe(run: Run, brief: bool = False) -> str:
    """`brief` leaves out the groups, and in a sweep what the jobs are likely to share."""
    config, plan, batch, choices = run.config, run.plan, run.plan.batch, run.config.choices
    frozen = sum(p.numel() for p in run.learner.modules.parameters() if not p.requires_grad)
    tokens = run.data.splits.sizes.get("block_size")
    even = batch.micro * batch.ranks * batch.passes == batch.effective
    split = f"{batch.effective} = {'' if even else 'at most '}{batch.micro} per pass × {_some(batch.ranks, 'rank')}"
    split += f" × {batch.passes} accumulation" + (f" ({batch.effective * tokens:,} tokens)" if tokens else "")
    epochs = (
        f" ({plan.max_steps / plan.steps_per_epoch:.3g} epochs of {plan.steps_per_epoch:,})"
        if plan.steps_per_epoch
        else ""
    )
    clip = f", gradients clipped at {config.train.clip_grad_norm:g}" if config.train.clip_grad_norm else ""
    ema = f", EMA {config.train.ema_decay:g}" if run.ema else ""
    rows = [
        (
            "model",
            f"{choices['model']}: {run.parameter_count:,} parameters" + f", {frozen:,} frozen" * bool(frozen),
        ),
        ("data", f"{choices['data']}: {_data(run)}"),
        ("device", run.device.describe() + ", compiled" * config.hardware.compile),
        ("batch", split),
        ("length", f"{_some(plan.max_steps, 'update')}{epochs}{clip}{ema}"),
        ("rate", f"{plan.peak_lr:.4g} = {plan.lr_derivation}"),
        ("optimizer", f"{choices['optimizer']}: {_optimizer(run)}"),
        ("schedule", f"{choices['scheduler']}: {run.schedule.describe()}"),
    ]
    if config.eval.metric != "val/loss" or config.eval.mode != "min":
        rows.append(
            (
                "objective",
                f"{config.eval.metric}, {'lower' if config.eval.mode == 'min' else 'higher'} is better (eval.mode)",
            )
        )
    if brief:
        rows = [row for row in rows if row[0] in ("batch", "rate")]
    else:
        rows += [("" if i else "groups", line) for i, line in enumerate(_groups(run).split("\n"))]
    notes = list(run.notes)
    if batch.depends_on_ranks:
        notes.append("the run now depends on the number of ranks; set train.effective_batch_size so that it does not")
    if run.data.splits.val_is_test:
        notes.append("validation uses the data set's test split")
    return wrapped(table(rows + [("note", note) for note in notes]), indent=_WRAP_INDENT)


def draw_schedule(run: Run) -> str:
    step, last = run.progress.step, run.plan.max_steps
    return plot(run.schedule.preview(min(step, last - 1), _PLOT_WIDTH), min(step + 1, last), last)


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _data(run: Run) -> str:
    data = run.data
    if data.splits.description:
        return data.splits.description
    if not isinstance(data.train, Reader):
        how = "each rank reads its own shard" if data.train.sharded else "each rank takes its slice of every batch"
        return "a stream" + f"; {how}" * (run.ranks.size > 1)
    val = f", {len(data.val.dataset):,} for validation" if isinstance(data.val, Reader) else ""
    return f"{data.samples:,} samples{val}"


def _optimizer(run: Run) -> str:
    if isinstance(run.optimizer, MuonBase):
        return run.optimizer.describe()
    keys = [f"{key}={value}" for key, value in run.config.optimizer.node.items() if key[0] != "_" and value]
    return f"{type(run.optimizer).__name__}({', '.join(keys)})"


def _groups(run: Run) -> str:
    names = {p: name.removeprefix("model.") for name, p in run.learner.modules.named_parameters()}
    groups: Sequence[Mapping[str, Any]] = run.optimizer.param_groups
    rows = []
    for name, group in zip(group_names(run.optimizer), groups, strict=True):
        patterns = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", names[p]) for p in group["params"] if p in names))
        shown = patterns if run.config.dry_run else patterns[:_NAMES_SHOWN]
        peak = group.get("max_lr", group.get("initial_lr", group["lr"]))
        rows.append(
            (
                name,
                f"{sum(p.numel() for p in group['params']):,}",
                f"lr {float(peak):.3g}",
                f"decay {group.get('weight_decay', 0):g}",
                ", ".join(shown) + f" and {len(patterns) - len(shown)} more" * (len(shown) < len(patterns)),
            )
        )
    return table(rows)
