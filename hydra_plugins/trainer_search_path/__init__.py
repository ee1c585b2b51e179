"""Lets a user's own Hydra application find `trainer_defaults` and the shipped options.

Hydra loads this in every application of the environment, so it imports nothing of ours.
"""

import sys
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

_ROOT = Path(__file__).resolve().parents[2]


class TrainerSearchPath(SearchPathPlugin):
    """Adds the shipped configs for an application that uses us. In any other, `model=x` must not turn into a group."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        folders = [Path(entry.path.removeprefix("file://")) for entry in search_path.get_path() if entry.path]
        files = (file for folder in folders for file in folder.glob("*.yaml") if file.is_file())
        if "trainer.errors" in sys.modules or any(b"trainer_defaults" in file.read_bytes() for file in files):
            installed = _ROOT / "trainer" / "conf"
            search_path.append("trainer", f"file://{installed if installed.is_dir() else _ROOT / 'conf'}")
