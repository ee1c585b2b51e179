"""The run folder: one writer, and no file that is ever half there. Imports no torch."""

import contextlib
import errno
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import filelock
import yaml

from trainer.errors import UsageError
from trainer.files import make_unique, write_atomically, write_error
from trainer.secrets import redact
from trainer.tracking.tracker import EVALUATION_PREFIXES, RunInfo, Tracker

if TYPE_CHECKING:
    import numpy as np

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
        try:
            self.path = make_unique(path) if unique else path
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / ".lock").touch()
        except OSError as error:
            raise UsageError(f"Cannot write to the run folder {path}: {error.strerror}. Set hydra.run.dir.") from None
        # filelock's other kind of lock would outlive a killed run.
        self._lock = filelock.FileLock(self.path / ".lock", blocking=False, fallback_to_soft=False)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"{self.path} is in use by another process. Stop that one first.") from None
        except (OSError, NotImplementedError):
            pass  # a file system without locks

    def write(self, name: str, content: Any) -> None:
        """Writes plain data as JSON or YAML, by the name's suffix."""
        if name.endswith(".json"):
            text = json.dumps(strict(redact(content)), indent=2, allow_nan=False) + "\n"
        else:
            text = yaml.safe_dump(redact(content), sort_keys=False, allow_unicode=True)
        with self.writing(name) as file:
            file.write(text.encode())

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        path = self.path / name
        with _disk_errors(path):
            path.parent.mkdir(exist_ok=True)
            with write_atomically(path) as file:
                yield file

    def close(self) -> None:
        self._lock.release()


class FolderTracker(Tracker):
    """Keeps a run's config, metrics, summary, media and predictions in its folder."""

    def __init__(self, folder: RunFolder, overrides: list[str], continues: bool) -> None:
        self._folder, self._overrides, self._continues = folder, overrides, continues
        self._path = folder.path / "metrics.jsonl"
        self._metrics: Any = None

    def start(self, run: RunInfo) -> None:
        """Keeps the lines of metrics up to the checkpoint. The rest will be written again."""
        self._folder.write("overrides.yaml", self._overrides)
        self._folder.write("config.yaml", run.config)
        with _disk_errors(self._path):
            (self._folder.path / "error.txt").unlink(missing_ok=True)
            self._metrics = self._path.open("a+b", buffering=0)
            lines = _lines_backwards(self._metrics) if self._continues else ()
            self._metrics.truncate(next((end for end, line in lines if _is_before(line, run)), 0))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        line = json.dumps(strict({"step": step, **metrics}), allow_nan=False).encode() + b"\n"
        with _disk_errors(self._path):
            if (written := self._metrics.write(line)) < len(line):
                self._metrics.truncate(self._metrics.tell() - written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def log_text(self, step: int, name: str, text: str) -> None:
        with self._folder.writing(_media_name(step, name, "txt")) as file:
            file.write(text.encode(errors="replace"))

    def log_image(self, step: int, name: str, image: "np.ndarray") -> None:
        from PIL import Image

        with self._folder.writing(_media_name(step, name, "png")) as file:
            Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(file, "PNG")

    def write_predictions(self, name: str, tensors: Mapping[str, Any]) -> None:
        from safetensors.torch import save

        with self._folder.writing(f"predictions/{name}.safetensors") as file:
            file.write(save({key: tensor.contiguous() for key, tensor in tensors.items()}))

    def update_summary(self, summary: Mapping[str, Any]) -> None:
        self._folder.write("summary.json", summary)

    def flush(self) -> None:
        with _disk_errors(self._path):
            os.fsync(self._metrics.fileno())

    def finish(self, summary: Mapping[str, Any], best_checkpoint: Path | None, hurry: bool) -> None:
        if self._metrics is not None:
            self._metrics.close()


@contextlib.contextmanager
def _disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from None


def _media_name(step: int, name: str, suffix: str) -> str:
    """Whatever the name, the file lies in media/."""
    stem = re.sub(r"[^\w-]", "_", name)[:60]
    return f"media/{stem}_{step:08d}.{suffix}"


def _is_before(line: bytes, run: RunInfo) -> bool:
    """Whether the line was logged before the checkpoint that the run goes on from. A test's never is."""
    try:
        record = json.loads(line)
        is_evaluation = any(name.startswith(EVALUATION_PREFIXES) for name in record)
        return "test/loss" not in record and record["step"] <= (run.evaluated_step if is_evaluation else run.step)
    except (ValueError, KeyError, TypeError, AttributeError):
        return False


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
