"""How near carried and default learning rates come to retuned ones, by the final validation loss.

python scripts/benchmark_transfer.py --picture docs/transfer.png

Each sweep goes on until the best rate has worse neighbours on both sides. Finished runs are kept in --results.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from _bench import fit_quietly, processor

STEPS = 200
SHORT = f"train.max_steps={STEPS} eval.every=null eval.max_samples=1024 checkpoint.every=null log.sample_tokens=0"
STARTS = {"adamw": 0.008, "gmuon": 0.016}
BASE, HEAD_SIZE, BATCH = 32, 16, 32
Sweep = dict[float, float]  # the loss at each learning rate


def sizes(model: str, width: int) -> dict[str, int]:
    if model == "llama":
        heads = dict.fromkeys(("config.num_attention_heads", "config.num_key_value_heads"), width // HEAD_SIZE)
        return {"config.hidden_size": width, "config.intermediate_size": 3 * width, **heads}
    return {"n_embd": width, "n_head": width // HEAD_SIZE} if model == "gpt" else {"width": 4 * width}


def doubled_and_halved(lr: float) -> set[float]:
    return {lr / 2, lr, lr * 2}


def by_roots_of_two(lr: float) -> set[float]:
    """`lr` and two neighbours on each side, of the rates 0.001 × √2^k."""
    power = round(2 * math.log2(lr / 0.001))
    return {float(f"{0.001 * 2 ** (k / 2):.3g}") for k in range(power - 2, power + 3)}


def keys(prefix: str, values: dict[str, int]) -> str:
    return " ".join(f"{prefix}{key}={value}" for key, value in values.items())


def final_loss(words: str) -> float:
    from trainer.errors import RunError

    try:
        return float(fit_quietly([*words.split(), "hardware=cpu", "hardware.threads=1"])[0]["val/loss"])
    except RunError:  # it has diverged
        return math.inf


class Runs:
    """Makes each run once, on one core."""

    def __init__(self, file: Path, pool: ProcessPoolExecutor, models: dict[str, str], seeds: int) -> None:
        self._file, self._pool, self.models, self._seeds = file, pool, models, seeds
        self._losses = dict(map(json.loads, file.read_text().splitlines())) if file.exists() else {}

    def loss(self, words: str) -> float:
        """The mean over the seeds."""
        with ThreadPoolExecutor(self._seeds) as threads:
            return statistics.mean(threads.map(self._loss, (f"{words} seed={seed}" for seed in range(self._seeds))))

    def _loss(self, words: str) -> float:
        if words not in self._losses:
            self._losses[words] = self._pool.submit(final_loss, f"{SHORT} {words}").result()
            with self._file.open("a") as file:
                print(json.dumps([words, self._losses[words]]), file=file)
        return float(self._losses[words])

    def sweep(self, words: str, start: float, around: Callable[[float], set[float]] = by_roots_of_two) -> Sweep:
        losses: Sweep = {}
        while missing := around(min(losses, key=losses.__getitem__, default=start)) - {*losses}:
            losses |= {lr: self.loss(f"{words} optimizer.lr={lr}") for lr in missing}
        return dict(sorted(losses.items()))

    def at_width(self, model: str, optimizer: str, width: int, has_rules: bool, start: float) -> Sweep:
        words = f"{self.models[model]} optimizer={optimizer} {keys('++model.', sizes(model, width))}"
        base = f" {keys('lr_scaling.base.model.', sizes(model, BASE))}" if has_rules and width != BASE else ""
        return self.sweep(words + base, start)

    def tuned(self, model: str, optimizer: str) -> float:
        sweep = self.at_width(model, optimizer, BASE, False, STARTS[optimizer])
        return min(sweep, key=sweep.__getitem__)


def carried(runs: Runs, model: str, optimizer: str) -> str:
    lr = runs.tuned(model, optimizer)
    wide, plain = (
        runs.at_width(model, optimizer, 8 * BASE, True, lr),
        runs.at_width(model, optimizer, 8 * BASE, False, lr / 2),
    )
    words = f"{runs.models[model]} optimizer={optimizer} {keys('++model.', sizes(model, BASE))}"
    words += f" train.effective_batch_size={4 * BATCH} lr_scaling.base.train.effective_batch_size={BATCH}"
    large = runs.sweep(f"{words} lr_scaling.base.train.max_steps={STEPS}", lr)  # it has four times the samples too
    losses = wide[lr], min(wide.values()), plain[lr], min(plain.values()), large[lr], min(large.values())
    return f"| `{model}` | `{optimizer}` | {lr:g} | {' | '.join(f'{loss:.3f}' for loss in losses)} |"


def default(runs: Runs, optimizer: str, batch: int, width: int) -> str:
    words = f"model.n_layer=2 optimizer={optimizer} train.effective_batch_size={batch}"
    words += f" model.n_embd={width} model.n_head={width // 32}"
    start = {"adamw": 0.003 * 128 / width, "gmuon": 0.012 * math.sqrt(128 / width)}[optimizer] * math.sqrt(batch / 32)
    own, sweep = runs.loss(words), runs.sweep(words, float(f"{start:.2g}"), doubled_and_halved)
    best = min(sweep, key=sweep.__getitem__)
    losses = f"{own:.3f} | {sweep[best]:.3f} at {best:g} | {own / sweep[best] - 1:+.1%}"
    return f"| `{optimizer}` | {batch} | {width} | {losses} |"


def draw(runs: Runs, path: Path, run_all: Callable[..., list[Sweep]]) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(2, 2, figsize=(9, 6.5), sharey="row", sharex="row", layout="constrained")
    for row, optimizer in zip(axes, STARTS, strict=True):
        lr, widths = runs.tuned("gpt", optimizer), [BASE * 2**power for power in range(4)]
        for axis, has_rules in zip(row, (False, True), strict=True):
            cases = [
                ("gpt", optimizer, width, has_rules, lr if has_rules or width == BASE else lr / 2) for width in widths
            ]
            for shade, (width, sweep) in enumerate(zip(widths, run_all(Runs.at_width, cases), strict=True)):
                best, colour = min(sweep, key=sweep.__getitem__), plt.get_cmap("viridis")(0.85 - 0.27 * shade)
                axis.plot([*sweep], [*sweep.values()], ".-", color=colour, label=f"width {width}")
                axis.plot(best, sweep[best], "o", color=colour, markersize=9)
            axis.axvline(lr, color="grey", linestyle=":")
            title = f"{optimizer}, {'with lr_scaling.base' if has_rules else 'without the rules'}"
            axis.set(xscale="log", xlabel="optimizer.lr", ylabel="val/loss", title=title)
    axes[0, 1].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["carried", "defaults"], default=["carried", "defaults"])
    parser.add_argument("--models", nargs="+", choices=["gpt", "llama", "mlp"], default=["gpt", "llama", "mlp"])
    parser.add_argument("--optimizers", nargs="+", choices=list(STARTS), default=list(STARTS))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--images", metavar="FOLDER", help="Fashion-MNIST's files, instead of a download")
    parser.add_argument("--results", type=Path, default=Path("outputs/transfer.jsonl"))
    parser.add_argument("--picture", type=Path)
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    images = "model=mlp data=fashion_mnist" + (f" data.path={options.images}" if options.images else "")
    models = {
        "gpt": "model.n_layer=2",
        "llama": f"--config-dir {Path(__file__).parent / 'conf'} model=llama",
        "mlp": images,
    }
    with (
        ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool,
        ThreadPoolExecutor(16) as threads,
    ):
        runs = Runs(options.results, pool, models, options.seeds)

        def run_all(function: Callable[..., Any], cases: list[Any]) -> list[Any]:
            return list(threads.map(lambda case: function(runs, *case), cases))

        print(processor())
        if "carried" in options.only:
            print("model, optimizer, the base's rate; at 8 times the width: carried, retuned with the rules, the same")
            print("rate without them, retuned without them; at 4 times the batch: carried, retuned")
            print(
                *run_all(carried, [(model, optimizer) for model in options.models for optimizer in options.optimizers]),
                sep="\n",
                flush=True,
            )
        if "defaults" in options.only:
            points = [(4, 128), (32, 128), (256, 128), (32, 64), (32, 256), (32, 512)]
            print("optimizer, batch, width, at the default, tuned, difference")
            print(
                *run_all(default, [(optimizer, *point) for optimizer in options.optimizers for point in points]),
                sep="\n",
                flush=True,
            )
        if options.picture:
            draw(runs, options.picture, run_all)


if __name__ == "__main__":
    main()
