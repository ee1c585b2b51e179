"""What a person sees while a run goes on: a live bar on a terminal, plain lines elsewhere."""

import contextlib
import math
import re
import shutil
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from trainer.tracking.tracker import EVALUATION_PREFIXES, RunInfo, Tracker

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PLAIN_LINE_SECONDS = 5.0
_REDRAW_SECONDS = 0.2
_COLUMNS = 100  # where the output is not a terminal
_MOST_PARTS = 3


def say(text: str, error: bool = False) -> None:
    """Prints users' text as text. A closed pipe or terminal does not cost the run."""
    stream = sys.stderr if error else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with contextlib.suppress(OSError):
        stream.write(_CONTROL.sub("?", text).encode(encoding, "replace").decode(encoding) + "\n")
        stream.flush()


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(len(row[i]) for row in rows) for i in range(len(rows[0]))]
    return "\n".join((indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)


def columns() -> int:
    return shutil.get_terminal_size((_COLUMNS, 24)).columns


def wrapped(text: str, indent: int) -> str:
    """With long lines broken between words."""
    wrapper = textwrap.TextWrapper(
        columns(), subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, text.split("\n")))


def show_metrics(metrics: Mapping[str, float], objective: str = "") -> str:
    """Of a metric with many parts, such as val/iou/3 or val/boxes/map_50, most are left to the files."""
    shown, parts = [], Counter[str]()
    for name, value in metrics.items():
        whole, _, last = name.rpartition("/")
        parts[whole] += 1
        if name == objective or not (last.isdigit() or ("/" in whole and parts[whole] > _MOST_PARTS)):
            shown.append(f"{name} {value:{'.4f' if abs(value) < 1e6 else '.3e'}}")
    return "  ".join(shown)


def plot(values: Sequence[float], first: int, last: int, height: int = 7, floor: float = 0.0) -> str:
    top = max(values) if max(values) > floor else floor + 1
    lines = []
    for row in range(height, 0, -1):
        levels = (round(((v - floor) / (top - floor) * height - row + 1) * 8) for v in values)
        bars = "".join(" ▁▂▃▄▅▆▇█"[min(8, max(0, level))] for level in levels)
        label = f"{top:.{5 if floor else 3}g}" if row == height else f"{floor:.5g}" if row == 1 else ""
        lines.append(f"{label:>10} │{bars}".rstrip())
    return "\n".join(
        [
            *lines,
            f"{'':>10} └{'─' * len(values)}",
            f"{'update':>10}  {first}{last:>{len(values) - len(str(first))}}",
        ]
    )


class Console(Tracker):
    """Shows the progress and each evaluation. With a `label` it shares the terminal, and so draws no bar."""

    def __init__(self, label: str, shows_samples: bool) -> None:
        self._label, self._shows_samples = f"[{label}] " if label else "", shows_samples
        self._shown, self._status, self._best_step = -math.inf, "", None
        self._bar: Any = None
        self._rolled_out: list[tuple[str, float]] = []  # the last rollout's metrics

    def start(self, run: RunInfo) -> None:
        self._total, self._first_step, self._objective = run.max_steps, run.step + 1, run.config["eval"]["metric"]
        self._trains = not run.config["eval"]["only"]
        if not self._label and sys.stdout.isatty():
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

            columns = BarColumn(bar_width=None), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, auto_refresh=False, transient=True, expand=True)
            self._task = self._bar.add_task("", total=run.max_steps, completed=run.step)
            self._bar.start()

    def say(self, text: str) -> None:
        if self._bar is None:
            say(self._label + text)
            return
        with contextlib.suppress(OSError):
            self._bar.console.print(_CONTROL.sub("?", text), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def advance(self, step: int) -> None:
        if step == self._first_step:
            self._started = time.monotonic()
        if self._bar is not None and time.monotonic() - self._shown > _REDRAW_SECONDS:
            self._shown = time.monotonic()
            with contextlib.suppress(OSError):
                self._bar.update(self._task, completed=step, description=self._status + self._left(step), refresh=True)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if scores := {name: value for name, value in metrics.items() if name.startswith(EVALUATION_PREFIXES)}:
            is_best = step == self._best_step and self._trains and not any(name.startswith("test/") for name in scores)
            self.say(f"step {step}  {show_metrics(scores, self._objective)}{'  (best)' if is_best else ''}")
        elif "train/loss" in metrics and "lr" in metrics:
            unit = "tokens" if "tokens_per_s" in metrics else "samples"
            losses = {k.removeprefix("train/"): v for k, v in metrics.items() if re.fullmatch("train/(.+/)?loss", k)}
            self._rolled_out = [(k, v) for k, v in metrics.items() if k.startswith("rollout/")] or self._rolled_out
            losses |= dict(self._rolled_out[:2])
            self._status = f"{show_metrics(losses)}  lr {metrics['lr']:.2e}  {metrics[f'{unit}_per_s']:,.0f} {unit}/s  "
            if self._bar is None and (step == self._total or time.monotonic() - self._shown > _PLAIN_LINE_SECONDS):
                self._shown = time.monotonic()
                self.say(f"step {step}/{self._total}  {self._status}{self._left(step)}".rstrip())

    def log_text(self, step: int, name: str, text: str) -> None:
        if name == "samples/text" and self._shows_samples:
            self.say("\nSample\n" + "\n".join(f"  │ {line}" for line in text.split("\n")) + "\n")

    def update_summary(self, summary: Mapping[str, Any]) -> None:
        self._best_step = (summary["best"] or {}).get("step")
        if summary["status"] != "running":
            self._close_bar()

    def finish(self, summary: Mapping[str, Any], best_checkpoint: Path | None, hurry: bool) -> None:
        self._close_bar()

    def _left(self, step: int) -> str:
        """By the pace since the first update, which may have compiled the model."""
        if step <= self._first_step:
            return ""
        pace = (time.monotonic() - self._started) / (step - self._first_step)
        return f"{timedelta(seconds=round(pace * (self._total - step)))} left"

    def _close_bar(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            with contextlib.suppress(OSError):
                bar.stop()
