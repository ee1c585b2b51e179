"""From the start of the command to the end of its first update, against importing torch and building AdamW."""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial

from _bench import add_beside, commands, in_turn, report

FLOOR = "import torch; torch.optim.AdamW(torch.nn.Linear(8, 8).to('{}').parameters()); print('step 1/', flush=True)"


def until_first_update(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            next(line for line in process.stdout if line.startswith("step 1/"))
            seconds = time.perf_counter() - started
            process.stdout.read()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    add_beside(parser)
    options = parser.parse_args()
    ours = ["optimizer=gmuon", "log.every=1", "train.max_steps=2", "eval.max_samples=1", "log.sample_tokens=0"]
    ours.append(f"hardware.device={options.device}")
    starts = {"torch": [sys.executable, "-c", FLOOR.format(options.device)]}
    for suffix, train in commands(options.beside).items():
        starts |= {f"W&B {mode}{suffix}": [*train, *ours, f"wandb.mode={mode}"] for mode in ("disabled", "offline")}
    contenders = {name: partial(until_first_update, command) for name, command in starts.items()}
    in_turn({**contenders}, 1)  # fills the caches
    report("Start-up", "s", in_turn({**contenders}, options.rounds), "torch")


if __name__ == "__main__":
    main()
