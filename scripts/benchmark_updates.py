"""Updates and seconds to a validation loss of 1.88 on Tiny Shakespeare: gmuon against adamw, on one model.

    python scripts/benchmark_updates.py input.txt [OVERRIDE ...]

A schedule depends on the run's length, so each length is a run of its own. Each optimizer sweeps its rate and
its momentum, then searches for the shortest run in which the mean over the seeds reaches the target.
"""

import argparse
import functools
import itertools
import statistics
from pathlib import Path

from _bench import fit_quietly, in_turn, report

TARGET = 1.88
RATES = (0.005, 0.01, 0.02, 0.04, 0.08)
MOMENTA = {
    "gmuon": [f"optimizer.momentum={value}" for value in (0.8, 0.95)],
    "adamw": [f"optimizer.betas=[{value},0.99]" for value in (0.8, 0.9)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("overrides", nargs="*", help="for both optimizers, over experiment=shakespeare")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--start", type=int, nargs=2, default=[180, 320], help="first lengths: gmuon, adamw")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    common = ["experiment=shakespeare", f"data.path={options.text}", f"hardware.device={options.device}"]
    common += ["log.sample_tokens=0", "checkpoint.every=null", *options.overrides]

    def run(settings: tuple[str, ...], steps: int, seed: int = 0, key: str = "val/loss") -> float:
        return fit_quietly([*common, *settings, f"train.max_steps={steps}", f"seed={seed}"])[0][key]

    loss = functools.cache(run)
    needed, timers = {}, {}
    for (name, momenta), steps in zip(MOMENTA.items(), options.start, strict=True):
        grid = [(f"optimizer={name}", f"optimizer.lr={rate}", m) for m, rate in itertools.product(momenta, RATES)]
        for settings in grid:
            print(f"{' '.join(settings)}, {steps} updates: {loss(settings, steps, 0):.4f}", flush=True)
        best = min(grid, key=lambda settings: loss(settings, steps, 0))
        means: dict[int, float] = {}
        while len({mean <= TARGET for mean in means.values()}) < 2:
            means[steps] = statistics.mean(loss(best, steps, seed) for seed in range(options.seeds))
            print(f"best: {' '.join(best)}, {steps} updates: mean {means[steps]:.4f}", flush=True)
            steps = round(steps * (1 / 1.15 if means[steps] <= TARGET else 1.15))
        (one, loss_one), (other, loss_other) = list(means.items())[-2:]
        needed[name] = round(one + (other - one) * (loss_one - TARGET) / (loss_one - loss_other))
        timers[name] = functools.partial(run, best, needed[name], key="train_seconds")
    print(f"\nUpdates to {TARGET}, interpolated: {needed}; ratio {needed['adamw'] / needed['gmuon']:.2f}")
    report("Training time for those updates", "s", in_turn({**timers}, 3), "gmuon")


if __name__ == "__main__":
    main()
