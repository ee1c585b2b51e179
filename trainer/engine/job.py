"""What is handed to the ranks of a run, and what comes back. Plain data; imports no torch."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainer.config.schema import Config
from trainer.engine.stop import QUIET, Stop


@dataclass(frozen=True)
class InSweep:
    number: int
    name: str  # the overrides in which the jobs differ
    group: str
    marker: Path
    parallel: bool


@dataclass
class Job:
    config: Config
    overrides: list[str]
    notes: list[str]
    folder: Path
    folder_is_named: bool  # else a taken name gets a number
    command: str  # how the user starts us
    source: Path | None = None  # the folder or checkpoint to resume
    owns_folder: bool = False  # what is in the folder is an earlier attempt at this job
    given: dict[str, Any] = field(default_factory=dict)  # model, train, val
    sweep: InSweep | None = None
    started: float = field(default_factory=time.time)

    @property
    def in_place(self) -> bool:
        return self.source == self.folder

    def new_stop(self) -> Stop:
        limit = self.config.train.time_limit
        return Stop(None if limit is None else self.started + limit, self.sweep.marker if self.sweep else None)


@dataclass
class Outcome:
    status: Literal["finished", "stopped", "failed", "refused", "planned", "not started"]
    folder: Path | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    stop: int = 0
    error: str = ""  # one line
    report: str = ""  # what to show for it; empty on ranks that only followed another's error
    exception: Exception | None = None
    signals: frozenset[int] = frozenset()
    trained_here: bool = False  # in this process, on the very objects that were given

    @property
    def exit_status(self) -> int:
        if self.status in ("stopped", "not started") and self.stop > QUIET:
            return self.stop
        return {"failed": 1, "refused": 2}.get(self.status, 0)
