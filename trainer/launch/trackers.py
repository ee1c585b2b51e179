"""The trackers that a config asks for."""

from typing import Any

from trainer.config.instantiate import instantiate
from trainer.config.schema import Config
from trainer.tracking.wandb import WandbTracker


def chosen_trackers(config: Config) -> list[Any]:
    own = [] if config.tracker is None else [instantiate(config.tracker, "tracker")]
    return [WandbTracker(config.wandb.model_dump()), *own]
