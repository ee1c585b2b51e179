"""What a run would be, worked out in this process without running it."""

from pathlib import Path
from typing import Any

from trainer.build.run import build
from trainer.config.schema import Config
from trainer.engine.state import TrainState
from trainer.parallel.device import use_device
from trainer.parallel.launcher import RankInfo
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy
from trainer.storage.resume import Start

_HERE: dict[str, Any] = {"dry_run": True, "resume": None, "train.grad_accum": None, "train.batch_size": None}
_HERE |= {"hardware.device": "cpu", "hardware.precision": "fp32", "hardware.compile": False, "hardware.workers": 0}


def planned_summary(state: TrainState) -> dict[str, Any]:
    facts = {"data_fingerprint": state.data.fingerprint, "eval_group_size": state.evaluator.group_size}
    return {"status": "planned", "max_steps": state.plan.max_steps, **state.headline(), **state.compute(), **facts}


def plan_here(config: Config, stated: set[str], batch_size: int) -> dict[str, Any]:
    """The summary of a dry run on one CPU, at that effective batch."""
    config = config.with_values(_HERE | {"train.effective_batch_size": batch_size})
    with use_device(config.hardware, RankInfo()) as device:
        strategy = Strategy(Ranks(RankInfo()), device, config.hardware)
        state = build(Start(config, [], [], Path(), False, stated=stated), {}, strategy, None)
    state.batches.close()
    return planned_summary(state)
