"""The whole command, from its start to a validation loss of 1.88 on Tiny Shakespeare, against a peer's.

    python scripts/benchmark_shakespeare.py input.txt --peer-dir ../nanoGPT --peer "python train.py ..."

Ours runs as a user would type it, with offline W&B and a cold token cache, and evaluates all held-out text.
Its model has nanoGPT's size: 4 layers of width 128. docs/performance.md has nanoGPT's command.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from _bench import TRAIN, in_turn, report

TARGET = 1.88


def ours(experiment: str, text: Path, seed: int, device: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *TRAIN,
            f"experiment={experiment}",
            f"data.path={text}",
            f"seed={seed}",
            f"hardware.device={device}",
        ]
        environment = os.environ | {"TRAINER_CACHE": f"{folder}/cache", "WANDB_MODE": "offline"}
        started = time.perf_counter()
        subprocess.run(
            [*command, f"hydra.run.dir={folder}/run"], env=environment, check=True, stdout=subprocess.DEVNULL
        )
        seconds = time.perf_counter() - started
        loss = json.loads(Path(folder, "run", "summary.json").read_text())["val/loss"]
    print(
        f"seed {seed}: val/loss {loss:.4f} in {seconds:.1f} s{'  MISSED THE TARGET' if loss > TARGET else ''}",
        flush=True,
    )
    return seconds if loss <= TARGET else float("inf")


def peer(command: str, folder: Path | None) -> float:
    started = time.perf_counter()
    shown = subprocess.run(shlex.split(command), cwd=folder, check=True, capture_output=True, text=True).stdout
    seconds = time.perf_counter() - started
    last = [line for line in shown.splitlines() if "val" in line][-1:]
    print(f"peer: {''.join(last)} in {seconds:.1f} s", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--experiment", default="shakespeare_nanogpt", help="shakespeare has a smaller model")
    parser.add_argument("--peer", help="the peer's command")
    parser.add_argument("--peer-dir", type=Path, help="where to run it")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    contenders = {
        f"ours, seed {seed}": partial(ours, options.experiment, options.text, seed, options.device)
        for seed in options.seeds
    }
    if options.peer:
        contenders["peer"] = partial(peer, options.peer, options.peer_dir)
    results = in_turn({**contenders}, options.rounds)
    slowest = max((name for name in results if name != "peer"), key=lambda name: statistics.median(results[name]))
    report(f"experiment={options.experiment} to a validation loss of {TARGET}", "s", results, slowest)
    if options.peer:
        sooner = statistics.median(results["peer"]) / statistics.median(results[slowest])
        print(f"Our slowest seed is {sooner:.1f}× sooner than the peer.")


if __name__ == "__main__":
    main()
