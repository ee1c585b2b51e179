"""What a run would be, worked out in this process: with no further rank, no GPU and no folder."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.build.base_model import pair_with_base
from trainer.build.learner import build_learner
from trainer.build.restore import read_initial, restore
from trainer.build.run import build, build_training
from trainer.build.settle import settle
from trainer.checks.run import check_data, check_parts, check_passes
from trainer.config.schema import Config, Hardware
from trainer.engine.no_trace import leaving_no_trace
from trainer.engine.state import TrainState, TrialPass
from trainer.launch.coordinate_check import coordinate_check
from trainer.launch.describe import describe, draw_schedule
from trainer.launch.estimates import estimates
from trainer.launch.failure import failure
from trainer.launch.given_model import keeping_forwards
from trainer.launch.job import Job, Outcome
from trainer.launch.rank import chosen_trackers
from trainer.launch.unallocated import costs_on_meta, count_activations, large_model_on_meta, on_meta_if_large
from trainer.parallel.blocks import Blocks
from trainer.parallel.device import Device, use_device
from trainer.parallel.launcher import RankInfo
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy, check_right_on_shards, count_shards
from trainer.start.decide import Start
from trainer.start.resume import Resume
from trainer.torch_internals import uncompiled
from trainer.tracking.console import say

_LIGHT = {
    "resume": None,
    "train.grad_accum": None,
    "train.batch_size": None,
    "hardware.device": "cpu",
    "hardware.precision": "fp32",
    "hardware.compile": False,
    "hardware.shard_size": None,
}


def dry_run(job: Job, world_size: int) -> Outcome:
    """Prints the plan."""
    try:
        chosen_trackers(job.config)  # for a mistake in their settings
        with _planned(job.start, job.given, world_size) as (state, activations):
            plan = describe(state, job.start.notes, False, list(estimates(state, activations)))
            say(f"{plan}\n\n{draw_schedule(state)}")
            if findings := coordinate_check(state):
                say(f"\n{findings}")
            return Outcome("planned", summary=_summary(state))
    except Exception as error:
        outcome = failure(error, Ranks(RankInfo()), None)
        outcome.exception = error
        return outcome


def plan_here(config: Config, stated: set[str], batch_size: int) -> dict[str, Any]:
    """The summary of a dry run on one CPU, at that effective batch."""
    config = config.with_values(_LIGHT | {"train.effective_batch_size": batch_size})
    with _planned(Start(config, Path(), stated=stated), {}, 1) as (state, _):
        return _summary(state)


@contextlib.contextmanager
def _planned(start: Start, given: Mapping[str, Any], world_size: int) -> Iterator[tuple[TrainState, float]]:
    """Yields the run, and the bytes of a sample's activations."""
    hardware = start.config.hardware.model_copy(update={"workers": 0})
    is_missing = {"cuda": not torch.cuda.is_available(), "mps": not torch.backends.mps.is_available()}
    if is_missing.get(hardware.device):
        precision = "bf16" if (hardware.device, hardware.precision) == ("cuda", "auto") else hardware.precision
        hardware = hardware.model_copy(update={"device": "cpu", "precision": precision})
    trained = {part: uncompiled(given[part]) for part in ("model", "task") if part in given}
    with use_device(hardware, RankInfo()) as device, keeping_forwards(trained.values()):
        strategy = _Planned(device, hardware, world_size, "cuda" in (device.torch.type, start.config.hardware.device))
        state, activations = _set_up(start, {**given, **trained}, strategy)
        with contextlib.closing(state.source):
            yield state, activations


def _set_up(start: Start, given: Mapping[str, Any], strategy: Strategy) -> tuple[TrainState, float]:
    """As a rank does it, but without compiling, and without calling a model that is not allocated."""
    initial = read_initial(start, strategy.ranks)
    state = settle(start, given, strategy, initial)
    check_data(state, start, initial)
    if "model" in given or (model := large_model_on_meta(state)) is None:
        build(state, given, start.resume, initial)
        check_parts(state, start)
        check_passes(state, start)
        with leaving_no_trace(state.learner, ()):
            activations = count_activations(state.learner.eval(), state.data, strategy.device)
    else:
        build_learner(state, {**given, "model": model}, None)
        flops, activations = costs_on_meta(state.learner, state.data)
        state.trial = TrialPass(flops_per_sample=flops)
        state.notes.append("the model is too large for a dry run to allocate, so it has not been tried on a batch")
        with on_meta_if_large():
            pairs = pair_with_base(state.config, state.learner, state.data)
        build_training(state, given, pairs, start.resume)
        check_parts(state, start)
    restore(state, start.resume and _without_tensors(start.resume), None)
    return state, activations


def _without_tensors(resume: Resume) -> Resume:
    """They may be too many for one machine."""
    light, state = (
        replace(resume),
        {k: v for k, v in resume.state.items() if k not in ("ema", "training_weights", "stream")},
    )
    state["phases"] = {name: dict(phase) for name, phase in state["phases"].items()}
    for phase in (state, *state["phases"].values()):
        phase["optimizer"] = phase["optimizer"] | {"state": {}}
    light.state = state
    return light


class _Planned(Strategy):
    """One process that stands for any number of ranks."""

    def __init__(self, device: Device, hardware: Hardware, world_size: int, is_on_cuda: bool) -> None:
        super().__init__(Ranks(RankInfo()), device, hardware)
        self.world_size, self.shards = world_size, count_shards(world_size, hardware)
        self.uses_blocks, self.is_on_cuda = self.shards > 1, is_on_cuda

    def distribute(
        self,
        module: nn.Module,
        blocks: Blocks,
        keep_replicated: Iterable[Tensor],
        ema_of: nn.Module | None,
        trial_passes: Iterable[Callable[[], Any]],
    ) -> None:
        self.blocks = blocks
        if not any(p.is_meta for p in module.parameters()):
            super().distribute(module, blocks, keep_replicated, ema_of, trial_passes)

    def prepare_optimizer(self, optimizer: Optimizer, label: str) -> None:
        if self.shards > 1:
            check_right_on_shards(optimizer, label, self.hardware)


def _summary(state: TrainState) -> dict[str, Any]:
    facts = {"data_fingerprint": state.data.fingerprint, "eval_group_size": state.evaluator.group_size}
    return {"status": "planned", "max_steps": state.plan.max_steps, **state.headline(), **state.compute(), **facts}
