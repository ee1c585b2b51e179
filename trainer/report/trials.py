"""comparison.json, in which `hydra/sweeper=compare` tells the report what each run in its folder was for."""

import re
from pathlib import Path
from typing import Any, Literal

import msgspec

from trainer.errors import UsageError
from trainer.files import read_file

FILE = "comparison.json"


class Purpose(msgspec.Struct, frozen=True):
    """Why a run was made. It is unused if a later command, with other settings, had no need of it."""

    candidate: str
    stage: Literal["tuning", "confirming", "unused"]
    length: float = 1  # as a multiple of the run's own


class Tuned(msgspec.Struct):
    """Where a candidate's tuning has got to."""

    values: dict[str, int | float]
    edges: list[str]  # the keys whose best value lacks a worse neighbour


class Trials(msgspec.Struct):
    """The whole file. Candidates go by their overrides as one string, and the first is the baseline."""

    candidates: dict[str, Tuned] = {}
    runs: dict[str, Purpose] = {}  # by folder, from the moment that they are handed to the launcher
    seeds: list[int] = []  # the fresh ones
    is_complete: bool = False
    configs: dict[str, dict[str, Any]] = {}  # of every candidate so far, which a later command may not change


def read_trials(folder: Path) -> Trials | None:
    """Returns None if `folder` holds no comparison."""
    if not (folder / FILE).is_file():
        return None
    try:
        return msgspec.convert(read_file(folder / FILE), Trials)
    except msgspec.ValidationError:
        raise UsageError(f"{folder / FILE} is damaged. Restore it, or compare in another folder.") from None


def short_name(candidate: str) -> str:
    """Returns `gmuon seed=1` for `optimizer=gmuon seed=1`."""
    return re.sub(r"(?<!\S)(optimizer|scheduler|model)=", "", candidate)
