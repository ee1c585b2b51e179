"""Reads metrics.jsonl into curves, and thins them for drawing."""

import io
import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from trainer.report.files import number, read_text
from trainer.report.text import counted

# JSON cannot hold an infinity, so it can stand for a key that a line lacks. NaN stands for null.
_ABSENT = -math.inf


@dataclass(frozen=True)
class History:
    """One logged value of one run, against its updates and its seconds of training."""

    steps: np.ndarray  # (N,), increasing, N >= 1
    seconds: np.ndarray  # (N,), NaN where not logged
    values: np.ndarray  # (N,), NaN where not finite

    def thinned(self, points: int) -> "History":
        """Returns about `points` points: both ends, and the lowest, highest and any NaN of each stretch."""
        length = len(self.values)
        if length <= points:
            return self
        width = math.ceil(length / (points // 2))
        stretches = np.pad(self.values, (0, -length % width), "edge").reshape(-1, width)  # (S, width)
        holes = np.isnan(stretches)
        picks = [
            np.where(holes, np.inf, stretches).argmin(1),
            np.where(holes, -np.inf, stretches).argmax(1),
            np.where(holes.any(1), holes.argmax(1), stretches.argmax(1)),
        ]  # (3, S)
        inner = np.array(picks) + width * np.arange(len(stretches))
        keep = np.unique([0, length - 1, *inner.ravel()])
        return History(self.steps[keep], self.seconds[keep], self.values[keep])


def read_curves(path: Path, keys: Collection[str], problems: list[str]) -> dict[str, History]:
    """Returns the curve of each of `keys` that the file holds."""
    columns = _columns(read_text(path, problems) or "", list(dict.fromkeys(["step", "train_seconds", *keys])), problems)
    steps, seconds = columns["step"], columns["train_seconds"]
    seconds = np.where(np.isfinite(seconds), seconds, np.nan)
    curves = {}
    for key in keys:
        # Backwards, so that the later line wins where a step was written twice.
        rows = np.flatnonzero(np.isfinite(steps) & (columns[key] != _ABSENT))[::-1]
        rows = rows[np.unique(steps[rows], return_index=True)[1]]
        if len(rows):
            curves[key] = History(steps[rows], seconds[rows], columns[key][rows])
    return curves


def logged_keys(path: Path) -> set[str]:
    """Returns the keys in a metrics file, to offer in place of a mistyped one."""
    return {key for line in (read_text(path, []) or "").split("\n") for key in _record(line)}


def _columns(text: str, names: list[str], problems: list[str]) -> dict[str, np.ndarray]:
    # A sweep has millions of lines: this decoder skips the unwanted keys without building them.
    fields = {f"column{index}": name for index, name in enumerate(names)}
    kind: Any = float | None
    row = msgspec.defstruct("Line", [(field, kind, _ABSENT) for field in fields], rename=fields, gc=False)
    try:
        rows = msgspec.json.Decoder(row).decode_lines(text)
        damaged = sum(item.column0 in (None, _ABSENT) for item in rows)  # type: ignore[attr-defined]
    except ValueError:  # Some line is cut or edited, so read them one by one.
        rows, damaged = [], 0
        for line in io.StringIO(text, newline=None):
            record = _record(line)
            if not math.isnan(number(record.get("step"))):
                rows.append(row(*(number(record[name]) if name in record else _ABSENT for name in names)))
            elif line.strip() and line.endswith("\n"):  # A live run's last line may be cut.
                damaged += 1
    if damaged:
        problems.append(f"metrics.jsonl has {counted(damaged, 'unreadable line')}")
    return {name: np.array(list(map(attrgetter(field), rows)), float) for field, name in fields.items()}


def _record(line: str) -> dict[str, Any]:
    try:
        # A crash can leave zero bytes in front of the next line.
        record = json.loads(line.strip("\0\ufeff"))
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}
