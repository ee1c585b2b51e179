"""Lets a user's own Hydra application find `trainer_defaults` and the shipped options.

Hydra loads this in every application of the environment, so it imports nothing of ours.
"""

import re
import sys
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

_ROOT = Path(__file__).resolve().parents[2]


class TrainerSearchPath(SearchPathPlugin):
    """Adds the shipped configs for an application that uses us. In any other, `model=x` must not turn into a group."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        folders = [Path(entry.path.removeprefix("file://")) for entry in search_path.get_path() if entry.path]
        files = (file for folder in folders for file in folder.glob("*.yaml") if file.is_file())
        primaries = [text for file in files if b"trainer_defaults" in (text := file.read_bytes())]
        if not (primaries or "trainer.errors" in sys.modules):
            return
        conf = installed if (installed := _ROOT / "trainer" / "conf").is_dir() else _ROOT / "conf"
        if primaries and all(re.search(rb"(?m)^[^#\n]*[-\[,] *experiment:", text) for text in primaries):
            search_path.append("trainer", f"{WithoutExperiment.scheme()}://{conf}")
        search_path.append("trainer", f"file://{conf}")


class WithoutExperiment(ConfigSource):
    """Serves `trainer_defaults` to an application that lists `experiment` itself, as a group may stand only once."""

    @staticmethod
    def scheme() -> str:
        return "trainer-defaults"

    def load_config(self, config_path: str) -> ConfigResult:
        text = Path(self.path, "trainer_defaults.yaml").read_text(encoding="utf-8")
        config = OmegaConf.create(text.replace("  - experiment: null\n", ""))
        return ConfigResult(self.provider, self.full_path(), config, {"package": None})

    def is_config(self, config_path: str) -> bool:
        return config_path.removesuffix(".yaml") == "trainer_defaults"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return False

    def list(self, config_path: str, results_filter: object) -> list[str]:
        return []
