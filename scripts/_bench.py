"""What the benchmarks share: taking turns, and printing the results."""

import argparse
import contextlib
import io
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TRAIN = [sys.executable, str(ROOT / "train.py")]
RESULTS_FILE = "BENCHMARK_RESULTS"  # an environment variable


def add_beside(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="also time another checkout, in the same turns")


def commands(beside: Path | None) -> dict[str, list[str]]:
    """How to start this checkout and the other one, by a suffix for the contender's name."""
    if beside is None:
        return {"": TRAIN}
    checkouts = {"": ROOT, f" ({beside.name})": beside.resolve()}
    # Or the processes that a checkout starts would import the working directory's package, or the installed one.
    python = ["PYTHONSAFEPATH=1", sys.executable]
    return {name: ["env", f"PYTHONPATH={at}", *python, str(at / "train.py")] for name, at in checkouts.items()}


def processor() -> str:
    """The processor's name, the cores this process may use, and its widest matrix instructions."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = facts.get("model name") or platform.processor() or platform.machine()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    flags = facts.get("flags", "").split()
    widest = [flag for flag in ("amx_bf16", "avx512_bf16", "avx512f", "avx2") if flag in flags][:1]
    return ", ".join([name, f"{cores} cores", *widest])


def in_turn(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each contender's measurements, one a round. The first place rotates, so that drift favours nobody."""
    names = list(contenders)
    results: dict[str, list[float]] = {name: [] for name in names}
    for done in range(rounds):
        first = done % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(contenders[name]())
    return results


def report(title: str, unit: str, results: dict[str, list[float]], baseline: str) -> None:
    """Print each contender's median, its range, and its median divided by the baseline's.

    The same goes as a line of JSON to the file that RESULTS_FILE names, if any.
    """
    if path := os.environ.get(RESULTS_FILE):
        with Path(path).open("a") as file:
            print(json.dumps({"title": title, "unit": unit, "results": results, "baseline": baseline}), file=file)
    reference = statistics.median(results[baseline])
    rows = [["", f"median {unit}", "min", "max", f"ratio to {baseline}"]]
    for name, values in results.items():
        median = statistics.median(values)
        ratio = f"{median / reference:.2f}" if reference else "-"
        rows.append([name, *map(_figure, (median, min(values), max(values))), ratio])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{title} ({len(results[baseline])} rounds; {processor()})")
    for name, *cells in rows:
        figures = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        print(name.ljust(widths[0]), *figures, sep="  ", flush=True)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def fit_quietly(overrides: list[str], **objects: Any) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The summary and the training lines of a run in this process."""
    import trainer

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        summary = trainer.fit([f"hydra.run.dir={folder}", "wandb.mode=disabled", *overrides], **objects)
        return summary, training_lines(Path(folder))


def train_quietly(command: list[str]) -> list[dict[str, Any]]:
    """The training lines of a run by a command of its own."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*command, f"hydra.run.dir={folder}", "wandb.mode=disabled"], check=True, stdout=subprocess.DEVNULL
        )
        return training_lines(Path(folder))


def training_lines(folder: Path) -> list[dict[str, Any]]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "train/loss" in line]


def seconds_per_update(lines: list[dict[str, Any]], after: int) -> float:
    first, last = next(line for line in lines if line["step"] >= after), lines[-1]
    return (last["train_seconds"] - first["train_seconds"]) / (last["step"] - first["step"])


def write_jpegs(folder: Path, count: int, size: tuple[int, int] = (500, 375), classes: int = 10) -> None:
    """Smooth shapes with grain, which take as many bytes as photographs do. There are 64 different ones."""
    import numpy as np
    from PIL import Image

    draws, files = np.random.default_rng(0), []
    for _ in range(min(count, 64)):
        shapes = Image.fromarray(draws.integers(0, 256, (12, 16, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
        pixels = np.asarray(shapes) + draws.normal(0, 17, (*size[::-1], 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=92)
        files.append(file.getvalue())
    for number in range(count):
        (path := folder / f"class_{number % classes}" / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[number % len(files)] + str(number).encode())  # so that no two files are equal
