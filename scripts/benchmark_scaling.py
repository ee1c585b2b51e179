"""Peak memory and time of the whole command at ten times the updates and sweep jobs, 1 GB of text and 1,000 shards."""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from _bench import TRAIN, in_turn, report

QUIET = ["optimizer=gmuon", "wandb.mode=disabled", "eval.max_samples=64", "log.sample_tokens=0"]
SMALL = ["model.n_layer=1", "model.n_embd=32", "train.effective_batch_size=8"]


def measure(overrides: list[str], cold: bool, memory: list[float]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        if cold:
            shutil.rmtree(os.environ["TRAINER_CACHE"], ignore_errors=True)
        started = time.perf_counter()
        process = subprocess.Popen([*TRAIN, *QUIET, *overrides], cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if status:
        sys.exit(f"{overrides} failed")
    memory.append(usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
    return seconds


def compare(title: str, cases: dict[str, list[str]], rounds: int, cold: bool = False) -> None:
    memory: dict[str, list[float]] = {name: [] for name in cases}
    contenders = {name: partial(measure, overrides, cold, memory[name]) for name, overrides in cases.items()}
    report(f"{title}: time", "s", in_turn({**contenders}, rounds), next(iter(cases)))
    report(f"{title}: peak memory", "MB", memory, next(iter(cases)))


def write_text(path: Path, megabytes: int) -> None:
    megabyte = "".join(random.Random(0).choices("abcdefgh  \n", k=10**6))
    with path.open("w") as file:
        for _ in range(megabytes):
            file.write(megabyte)


def write_shards(folder: Path, count: int) -> None:
    folder.mkdir()
    ids = np.random.default_rng(0).integers(256, size=10**8, dtype=np.uint16)
    for index, shard in enumerate(np.array_split(ids, count)):
        shard.tofile(folder / f"train_{index:06d}.bin")


def compare_starts(title: str, cases: dict[str, list[str]], rounds: int) -> None:
    compare(f"{title}, first start", cases, rounds, cold=True)
    for overrides in cases.values():
        measure([*overrides, "dry_run=true"], False, [])
    compare(f"{title}, second start", cases, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 100, 1000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        os.environ["TRAINER_CACHE"] = f"{root}/cache"
        measure(["dry_run=true"], False, [])
        compare("Updates", {f"{n}": [*SMALL, f"train.max_steps={n}"] for n in (500, 5000)}, options.rounds)
        sweeps = {f"{n}": ["-m", *SMALL, "train.max_steps=50", f"seed=range({n})"] for n in (5, 50)}
        compare("Sweep jobs", sweeps, options.rounds)

        texts = {"default data": ["train.max_steps=20"]}
        for megabytes in options.megabytes:
            write_text(path := Path(root, f"{megabytes}.txt"), megabytes)
            texts[f"{megabytes} MB"] = ["train.max_steps=20", "data=text", f"data.path={path}"]
        compare_starts("Text", texts, options.rounds)

        shards = {}
        for count in (1, 1000):
            write_shards(folder := Path(root, f"{count}_shards"), count)
            shards[f"{count}"] = ["train.max_steps=20", "data=tokens", f"data.path={folder}"]
        compare_starts("Shards of 100 million tokens in all", shards, options.rounds)


if __name__ == "__main__":
    main()
