"""Peak memory of whole runs: that of all their processes, above a tiny run's. A run that passes the cap is ended."""

import argparse
import contextlib
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import _bare_fsdp
import numpy as np
import psutil
from _bench import TRAIN, in_turn, report, seconds_per_update, training_lines

COMMON = ["hardware=cpu", "wandb.mode=disabled", "log.every=1", "log.sample_tokens=0", "eval.max_samples=32"]
TINY = ["model.n_layer=1", "model.n_embd=16", "train.effective_batch_size=8", "train.max_steps=3"]
MB = 2**20
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Measured:
    peak_mb: float
    seconds_per_update: float


def measure(overrides: list[str], options: argparse.Namespace) -> Measured:
    """Runs the command, and samples the memory of its processes. Shared libraries are in a tiny run's too."""
    with tempfile.TemporaryDirectory() as folder:
        words = [*TRAIN, *COMMON, f"hardware.precision={options.precision}", *overrides, f"hydra.run.dir={folder}/run"]
        process = psutil.Popen(words, cwd=folder, stdout=subprocess.DEVNULL, start_new_session=True)
        peak = 0.0
        try:
            while process.poll() is None:
                peak = max(peak, _megabytes(process))
                if peak > options.cap:
                    sys.exit(f"{' '.join(overrides)} took more than --cap {options.cap} MB")
                time.sleep(_POLL_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            sys.exit(f"{' '.join(overrides)} failed")
        return Measured(peak, seconds_per_update(training_lines(Path(folder, "run")), after=1))


def _megabytes(root: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):  # one of them has just ended
        return sum(process.memory_info().rss for process in (root, *root.children(recursive=True))) / MB
    return 0.0


def compare(
    title: str, cases: dict[str, list[str]], tiny: list[str], options: argparse.Namespace
) -> dict[str, list[float]]:
    """Prints the cases' peaks above the run `tiny`, and their times, against the first case. Returns the peaks."""
    floor = measure(tiny, options).peak_mb
    peaks: dict[str, list[float]] = {name: [] for name in cases}

    def seconds(name: str) -> float:
        measured = measure(cases[name], options)
        peaks[name].append(measured.peak_mb - floor)
        return measured.seconds_per_update

    times = in_turn({name: partial(seconds, name) for name in cases}, options.rounds)
    report(f"{title}: peak above a tiny run's {floor:,.0f} MB", "MB", peaks, next(iter(cases)))
    report(f"{title}: time per update", "s", times, next(iter(cases)))
    return peaks


def loss(root: Path, options: argparse.Namespace) -> None:
    """The default GPT with 50,000 tokens. `task=classification` is the same loss, from the whole logits."""
    vocabulary, batch, length = 50_000, 32, 192
    np.random.default_rng(0).integers(vocabulary, size=10**5, dtype=np.uint16).tofile(root / "train.bin")
    run = ["data=tokens", f"data.path={root / 'train.bin'}", f"data.block_size={length}", "train.max_steps=3"]
    run += [f"data.vocab_size={vocabulary}", f"train.effective_batch_size={batch}"]
    cases = {"whole": [*run, "task=classification", "+task.class_axis=-1"], "in chunks": run}
    logits = batch * length * vocabulary * 4 / MB
    for name, peaks in compare("The loss", cases, TINY, options).items():
        print(f"{name}: {np.median(peaks) / logits:.2f} of the logits' {logits:,.0f} MB")


def shards(root: Path, options: argparse.Namespace) -> None:
    """A GPT of 100M parameters under AdamW, up to and including the checkpoint at its end."""
    run = ["model.n_layer=14", "model.n_embd=768", "model.n_head=12", "data.block_size=64", "train.max_steps=3"]
    run += ["train.effective_batch_size=4", "eval.max_samples=4", "hardware.processes=4"]
    cases = {"four replicas": run, "four shards": [*run, "hardware.shard_size=all"]}
    compare("Sharding", cases, [*TINY, "hardware.processes=4"], options)


def forecast(root: Path, options: argparse.Namespace) -> None:
    """A GPT of 200M parameters in bf16: a rank's peak on each number of --shards, beside what its dry run says."""
    run = ["model.n_layer=16", "model.n_embd=1024", "model.n_head=16"]
    print(f"{'shards':>6}  {'dry run':>9}  {'measured':>9}  ratio")
    for count in options.shards:
        split = [f"hardware.processes={count}", "hardware.shard_size=all", "hardware.precision=bf16"]
        split += ["train.batch_size=1", f"train.effective_batch_size={2 * count}", "train.max_steps=3"]
        plan = subprocess.check_output([*TRAIN, *COMMON, *run, *split, "dry_run=true"], cwd=root, text=True)
        number, unit = re.findall(r"([\d.]+) ([MG])B a rank in all", " ".join(plan.split()))[0]
        planned = float(number) * {"M": 1e6, "G": 1e9}[unit] / MB
        peak = _peak_of_a_rank([*run, *split], root) - _peak_of_a_rank([*TINY, *split], root)
        print(f"{count:6}  {planned:6,.0f} MB  {peak:6,.0f} MB  {peak / planned:5.2f}")


class ReportPeak:
    """Ends the run before its checkpoint, whose copy of the state a GPU would not hold."""

    def after_update(self, run: Any) -> None:
        if run.step == 2:
            print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}", flush=True)
            raise RuntimeError("measured")


def _peak_of_a_rank(overrides: list[str], root: Path) -> float:
    """From its start through two updates. Freed tensors go back to the system, so that only live ones count."""
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "PYTHONPATH": str(Path(__file__).parent)}
    words = [*TRAIN, *COMMON, *overrides, "hooks.peak._target_=benchmark_memory.ReportPeak"]
    shown = subprocess.run(words, cwd=root, env=env, text=True, capture_output=True).stdout
    return max(map(float, re.findall(r"peak ([\d.]+)", shown)))


def recompute(root: Path, options: argparse.Namespace) -> None:
    """16 layers of width 128 on 512 tokens. Their weights, gradients and optimizer state, 50 MB, are in the peaks."""
    run = ["model.n_layer=16", "data.block_size=512", "train.effective_batch_size=16", "train.max_steps=3"]
    compare("Recomputing", {"kept": run, "recomputed": [*run, "hardware.recompute=true"]}, TINY, options)


def overhead(root: Path, options: argparse.Namespace) -> None:
    """The four-layer GPT on two shards, at each of --widths."""
    for width in options.widths:
        steps, warmup = (200, 50) if width < 64 else (40, 10) if width < 256 else (6, 2)
        contenders = {"bare fully_shard": _bare_fsdp.seconds_per_update, "ours": _sharded_seconds}
        times = in_turn({name: partial(run, width, steps, warmup) for name, run in contenders.items()}, options.rounds)
        report(f"Two shards, width {width}: time per update", "s", times, "bare fully_shard")


def _sharded_seconds(width: int, steps: int, warmup: int) -> float:
    words = [*TRAIN, *COMMON, "hardware.precision=fp32", "hardware.processes=2", "hardware.shard_size=all"]
    words += [f"model.n_embd={width}", f"train.max_steps={steps}", f"log.every={warmup}"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*words, f"hydra.run.dir={folder}"], stdout=subprocess.DEVNULL, check=True)
        return seconds_per_update(training_lines(Path(folder)), after=warmup)


ROWS: dict[str, Callable[[Path, argparse.Namespace], None]] = {
    row.__name__: row for row in (shards, forecast, loss, recompute, overhead)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 128, 512], help="for the row overhead")
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2, 4, 8], help="for the row forecast")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--cap", type=int, default=12_000, metavar="MB", help="for all processes of one run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        os.environ["TRAINER_CACHE"] = f"{root}/cache"
        for row in options.rows:
            ROWS[row](Path(root), options)


if __name__ == "__main__":
    main()
