"""What a person sees while a run goes on: a live bar on a terminal, plain lines elsewhere."""

import contextlib
import math
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PLAIN_LINE_SECONDS = 5.0
_REDRAW_SECONDS = 0.2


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


def wrapped(text: str, indent: int) -> str:
    """On a terminal, with long lines broken between words."""
    if not sys.stdout.isatty():
        return text
    width = shutil.get_terminal_size().columns
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, text.split("\n")))


def show_metrics(metrics: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {math.nan if value is None else value:.4f}" for name, value in metrics.items())


def plot(values: Sequence[float], first: int, last: int, height: int = 7) -> str:
    top = max(values) or 1.0
    lines = []
    for row in range(height, 0, -1):
        bars = "".join(" ▁▂▃▄▅▆▇█"[min(8, max(0, round((v / top * height - row + 1) * 8)))] for v in values)
        lines.append(f"{f'{top:.3g}' if row == height else '0' if row == 1 else '':>10} │{bars}".rstrip())
    return "\n".join(
        [
            *lines,
            f"{'':>10} └{'─' * len(values)}",
            f"{'update':>10}  {first}{last:>{len(values) - len(str(first))}}",
        ]
    )


class Console:
    def __init__(self, step: int, total: int, label: str, allow_bar: bool) -> None:
        self._total, self._label = total, f"[{label}] " if label else ""
        self._first_step, self._started = step, time.monotonic()
        self._shown = -math.inf
        self._status = ""
        self._bar: Any = None
        if allow_bar and sys.stdout.isatty():
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

            columns = (
                BarColumn(bar_width=None),
                MofNCompleteColumn(),
                TextColumn("{task.description}", markup=False),
            )
            self._bar = Progress(*columns, auto_refresh=False, transient=True, expand=True)
            self._task = self._bar.add_task("", total=total, completed=step)
            self._bar.start()

    def say(self, text: str) -> None:
        if self._bar is None:
            say(self._label + text)
            return
        with contextlib.suppress(OSError):
            self._bar.console.print(_CONTROL.sub("?", text), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def advance(self, step: int) -> None:
        if self._bar is not None and time.monotonic() - self._shown > _REDRAW_SECONDS:
            self._shown = time.monotonic()
            with contextlib.suppress(OSError):
                self._bar.update(self._task, completed=step, description=self._status + self._left(step), refresh=True)

    def training(self, line: Mapping[str, Any]) -> None:
        unit = "tokens" if "tokens_per_s" in line else "samples"
        self._status = f"loss {line['train/loss']:.4f}  lr {line['lr']:.2e}  {line[f'{unit}_per_s']:,.0f} {unit}/s  "
        step = line["step"]
        if self._bar is None and (step == self._total or time.monotonic() - self._shown > _PLAIN_LINE_SECONDS):
            self._shown = time.monotonic()
            self.say(f"step {step}/{self._total}  {self._status}{self._left(step)}")

    def _left(self, step: int) -> str:
        pace = (time.monotonic() - self._started) / max(step - self._first_step, 1)
        return f"{timedelta(seconds=round(pace * (self._total - step)))} left"

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            with contextlib.suppress(OSError):
                bar.stop()
