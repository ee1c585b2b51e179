"""A job: what is handed to the ranks of a run, and what comes back. Imports no torch."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from trainer.checkpoint.resume import Start, decide
from trainer.config.compose import Composer
from trainer.config.layers import Request
from trainer.config.schema import Config
from trainer.errors import UsageError
from trainer.stop import QUIET, Stop

_BESIDE_GIVEN = ("data.collate", "data.test", "data.val_sets")


@dataclass(frozen=True)
class InSweep:
    number: int
    name: str  # the overrides in which the jobs differ
    group: str
    marker: Path
    parallel: bool


@dataclass(frozen=True)
class Job:
    """One run, as it is handed to its ranks."""

    start: Start
    command: str  # how the user starts us
    given: Mapping[str, Any]  # the objects given to `trainer.fit`: model, train, val
    sweep: InSweep | None = None
    started: float = field(default_factory=time.time)

    @property
    def config(self) -> Config:
        return self.start.config

    def noting(self, note: str) -> "Job":
        """The same job, with one more note in its plan."""
        return replace(self, start=replace(self.start, notes=[*self.start.notes, note]))

    def new_stop(self) -> Stop:
        limit = self.config.train.time_limit
        return Stop(None if limit is None else self.started + limit, self.sweep.marker if self.sweep else None)


@dataclass
class Outcome:
    """How a job went."""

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


def prepare(
    composer: Composer,
    lines: Sequence[str],
    folder: Path,
    folder_is_named: bool,
    command: str,
    sweep: InSweep | None = None,
    given: Mapping[str, Any] | None = None,
) -> Job | Outcome:
    """The job to run, or the outcome of a run that `resume=auto` found finished."""
    request = _with_given(composer.request(lines), given or {})
    start = decide(request, folder, folder_is_named, sweep is not None, composer.request)
    if start.finished is not None:
        return Outcome("finished", start.folder, start.finished)
    return Job(start, command, given or {}, sweep)


def _with_given(request: Request, given: Mapping[str, Any]) -> Request:
    """Objects given to `trainer.fit` take the place of their options."""
    for group, key in (("model", "model"), ("data", "train")):
        if key not in given:
            continue
        keys = [t.key for t in request.typed if t.key.split(".")[0] == group and not t.key.startswith(_BESIDE_GIVEN)]
        if keys or group in request.picked:
            raise UsageError(f"{(keys or [group])[0]} has no effect: the {group} is given as an object. Leave it out.")
        base = request.base | {group: {"given": type(given[key]).__qualname__}}
        request = replace(request, base=base, choices=request.choices | {group: "given"})
    return request
