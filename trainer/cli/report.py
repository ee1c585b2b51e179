"""The `trainer-report` command."""

import argparse
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from trainer.errors import UsageError
from trainer.files import local_path
from trainer.report.ranking import compare
from trainer.report.runs import find_runs, find_trials
from trainer.report.text import printable
from trainer.report.write import TOP, print_safely, write_and_show
from trainer.storage.run_folder import RunFolder


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, or 2 after a user's mistake."""
    try:
        _report(_parser().parse_args(argv))
    except UsageError as error:
        print(f"trainer-report: {printable(str(error))}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"trainer-report: {printable(f'{error.filename}: {error.strerror}')}.", file=sys.stderr)
        return 2
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")

    def print_help(self, file: object = None) -> None:
        print_safely(self.format_help())


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="trainer-report",
        description="Say which setting won and whether to believe it: a table here, a CSV and one HTML page.",
        epilog="Example: trainer-report multirun --out sweep.html",
    )
    add = parser.add_argument
    add("folders", nargs="+", type=_path, metavar="FOLDER", help="a run, a sweep, or any tree of them")
    add("--out", type=_path, default="report.html", metavar="FILE", help="the page (default: report.html)")
    add("--csv", type=_path, metavar="FILE", help="the table (default: beside the page, ending in .csv)")
    add("--metric", metavar="KEY", help="rank by this logged value (default: the runs' eval.metric)")
    add("--mode", choices=["min", "max"], help="which way is better (default: the runs' eval.mode)")
    add("--target", type=float, metavar="VALUE", help="time each setting to this value of the metric")
    add("--over", metavar="KEY", help="a swept key, such as data.fold, whose values are repeats as seeds are")
    add("--allow-unequal-data", action="store_true", help="name a winner even if it has seen more data")
    add("--top", type=int, default=TOP, metavar="N", help=f"settings to show in the terminal (default: {TOP})")
    return parser


def _path(text: str) -> Path:
    # The shell leaves the ~ of --out=~/report.html alone.
    return local_path(text, "An argument") if text.startswith("~/") or "://" in text else Path(text)


def _report(options: argparse.Namespace) -> None:
    if options.target is not None and not math.isfinite(options.target):
        raise UsageError(f"--target {options.target}: give a finite value of the metric, such as 1.5.")
    if options.top < 1:
        raise UsageError(f"--top {options.top}: give 1 or more.")
    page, table = _destinations(options.out, options.csv)
    runs = find_runs(options.folders)
    comparison = compare(
        runs, find_trials(runs), options.metric, options.mode, options.target, options.over, options.allow_unequal_data
    )
    write_and_show(comparison, page, table, options.top)


def _destinations(page: Path, table: Path | None) -> tuple[Path, Path]:
    for option, path in (("--out", page), ("--csv", table)):
        if path and path.is_dir():
            raise UsageError(f"{option} {path} is a folder. Give a file's name.")
        if path and path.name in RunFolder.RECORDS:
            raise UsageError(f"{option} {path} is the name of a run's own file. Choose another.")
    beside = page.with_suffix(".csv")
    if (table or beside).resolve() == page.resolve():
        raise UsageError(f"The page and the CSV would both be {page}. Give --out FILE.html and --csv FILE.csv.")
    if table is None and beside.is_file():
        with beside.open(encoding="utf-8-sig", errors="replace") as file:
            start = file.read(20)
        if start and not re.match(r'"?rank"?[,;]"?setting', start):
            raise UsageError(f"{beside} exists and is no report. Give --csv FILE, or another --out.")
    return page, table or beside
