"""What a run would be, worked out in this process: with no further rank, no GPU and no folder."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from trainer.build.coordinate_check import coordinate_check
from trainer.build.describe import describe, draw_schedule
from trainer.build.run import build
from trainer.config.schema import Config
from trainer.engine.state import TrainState
from trainer.launch.failure import failure
from trainer.launch.given_model import keeping_forwards
from trainer.launch.job import Job, Outcome
from trainer.launch.trackers import chosen_trackers
from trainer.parallel.device import use_device
from trainer.parallel.launcher import RankInfo
from trainer.parallel.planned import Planned
from trainer.parallel.ranks import Ranks
from trainer.secrets import redact
from trainer.storage.reopen import reopen
from trainer.storage.resume import Start
from trainer.torch_internals import uncompiled
from trainer.tracking.console import say

_LIGHT = {
    "dry_run": True,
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
        with _planned(job.start, job.given, world_size) as (start, state):
            say(f"{redact(describe(state, start.notes, brief=False))}\n\n{draw_schedule(state)}")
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
    with _planned(Start(config, [], [], Path(), False, stated=stated), {}, 1) as (_, state):
        return _summary(state)


@contextlib.contextmanager
def _planned(start: Start, given: Mapping[str, Any], world_size: int) -> Iterator[tuple[Start, TrainState]]:
    hardware = start.config.hardware.model_copy(update={"workers": 0})
    is_missing = {"cuda": not torch.cuda.is_available(), "mps": not torch.backends.mps.is_available()}
    if is_missing.get(hardware.device):
        precision = "bf16" if (hardware.device, hardware.precision) == ("cuda", "auto") else hardware.precision
        hardware = hardware.model_copy(update={"device": "cpu", "precision": precision})
    trained = {part: uncompiled(given[part]) for part in ("model", "task") if part in given}
    with use_device(hardware, RankInfo()) as device, keeping_forwards(trained.values()):
        strategy = Planned(device, hardware, world_size, "cuda" in (device.torch.type, start.config.hardware.device))
        start, resumption = reopen(start, strategy.ranks, world_size)
        state = build(start, {**given, **trained}, strategy, resumption)
        with contextlib.closing(state.batches):
            yield start, state


def _summary(state: TrainState) -> dict[str, Any]:
    facts = {"data_fingerprint": state.data.fingerprint, "eval_group_size": state.evaluator.group_size}
    return {"status": "planned", "max_steps": state.plan.max_steps, **state.headline(), **state.compute(), **facts}
