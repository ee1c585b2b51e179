"""Splitting a batch changes nothing."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.build.trial import _digest, is_batchnorm_without_statistics
from trainer.checks import sums
from trainer.config.schema import Config
from trainer.engine.context import Context
from trainer.engine.learner import Learner
from trainer.engine.no_trace import leaving_no_trace, unsaved_modules
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.data import Data
from trainer.loading.seeding import derive, seed_all
from trainer.parallel.device import using_tf32


def check_sum(state: TrainState) -> None:
    config, batch, learner = state.config, state.plan.batch, state.learner
    size, is_per_micro_batch = config.train.batch_size, getattr(learner.task, "per_micro_batch", False)
    is_split = (batch.micro < batch.effective or size == "auto") and not config.eval.only
    constant = unsaved_modules(learner)
    with state.strategy.inference(), leaving_no_trace(learner, constant):
        learner.eval()
        couples_samples = _couples_samples(config, learner, state.data)
    if couples_samples := state.ranks.broadcast(couples_samples):
        state.evaluator.keep_together(config.eval.batch_size or batch.effective)
    if couples_samples and is_split and not (is_per_micro_batch or learner.is_whole_batch):
        split = "train.batch_size=auto" if size == "auto" else f"micro-batches of {batch.micro}"
        raise UsageError(
            "The task's loss couples the samples of a batch, as a contrastive loss does, or a mean over tokens times "
            f"the batch size. So with {split} it is another loss than on the whole batch of {batch.effective}. Make "
            "the task a trainer.tasks.WholeBatch; or, if the loss is meant to hold within each micro-batch, give it "
            "the attribute per_micro_batch = True."
        )


def check_micro_batches(state: TrainState) -> None:
    batch, learner, size = state.plan.batch, state.learner, state.config.train.batch_size
    is_split, is_per_micro_batch = (
        batch.micro < batch.effective or size == "auto",
        getattr(learner.task, "per_micro_batch", False),
    )
    if learner.is_whole_batch and is_split and learner.changing_parameters:
        name = learner.parameter_names()[learner.changing_parameters[0]][0]
        raise UsageError(
            f"The task's encode changes {name}, and is called many times an update. Do that in an after_update hook."
        )
    has_own_batches = set(learner.batchnorms()) - set(learner.norm_sync.layers)
    if isinstance(size, int) and batch.size is None and (has_own_batches or is_per_micro_batch):
        count, what = -(-batch.effective // size), "BatchNorm's statistics" if has_own_batches else "the task's loss"
        lower = f", or lower train.batch_size to {batch.effective // batch.ranks}" * (batch.effective >= batch.ranks)
        raise UsageError(
            f"train.batch_size={size} makes {count} micro-batch(es) for {batch.ranks} ranks, and to cut them finer "
            f"would change {what}. Use at most {count} rank(s){lower}, which is another run."
        )


def _couples_samples(config: Config, learner: Learner, data: Data) -> bool:
    is_declared, device = (
        learner.is_whole_batch or bool(getattr(learner.task, "per_micro_batch", False)),
        learner.device,
    )
    has_16_bits = any(p.dtype in (torch.float16, torch.bfloat16) for p in learner.parameters())

    def measure(phase: str, precision: str, rows: Sequence[int], data_key: int, noise_key: int) -> sums.Totals:
        seed_all(derive("sums", noise_key))  # for a stream's collate function
        batch, ids = data.trial_batch(rows, sums.SAMPLES, data_key)
        tensors = _tensors_of_samples(batch, len(rows))
        shapes = None if tensors is None else [tensor.shape[1:] for tensor in tensors]
        samples = [b"".join(_digest(tensor[row]) for tensor in tensors or ()) for row in range(len(rows))]
        seed_all(derive("sums", noise_key), device.torch)
        context = Context(0, config.train.max_steps or 1, False, phase, config.seed, ids, device)
        with dataclasses.replace(device, precision=precision).autocast():
            loss, count, metrics = learner(device.put(batch), context)
        totals = {name: torch.as_tensor(value).sum().item() for name, value in metrics.items()}
        per_sample = [name for name, value in metrics.items() if torch.as_tensor(value).shape[:1] == (len(rows),)]
        loss, totals = (float(loss), totals) if count else (0.0, {})
        return sums.Totals(loss, float(count), totals, shapes, samples, per_sample)

    def check(phase: str) -> bool:
        for precision in dict.fromkeys(["fp32", device.precision]):  # some models only run under autocast
            tolerance = 3e-2 if has_16_bits or precision != "fp32" else 1e-3
            trial = functools.partial(_or_no_verdict, functools.partial(measure, phase, precision))
            with contextlib.suppress(sums.NoVerdict):
                return sums.SumCheck(trial, tolerance).couples_samples(is_declared)
        return False

    with torch.no_grad(), using_tf32(False), contextlib.ExitStack() as hooks:
        for layer in filter(
            is_batchnorm_without_statistics, learner.modules()
        ):  # that is BatchNorm's coupling, not the task's
            hooks.enter_context(layer.register_forward_hook(lambda _, inputs, output: inputs[0].to(output.dtype)))
        return any([check(phase) for phase in ("main", *config.phases)]) or is_declared  # noqa: C419


def _tensors_of_samples(batch: Any, samples: int) -> list[Tensor] | None:
    """None if a part is no dense tensor with a row a sample, and so may yet be padded."""
    if isinstance(batch, Tensor):
        return [batch] if batch.shape[:1] == (samples,) and batch.layout == torch.strided else None
    if not isinstance(batch, Mapping | list | tuple):
        return None
    parts = [_tensors_of_samples(part, samples) for part in (batch.values() if isinstance(batch, Mapping) else batch)]
    return None if None in parts else [tensor for part in parts for tensor in part or ()]


def _or_no_verdict(measure: sums.Measure, *arguments: Any) -> sums.Totals:
    try:
        return measure(*arguments)
    except Exception as error:
        raise sums.NoVerdict from error
