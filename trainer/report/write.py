"""Writes a report's files, and shows its table."""

import os
import sys
from pathlib import Path

from rich.console import Console

from trainer.errors import UsageError
from trainer.report.cautions import find_cautions
from trainer.report.page import render_page
from trainer.report.ranking import Comparison, compare
from trainer.report.runs import find_runs, find_trials
from trainer.report.spreadsheet import render_csv
from trainer.report.terminal import show
from trainer.report.text import listed, printable
from trainer.report.trials import read_trials
from trainer.report.verdict import judge
from trainer.report.verdict_file import render_json

TOP = 30


def report_comparison(folder: Path) -> None:
    """Reports on a finished comparison, and leaves the page, the CSV and verdict.json in its folder."""
    trials = read_trials(folder)
    runs = [
        run for run in find_runs([folder]) if trials and run.folder.parent == folder and run.folder.name in trials.runs
    ]
    comparison = compare(runs, find_trials(runs))
    write_and_show(comparison, folder / "report.html", folder / "report.csv", TOP, folder / "verdict.json")


def write_and_show(comparison: Comparison, page: Path, table: Path, top: int, answer: Path | None = None) -> None:
    verdict, cautions = judge(comparison), find_cautions(comparison)
    if answer:
        _write("hydra.sweep.dir", answer, render_json(comparison, verdict, cautions))
    _write("--out", page, render_page(comparison, verdict, cautions))
    _write("--csv", table, render_csv(comparison))
    console = Console()
    with console.capture() as shown:
        show(console, comparison, verdict, cautions, top)
    print_safely(shown.get() + printable(f"Wrote {listed(str(path) for path in (answer, page, table) if path)}") + "\n")


def print_safely(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # Not every terminal can show ± or a run's name.
    try:
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # The reader, such as head, has seen enough. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _write(option: str, path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="")
    except OSError as error:
        raise UsageError(f"Cannot write {path} ({error.strerror}). Give {option} a writable path.") from None
