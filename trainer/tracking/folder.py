"""The run folder: one writer, and no file that is ever half there. Imports no torch."""

import contextlib
import errno
import fcntl
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import yaml

from trainer.errors import RunError, UsageError
from trainer.files import make_unique, write_atomically
from trainer.secrets import redact

_RUN_FILES = ("overrides.yaml", "config.yaml", "summary.json", "metrics.jsonl", "checkpoints")


def holds_run(path: Path) -> bool:
    return any((path / name).exists() for name in _RUN_FILES)


def refuse_overwrite(path: Path) -> None:
    if holds_run(path):
        raise UsageError(f"{path} already holds a run. Continue it with resume=auto, or choose another folder.")


def strict(value: Any) -> Any:
    """`value` with null for each number that JSON has no word for."""
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class RunFolder:
    """A locked folder. The lock dies with its process, so a killed run leaves nothing to clean up."""

    def __init__(self, path: Path, unique: bool = False) -> None:
        self._metrics: IO[bytes] | None = None
        try:
            if not unique:
                path.mkdir(parents=True, exist_ok=True)
            self.path = make_unique(path) if unique else path
            self._lock = (self.path / ".lock").open("ab")
        except OSError as error:
            raise UsageError(f"Cannot write to the run folder {path}: {error.strerror}. Set hydra.run.dir.") from None
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by loader workers
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # other errors: a file system without locks
                self._lock.close()
                raise UsageError(f"{self.path} is in use by another process. Stop that one first.") from None

    def write(self, name: str, content: Any) -> None:
        if name.endswith(".json"):
            text = json.dumps(strict(redact(content)), indent=2, allow_nan=False) + "\n"
        else:
            text = yaml.safe_dump(redact(content), sort_keys=False, allow_unicode=True)
        with self._disk_errors(name), write_atomically(self.path / name) as file:
            file.write(text.encode())

    def open_metrics(self, step: int, evaluated_step: int) -> None:
        """Keeps the lines up to a checkpoint; the rest will be written again."""
        (self.path / "error.txt").unlink(missing_ok=True)
        with self._disk_errors("metrics.jsonl"):
            self._metrics = (self.path / "metrics.jsonl").open("a+b", buffering=0)
            keep = 0
            for end, line in _lines_backwards(self._metrics):
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    record = json.loads(line)
                    if record["step"] <= (step if "train/loss" in record else evaluated_step):
                        keep = end
                        break
            self._metrics.truncate(keep)

    def append(self, record: Mapping[str, Any]) -> None:
        assert self._metrics is not None
        line = json.dumps(record, allow_nan=False).encode() + b"\n"
        with self._disk_errors("metrics.jsonl"):
            if (written := self._metrics.write(line)) < len(line):
                self._metrics.truncate(self._metrics.tell() - written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def sync_metrics(self) -> None:
        assert self._metrics is not None
        with self._disk_errors("metrics.jsonl"):
            os.fsync(self._metrics.fileno())

    def close(self) -> None:
        if self._metrics is not None:
            self._metrics.close()
        self._lock.close()

    @contextlib.contextmanager
    def _disk_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write {self.path / name}: {error.strerror}. Free some disk space and resume."
            ) from None


def _lines_backwards(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """The whole lines from the last to the first, each with the offset of its end. Reads only as far as asked."""
    start, text = file.seek(0, os.SEEK_END), b""
    while start or text:
        cut = text.rfind(b"\n", 0, len(text) - 1) + 1
        if cut == 0 and start:
            size = min(start, 1 << 16)
            start = file.seek(start - size)
            text = file.read(size) + text
            continue
        if text.endswith(b"\n"):
            yield start + len(text), text[cut:]
        text = text[:cut]
