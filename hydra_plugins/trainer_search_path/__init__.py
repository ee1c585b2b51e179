"""Lets a user's own Hydra application find `trainer_defaults` and the shipped options.

Hydra loads this in every application of the environment, so it imports nothing of ours.
"""

import re
import sys
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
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
            # A group may stand in the defaults only once, so ours gives way.
            ours = (conf / "trainer_defaults.yaml").read_text(encoding="utf-8").replace("  - experiment: null\n", "")
            ConfigStore.instance().store("trainer_defaults", OmegaConf.create(ours))
            search_path.append("trainer", "structured://")
        search_path.append("trainer", f"file://{conf}")
