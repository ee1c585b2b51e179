"""Samples per second of the default GPT on two ranks of one thread each, against one rank of one thread."""

import argparse
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from _bench import add_beside, commands, in_turn, report, seconds_per_update, training_lines

BATCH = 32


def samples_per_second(start: list[str], ranks: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [*start, f"hardware.processes={ranks}", f"hydra.run.dir={folder}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return BATCH / seconds_per_update(training_lines(Path(folder)), after=10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    add_beside(parser)
    options = parser.parse_args()
    common = [
        f"hardware.device={options.device}",
        "hardware.threads=1",
        f"train.effective_batch_size={BATCH}",
    ]
    common += ["train.max_steps=50", "eval.max_samples=2", "log.sample_tokens=0", "wandb.mode=disabled"]
    for optimizer in ("adamw", "gmuon"):
        contenders = {
            name + suffix: partial(samples_per_second, [*train, *common, f"optimizer={optimizer}"], ranks)
            for suffix, train in commands(options.beside).items()
            for name, ranks in (("1 rank", 1), ("2 ranks", 2))
        }
        results = in_turn({**contenders}, options.rounds)
        report(f"optimizer={optimizer}, effective batch {BATCH}", "samples/s", results, "1 rank")


if __name__ == "__main__":
    main()
