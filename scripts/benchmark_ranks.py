"""Samples per second of the default GPT on two ranks of one thread each, against one rank of one thread."""

import argparse
from functools import partial

from _bench import add_beside, commands, in_turn, report, seconds_per_update, train_quietly

BATCH = 32


def samples_per_second(start: list[str], ranks: int) -> float:
    return BATCH / seconds_per_update(train_quietly([*start, f"hardware.processes={ranks}"]), after=5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=50, help="updates, of which the first five are not timed")
    add_beside(parser)
    options = parser.parse_args()
    common = [
        f"hardware.device={options.device}",
        "hardware.threads=1",
        f"train.effective_batch_size={BATCH}",
    ]
    common += [f"train.max_steps={options.steps}", "log.every=5", "eval.max_samples=2", "log.sample_tokens=0"]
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
