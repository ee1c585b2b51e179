"""The tracker that keeps a run's records in its folder."""

import base64
import errno
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from trainer.files import disk_errors
from trainer.storage.run_folder import RunFolder, strict_json
from trainer.tracking.tracker import EVALUATION_PREFIXES, RunInfo, Tracker

if TYPE_CHECKING:
    import numpy as np


class FolderTracker(Tracker):
    """Keeps a run's config, metrics, summary, media and predictions in its folder."""

    def __init__(self, folder: RunFolder, overrides: list[str], continues: bool) -> None:
        self._folder, self._overrides, self._continues = folder, overrides, continues
        self._path = folder.path / folder.METRICS
        self._metrics: Any = None

    def start(self, run: RunInfo) -> None:
        """Keeps the lines of metrics up to the checkpoint. The rest will be written again."""
        self._folder.write_overrides(self._overrides)
        self._folder.write_config(run.config)
        self._folder.write_error(None)
        with disk_errors(self._path):
            self._metrics = self._path.open("a+b", buffering=0)
            lines = _lines_backwards(self._metrics) if self._continues and run.step else ()
            self._metrics.truncate(next((end for end, line in lines if _is_before(line, run)), 0))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        line = json.dumps(strict_json({"step": step, **metrics}), allow_nan=False).encode() + b"\n"
        with disk_errors(self._path):
            if (written := self._metrics.write(line)) < len(line):
                self._metrics.truncate(self._metrics.tell() - written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def log_text(self, step: int, name: str, text: str) -> None:
        with self._folder.writing_media(step, name, "txt") as file:
            file.write(text.encode(errors="replace"))

    def log_image(self, step: int, name: str, image: "np.ndarray") -> None:
        with self._folder.writing_media(step, name, "png") as file:
            file.write(_png(image))

    def log_table(self, step: int, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """As JSON, with an image as a data URL."""
        records = [{column: _cell(cell) for column, cell in zip(columns, row, strict=False)} for row in rows]
        with self._folder.writing_media(step, name, "json") as file:
            file.write(json.dumps([strict_json(record) for record in records], indent=1, default=str).encode())

    def write_predictions(self, name: str, columns: Mapping[str, Any]) -> None:
        from safetensors.torch import save

        lists = {key: rows for key, rows in columns.items() if isinstance(rows, list)}
        if tensors := {key: rows.contiguous() for key, rows in columns.items() if key not in lists}:
            with self._folder.writing_predictions(f"{name}.safetensors") as file:
                file.write(save(tensors))
        if lists:
            with self._folder.writing_predictions(f"{name}.json") as file:
                file.write(rows_as_json(lists).encode())

    def update_summary(self, summary: Mapping[str, Any]) -> None:
        self._folder.write_summary(summary)

    def flush(self) -> None:
        with disk_errors(self._path):
            os.fsync(self._metrics.fileno())

    def finish(self, summary: Mapping[str, Any], best_checkpoint: Path | None, hurry: bool) -> None:
        if self._metrics is not None:
            self._metrics.close()


def rows_as_json(lists: Mapping[str, list[Any]]) -> str:
    """Tensors and arrays become nested lists."""

    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"it holds a {type(value).__name__}")
        return value.tolist()

    return json.dumps(lists, default=plain)


def _png(image: "np.ndarray") -> bytes:
    from PIL import Image

    Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _cell(value: Any) -> Any:
    if getattr(value, "ndim", 0) == 3:
        return f"data:image/png;base64,{base64.b64encode(_png(value)).decode()}"
    return value.tolist() if hasattr(value, "tolist") else value


def _is_before(line: bytes, run: RunInfo) -> bool:
    """Whether the line was logged before the checkpoint that the run goes on from. A test's never is."""
    try:
        record = json.loads(line)
        is_evaluation = any(name.startswith(EVALUATION_PREFIXES) for name in record)
        is_test = any(name.startswith("test/") for name in record)
        return not is_test and record["step"] <= (run.evaluated_step if is_evaluation else run.step)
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
