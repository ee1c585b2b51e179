"""A job: what is handed to the ranks of a run, and what comes back. Imports no torch."""

import contextlib
import functools
import inspect
import itertools
import os
import shlex
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from trainer.config.compose import Composer
from trainer.config.hydra_bridge import HydraJob
from trainer.config.layers import BESIDE_GIVEN_DATA, Request, Typed, flatten, merge
from trainer.config.roles import is_users_own
from trainer.config.schema import Config
from trainer.errors import UsageError
from trainer.files import is_url, make_unique
from trainer.parallel.launcher import RankInfo, launcher_rank
from trainer.parallel.stop import QUIET, Stop
from trainer.start.decide import Start, decide
from trainer.storage.mirror import Mirror
from trainer.storage.run_folder import RunFolder
from trainer.storage.uploader import Uploader
from trainer.tracking.console import say

_LOCATIONS = ("--config-path", "--config-dir", "--config-name", "-cp", "-cd", "-cn")


@dataclass(frozen=True)
class Caller:
    """Who starts a job: a command, or a script through `trainer.fit`."""

    command: str  # what the user types before the overrides
    given: Mapping[str, Any] = field(default_factory=dict)  # the script's objects: model, task, train, val, test
    has_config: bool = False  # the script handed over a config, not overrides
    sets_up_logging: bool = True  # by hydra.job_logging


@dataclass(frozen=True)
class SweepMember:
    """What a job knows of its sweep."""

    number: int
    name: str  # the overrides in which the jobs differ
    group: str  # the sweep's name, for trackers
    marker: Path  # the file that tells all jobs to stop
    parallel: bool

    @property
    def has_siblings(self) -> bool:
        return self.name != f"job {self.number}" or self.number > 0


@dataclass(frozen=True)
class Job:
    """One run, as it is handed to its ranks."""

    start: Start
    command: str  # how the user starts us
    given: Mapping[str, Any]  # the objects given to `trainer.fit`
    sweep: SweepMember | None = None
    hydra: HydraJob = field(default_factory=lambda: HydraJob(None, False))  # for a rank in another process to enter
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


def program() -> str:
    """How the user has started this process, for a command that continues a run."""
    script = Path(sys.argv[0])
    if script.suffix != ".py" or script.name == "__main__.py":
        return "trainer-train"
    launcher = "python"
    if "TORCHELASTIC_RUN_ID" in os.environ and (rank_info := launcher_rank()):
        nodes = (
            f" --nnodes {rank_info.world_size // rank_info.local_world_size}"
            if rank_info.world_size > rank_info.local_world_size
            else ""
        )
        launcher = f"torchrun{nodes} --nproc-per-node {rank_info.local_world_size}"
    return f"{launcher} {shlex.quote(sys.argv[0])}"


def command_words() -> list[str]:
    """The same, with the flags that say where this command has found its configs."""
    flags = [word for flag, value in itertools.pairwise(sys.argv) if flag in _LOCATIONS for word in (flag, value)]
    return [
        *shlex.split(program()),
        *flags,
        *(word for word in sys.argv if word.partition("=")[0] in _LOCATIONS and "=" in word),
    ]


def is_rank_zero() -> bool:
    """Whether this process is alone, or rank 0 of a launcher such as torchrun."""
    return (launcher_rank() or RankInfo()).rank == 0


def prepare(
    request: Request, composer: Composer, folder: Path, is_named: bool, caller: Caller, sweep: SweepMember | None = None
) -> Job | Outcome:
    """The job to run, or the outcome of a run that `resume=auto` found finished.

    `is_named` says that the user chose the folder's name, which is then never given a number.
    """
    started = time.time()
    with contextlib.chdir(composer.cwd):  # typed paths start there, also under hydra.job.chdir
        request = _with_own_mirror(_with_given(request, caller), folder, sweep)
        if is_url(request.resume) and not is_named:
            if launcher_rank() is not None:
                raise UsageError(
                    "Under a launcher, resume=URL needs a folder that all ranks know. Add hydra.run.dir=FOLDER."
                )
            folder = folder if not RunFolder(folder).holds_run() else make_unique(folder)
        start = decide(request, folder, is_named, sweep is not None, composer.request)
    if start.finished is not None:
        if is_rank_zero():
            if url := start.config.checkpoint.mirror:  # it may have been out of reach
                with RunFolder(start.folder).lock() as finished:
                    Uploader(Mirror(url), finished, say).finish(hurry=False)
            say(f"Finished already: {folder}" if sweep else f"Nothing to do: the run in {folder} is finished.")
        return Outcome("finished", start.folder, start.finished)
    return Job(start, caller.command, caller.given, sweep, HydraJob.current(caller.sets_up_logging), started)


def _with_own_mirror(request: Request, folder: Path, sweep: SweepMember | None) -> Request:
    """The jobs of a sweep are mirrored below its URL, under the names of their folders."""
    url = merge(request, strict=False).values["checkpoint"].get("mirror") if sweep and sweep.has_siblings else None
    if not isinstance(url, str):
        return request
    return replace(request, typed=[*request.typed, Typed("checkpoint.mirror", f"{url.rstrip('/')}/{folder.name}", "")])


def _with_given(request: Request, caller: Caller) -> Request:
    """Objects given to `trainer.fit` replace their options."""
    beside = tuple(f"data.{key}" for key in BESIDE_GIVEN_DATA)
    for group, key in (("model", "model"), ("data", "train"), ("task", "task")):
        if key not in caller.given:
            continue
        keys = [t.key for t in request.typed if t.key.split(".")[0] == group and not t.key.startswith(beside)]
        for name, value in request.unlike_cfg.items():
            is_its_own = name.partition(".")[0] == group and not name.startswith(beside)
            if (is_its_own or is_users_own(name)) and name not in (t.key for t in request.typed):
                raise UsageError(
                    f"The run has {name}={value}, but Hydra has given your script what its primary config says, and "
                    f"from that it may have built the {group}. Add {name}={value} to the command."
                )
        node = _node_of(caller.given[key])
        if caller.has_config:  # the script may have built the object from these values, so they are recorded
            node |= {name: value for name, value in merge(request).values[group].items() if name != "_target_"}
            layers = [replace(layer, values=layer.values | {group: None}) for layer in request.layers]
            typed = [t for t in request.typed if t.key.split(".")[0] != group or t.key.startswith(beside)]
            request = replace(request, layers=layers, typed=typed, picked=request.picked - {group})
        elif keys or group in request.picked:
            raise UsageError(f"{(keys or [group])[0]} has no effect: the {group} is given as an object. Leave it out.")
        request = replace(request, base=request.base | {group: node}, choices=request.choices | {group: "given"})
    parts = {f"hooks.{name}": hook for name, hook in caller.given.get("hooks", {}).items()}
    parts |= {"data.collate": caller.given["collate"]} if "collate" in caller.given else {}
    configured = [key for key, value in flatten(merge(request, strict=False).values) if value is not None]
    for key, part in parts.items():
        if any(f"{other}.".startswith(f"{key}.") for other in configured):
            raise UsageError(f"{key} is in the config, and was given to trainer.fit too. Drop one of them.")
        request = replace(request, typed=[*request.typed, Typed(key, _node_of(part), "")])
    return request


def _node_of(given: Any) -> dict[str, Any]:
    """What the config says in place of that object."""
    given = given.func if isinstance(given, functools.partial) else given
    return {"given": (given if inspect.isroutine(given) else type(given)).__qualname__}
