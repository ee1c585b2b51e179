"""Samples per second of the default GPT on two ranks of one thread each, against one rank of one thread.

Two separate runs at once, each on half the batch, show what the machine's two cores give with no exchange at all.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from _bench import TRAIN, add_beside, commands, in_turn, report, seconds_per_update, train_quietly

BATCH = 32


def samples_per_second(start: list[str], ranks: int, batch: int = BATCH) -> float:
    lines = train_quietly([*start, f"hardware.processes={ranks}", f"train.effective_batch_size={batch}"])
    return batch / seconds_per_update(lines, after=5)


def separately(start: list[str]) -> float:
    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(lambda _: samples_per_second(start, 1, BATCH // 2), range(2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=50, help="updates, of which the first five are not timed")
    add_beside(parser)
    options = parser.parse_args()
    for optimizer in ("adamw", "gmuon"):
        words = [f"optimizer={optimizer}", f"hardware.device={options.device}", "hardware.threads=1"]
        words += [f"train.max_steps={options.steps}", "log.every=5", "eval.max_samples=2", "log.sample_tokens=0"]
        contenders = {
            name + suffix: partial(samples_per_second, [*train, *words], ranks)
            for suffix, train in commands(options.beside).items()
            for name, ranks in (("1 rank", 1), ("2 ranks", 2))
        }
        if options.device == "cpu":
            contenders["2 separate runs"] = partial(separately, [*TRAIN, *words])
        results = in_turn({**contenders}, options.rounds)
        report(f"optimizer={optimizer}, effective batch {BATCH}", "samples/s", results, "1 rank")


if __name__ == "__main__":
    main()
