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
    stage: Literal["tuning", "confirming", "ladder", "unused"]
    length: float = 1  # as a multiple of the run's own
    rung: int = 0  # of the ladder; 0 is the size at which the candidates are tuned


class Tuned(msgspec.Struct):
    """Where a candidate's tuning has got to."""

    values: dict[str, int | float]
    edges: list[str]  # the keys whose best value lacks a worse neighbour


class ForecastRun(msgspec.Struct):
    """The run whose loss is forecast for one candidate."""

    overrides: list[str]
    parameters: int
    flops: float


class Trials(msgspec.Struct):
    """The whole file. Candidates go by their overrides as one string, and the first is the baseline."""

    candidates: dict[str, Tuned] = {}
    runs: dict[str, Purpose] = {}  # by folder, from the moment that they are handed to the launcher
    seeds: list[int] = []  # the fresh ones
    is_complete: bool = False
    configs: dict[str, dict[str, Any]] = {}  # of every candidate so far, which a later command may not change
    ladder: list[list[str]] = []  # the overrides of each further rung
    forecasts: dict[str, ForecastRun] = {}  # by candidate
    program: list[str] = []  # the words that come before the overrides in a command
    over: str | None = None  # the key whose values are repeats
    repeats: list[str] = []  # those values
    allow_unequal_data: bool = False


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
