"""The run folder: its file names, its lock, and writes that are never half there. Imports no torch."""

import contextlib
import fcntl
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import yaml

from trainer.config.secrets import redact
from trainer.errors import UsageError
from trainer.files import disk_errors, make_unique, read_error, read_file, sync_folder, write_atomically
from trainer.storage import migrate

_CHECKPOINTS = "checkpoints"
SHARD_INDEX = "index.pt"  # in a sharded checkpoint, which is a folder
# A folder cannot replace another in one move, so the old one steps aside first, under the last of these names.
_BEST = ("best.pt", "best", ".best.replaced")


class Retention(NamedTuple):
    """Which checkpoints of steps are kept."""

    newest: int | None
    every: int | None = None
    spared: Collection[int] = ()

    def spares(self, checkpoint: Path) -> bool:
        """Whether it is kept however old it is. So is one of no step, such as the best."""
        step = step_of(checkpoint)
        return not (step and self.newest) or step in self.spared or bool(self.every and step % self.every == 0)

    def outdated(self, checkpoints: Sequence[Path]) -> list[Path]:
        """`checkpoints` are oldest first."""
        return [path for path in checkpoints[: -(self.newest or 1)] if not self.spares(path)]


class RunFolder:
    """One run's files. Anyone may read them; whoever writes holds the `lock`."""

    CONFIG, OVERRIDES, SUMMARY, METRICS = "config.yaml", "overrides.yaml", "summary.json", "metrics.jsonl"
    RECORDS = (CONFIG, OVERRIDES, SUMMARY, METRICS)
    LOCK, ERROR, ID = ".lock", "error.txt", ".run_id"
    CHECKPOINTS = _CHECKPOINTS
    PROFILE, TENSORBOARD, WANDB = "profile", "tensorboard", "wandb"
    SUBFOLDERS = (_CHECKPOINTS, "media", "predictions", PROFILE, TENSORBOARD, WANDB)

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def containing(cls, checkpoint: Path) -> "RunFolder | None":
        """The folder of the run that wrote `checkpoint`, if it still lies there."""
        return cls(checkpoint.parent.parent) if checkpoint.parent.name == _CHECKPOINTS else None

    # Reading. A file that is missing or damaged reads as empty.

    def holds_run(self) -> bool:
        return any((self.path / name).exists() for name in (*self.RECORDS, _CHECKPOINTS))

    def config(self) -> dict[str, Any]:
        config = read_file(self.path / self.CONFIG)
        return migrate.config(config) if migrate.is_whole_config(config) else {}

    def overrides(self) -> list[str] | None:
        """None if there is no record of them."""
        overrides: list[str] | None = redact(read_file(self.path / self.OVERRIDES))
        return overrides

    def summary(self) -> dict[str, Any]:
        return read_file(self.path / self.SUMMARY) or {}

    def last_logged_step(self) -> int | None:
        """The summary is written less often."""
        with contextlib.suppress(OSError), (self.path / self.METRICS).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2**16))
            return max(map(int, re.findall(rb'(?m)^\{"step": (\d+),', file.read())), default=None)
        return None

    def is_locked(self) -> bool | None:
        """Whether a process writes here now. None where the file system cannot tell."""
        try:
            with (self.path / self.LOCK).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return {BlockingIOError: True, FileNotFoundError: False}.get(type(error))
        return False

    def step_checkpoints(self) -> list[Path]:
        """Oldest first."""
        names = (path.name for path in self._checkpoint_files())
        found = (re.fullmatch(r"step_(\d+)(\.pt)?|\.step_(\d+)\.replaced", name) for name in names)
        ordered = sorted((int(match[1] or match[3]), not match[3], match[0]) for match in found if match)
        return [self.path / _CHECKPOINTS / name for *_, name in ordered]

    def best_checkpoint(self) -> Path | None:
        """If a kill has left two, it is the later."""
        found = [path for path in self._checkpoint_files() if path.name in _BEST]
        return max(found, key=lambda path: (path.name != _BEST[-1], path.stat().st_mtime_ns), default=None)

    def has_checkpoint(self) -> bool:
        return bool(self.step_checkpoints() or self.best_checkpoint())

    def _checkpoint_files(self) -> list[Path]:
        try:
            return list((self.path / _CHECKPOINTS).iterdir())  # glob would take an unreadable folder for an empty one
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise read_error(self.path / _CHECKPOINTS, error) from None

    # Claiming

    def refuse_overwrite(self) -> None:
        if self.holds_run():
            raise UsageError(
                f"{self.path} already holds a run. Continue it with resume=auto, or choose another folder."
            )

    @contextlib.contextmanager
    def lock(self, numbered: bool = False) -> Iterator["RunFolder"]:
        """Makes the folder, if `numbered` under a name that is not taken, and keeps other processes from writing it.

        The lock dies with its process, so a killed run leaves nothing to clean up.
        """
        try:
            self.path = make_unique(self.path) if numbered else self.path
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / self.LOCK).touch()
        except OSError as error:
            fix = "Set hydra.run.dir"
            if self.has_checkpoint():  # it is resumed in place, where that key is refused
                newest = [self.best_checkpoint(), *self.step_checkpoints()][-1]
                fix = f"Make it writable, or go on in a new folder with resume={newest}"
            raise UsageError(f"Cannot write to the run folder {self.path}: {error.strerror}. {fix}.") from None
        # filelock's other kind of lock would outlive a killed run.
        lock = filelock.FileLock(self.path / self.LOCK, timeout=0.2, fallback_to_soft=False)  # outlasts an `is_locked`
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"{self.path} is in use by another process. Stop that one first.") from None
        except (OSError, NotImplementedError):
            pass  # a file system without locks
        try:
            yield self
        finally:
            lock.release()

    # Writing records

    def own_id(self) -> str:
        """What tells this run from others in a mirror. It is made when it is first asked for."""
        if not (self.path / self.ID).exists():
            with self._writing(self.ID) as file:
                file.write(uuid.uuid4().hex.encode())
        return (self.path / self.ID).read_text()

    def write_config(self, config: Mapping[str, Any]) -> None:
        self._write_yaml(self.CONFIG, config)

    def write_overrides(self, overrides: list[str]) -> None:
        self._write_yaml(self.OVERRIDES, overrides)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        with self._writing(self.SUMMARY) as file:
            file.write(json.dumps(strict_json(redact(summary)), indent=2, allow_nan=False).encode() + b"\n")

    def write_error(self, text: str | None) -> None:
        """None removes the error of an earlier attempt."""
        if text is None:
            with disk_errors(path := self.path / self.ERROR):
                path.unlink(missing_ok=True)
        else:
            with self._writing(self.ERROR) as file:
                file.write(f"{text}\n".encode(errors="replace"))

    def writing_media(self, step: int, name: str, suffix: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Whatever the name, the file lies in media/."""
        stem = re.sub(r"[^\w-]", "_", name)[:60]
        return self._writing(f"media/{stem}_{step:08d}.{suffix}")

    def writing_predictions(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self._writing(f"predictions/{name}")

    def _write_yaml(self, name: str, content: Any) -> None:
        with self._writing(name) as file:
            file.write(yaml.safe_dump(redact(content), sort_keys=False, allow_unicode=True).encode())

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[IO[bytes]]:
        with disk_errors(path := self.path / name):
            path.parent.mkdir(exist_ok=True)
            with write_atomically(path) as file:
                yield file

    # Writing checkpoints

    def checkpoint_path(self, step: int | None, is_sharded: bool) -> Path:
        """Of that step's checkpoint, or for None of the best."""
        name = "best" if step is None else f"step_{step:08d}"
        return self.path / _CHECKPOINTS / (name if is_sharded else f"{name}.pt")

    def partial_path(self, checkpoint: Path, step: int) -> Path:
        """Where the ranks write a sharded checkpoint until it is whole."""
        return checkpoint.with_name(f".{checkpoint.name}.{step}.partial")

    def commit_folder(self, partial: Path, checkpoint: Path) -> None:
        if checkpoint.exists():
            _erase(replaced := checkpoint.with_name(f".{checkpoint.name}.replaced"))
            checkpoint.replace(replaced)
        partial.replace(checkpoint)
        sync_folder(checkpoint.parent)

    def remove_superseded(self, checkpoint: Path) -> None:
        """Removes what `checkpoint` has replaced: the same one as a file or as a folder, or set aside."""
        name = checkpoint.stem
        for other in self._checkpoint_files():
            if other != checkpoint and other.name in (name, f"{name}.pt", f".{name}.replaced"):
                _remove(other)

    def keep_best(self, step: int) -> None:
        """Copies the best checkpoint, which is of that step, to a name that nothing replaces."""
        if (best := self.best_checkpoint()) is None:
            return
        kept = best.with_name(f"best_of_step_{step:08d}{'' if best.is_dir() else '.pt'}")
        if not kept.exists():
            _erase(partial := self.partial_path(kept, step))
            (shutil.copytree if best.is_dir() else shutil.copyfile)(best, partial)
            self.commit_folder(partial, kept)

    def prune(self, retention: Retention) -> None:
        for old in retention.outdated(self.step_checkpoints()):
            _remove(old)

    def tidy(self, damaged: list[Path]) -> None:
        """Removes what a killed writer left, and sets the `damaged` checkpoints aside."""
        for path in self._checkpoint_files():
            if path.match(".*.partial"):
                _erase(path)
            elif path in damaged:
                _erase(path.with_suffix(".damaged"))
                path.replace(path.with_suffix(".damaged"))
        for aside in [path for path in self._checkpoint_files() if path.match(".*.replaced")]:
            path = aside.with_name(aside.stem[1:])
            _remove(aside) if path.exists() or path.with_suffix(".pt").exists() else aside.replace(path)


def step_of(checkpoint: Path) -> int | None:
    """None for any but the checkpoint of a step."""
    match = re.match(r"\.?step_(\d+)", checkpoint.name)
    return int(match[1]) if match else None


def is_checkpoint(path: Path) -> bool:
    """Whether `path` names one checkpoint, and not a run folder."""
    is_missing_one = not path.exists() and path.parent.name == _CHECKPOINTS
    return path.suffix == ".pt" or (path / SHARD_INDEX).is_file() or is_missing_one


def is_run_folder(path: Path) -> bool:
    return path.is_dir() and not (path / SHARD_INDEX).is_file()


def tested_step(summary: Mapping[str, Any]) -> int | None:
    """The step of the weights that a run's test score describes, if it has one."""
    is_tested = any(name.startswith("test/") for name in summary) and summary.get("status") == "finished"
    return int((summary.get("best") or summary)["step"]) if is_tested else None


def strict_json(value: Any) -> Any:
    """`value` with null for each number that JSON has no word for."""
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _erase(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _remove(checkpoint: Path) -> None:
    """At once, as seen by a run that resumes after a kill."""
    _erase(checkpoint.replace(checkpoint.with_name(".removed.partial")))
