"""The time and peak memory of a `WholeBatch` loss, beside plain accumulation of the same towers.

python scripts/benchmark_whole_batch.py
"""

import argparse
import functools
import json
import resource
import subprocess
import sys
from typing import Any

from _bench import fit_quietly, in_turn, report, seconds_per_update

MICRO, TOKENS, WIDTH, WARMUP = 32, 64, 128, 2


def measure(kind: str, micro_batches: int, steps: int) -> dict[str, float]:
    import torch
    import torch.nn.functional as F
    from torch import nn

    from trainer.tasks import WholeBatch

    class Contrastive(WholeBatch):
        def encode(self, model: Any, batch: Any, context: Any) -> dict[str, torch.Tensor]:
            return {name: model[name](tokens).mean(1) for name, tokens in zip(model, batch, strict=True)}

        def loss(self, model: Any, rows: Any, context: Any) -> tuple[torch.Tensor, int, dict[str, Any]]:
            logits = rows["query"] @ rows["answer"].T / WIDTH
            return F.cross_entropy(logits, torch.arange(len(logits)), reduction="sum"), len(logits), {}

    class Plain(Contrastive):
        is_whole_batch, per_micro_batch = False, True

    def tower() -> nn.Module:
        blocks = (nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(4))
        return nn.Sequential(nn.Embedding(256, WIDTH), *blocks)

    size, model = MICRO * micro_batches, nn.ModuleDict({"query": tower(), "answer": tower()})
    data = torch.utils.data.TensorDataset(*torch.randint(256, (2, 2 * size, TOKENS)))
    keys = f"train.effective_batch_size={size} train.batch_size={MICRO} train.max_steps={WARMUP + steps} log.every=1"
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    task = (Contrastive if kind == "WholeBatch" else Plain)()
    _, lines = fit_quietly(
        [*keys.split(), "hardware=cpu", "hardware.precision=fp32"], model=model, task=task, train_data=data
    )
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return {"ms": 1000 * seconds_per_update(lines, WARMUP), "MB": megabytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure[0], *map(int, arguments.measure[1:]))))
        return

    def once(kind: str, micro_batches: int, peaks: dict[str, list[float]]) -> float:
        words = [sys.executable, __file__, "--measure", kind, str(micro_batches), str(max(2, 32 // micro_batches))]
        result = json.loads(subprocess.check_output(words).splitlines()[-1])
        peaks.setdefault(kind, []).append(result["MB"])
        return float(result["ms"])

    for micro_batches in (16, 1):
        peaks: dict[str, list[float]] = {}
        contenders = {kind: functools.partial(once, kind, micro_batches, peaks) for kind in ("plain", "WholeBatch")}
        report(f"An update of {micro_batches} micro-batch(es)", "ms", in_turn(contenders, arguments.rounds), "plain")  # type: ignore[arg-type]
        report("Its peak memory, above that before the run", "MB", peaks, "plain")


if __name__ == "__main__":
    main()
