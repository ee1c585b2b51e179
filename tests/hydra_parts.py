"""What a user's Hydra project has beside its configs. Ranks import this module too."""

import logging
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.utils import get_original_cwd

seen = []


@dataclass
class Server:
    port: int = 80
    root: Path = Path("/srv")


@dataclass(frozen=True)
class Locked:
    level: int = 1


@dataclass
class Primary:
    defaults: list = field(default_factory=lambda: ["trainer_defaults", "_self_"])
    server: Server = field(default_factory=Server)
    locked: Locked = field(default_factory=Locked)
    train: dict = field(default_factory=lambda: {"max_steps": 5})


class Spy:
    def after_update(self, run):
        places = Path.cwd(), get_original_cwd(), HydraConfig.get().runtime.output_dir
        logging.getLogger(__name__).info("in %s from %s for %s, %s", *places, os.environ.get("TOY_MOOD"))


class Events(Callback):
    def on_run_start(self, config, **_):
        seen.append("run start")

    def on_multirun_start(self, config, **_):
        seen.append("multirun start")

    def on_job_start(self, config, **_):
        seen.append("job start")

    def on_job_end(self, config, job_return, **_):
        seen.append(job_return.return_value.status)

    def on_run_end(self, config, **_):
        seen.append("run end")

    def on_multirun_end(self, config, **_):
        seen.append("multirun end")


def slow_data(flag):
    """Stands for text that takes long to tokenise."""
    Path(flag).touch()
    time.sleep(600)
