"""Tokens per second of the GPT at nanoGPT's size under gmuon, as a share of this processor's rate of matrix products.

    python scripts/benchmark_throughput.py input.txt [--compile] [OVERRIDE ...]

Both are in fp32 and on all cores. A token counts as 6 operations for each weight of a linear layer, and 12 × width ×
context for each layer of attention (as in arXiv 2204.02311). The optimizer's time counts, and its operations do not.
"""

import argparse
import statistics
import timeit
from functools import cache, partial
from pathlib import Path

import torch
import yaml
from _bench import ROOT, TRAIN, in_turn, report, seconds_per_update, train_quietly

from trainer.models.gpt import GPT

BATCH, CONTEXT, VOCABULARY = 32, 64, 65
RECIPE = ROOT / "conf" / "experiment" / "shakespeare_nanogpt.yaml"
SIDE = 2048


@cache
def operations_per_token() -> int:
    model = GPT(VOCABULARY, **yaml.safe_load(RECIPE.read_text())["model"])
    weights = sum(part.weight.numel() for part in model.modules() if isinstance(part, torch.nn.Linear))
    attending = sum(block.attention is not None for block in model.blocks)
    return 6 * weights + 12 * attending * model.head.in_features * CONTEXT


def matmul_rate() -> float:
    square, out = torch.randn(SIDE, SIDE), torch.empty(SIDE, SIDE)
    seconds = timeit.repeat(lambda: torch.mm(square, square, out=out), number=1, repeat=11)
    return 2 * SIDE**3 / statistics.median(seconds) / 1e9


def training_rate(command: list[str]) -> float:
    return BATCH * CONTEXT * operations_per_token() / seconds_per_update(train_quietly(command), after=10) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare")
    parser.add_argument("overrides", nargs="*", help="that leave the model's size and the batch as they are")
    parser.add_argument("--compile", action="store_true", help="also time hardware.compile=true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_intermixed_args()
    command = [*TRAIN, "experiment=shakespeare_nanogpt", f"data.path={options.text}", "hardware=cpu"]
    command += ["hardware.precision=fp32", f"train.effective_batch_size={BATCH}", "train.max_steps=40"]
    command += ["eval.max_samples=2", "log.sample_tokens=0", *options.overrides]
    ours = {"training": command} | ({"compiled": [*command, "hardware.compile=true"]} if options.compile else {})
    contenders = {name: partial(training_rate, words) for name, words in ours.items()}
    results = in_turn({"matmul": matmul_rate, **contenders}, options.rounds)
    report(f"Batch {BATCH} × {CONTEXT}, against products of two matrices of side {SIDE}", "GFLOP/s", results, "matmul")
    for name in ours:
        print(f"{name}: {1e9 * statistics.median(results[name]) / operations_per_token():,.0f} tokens/s")


if __name__ == "__main__":
    main()
