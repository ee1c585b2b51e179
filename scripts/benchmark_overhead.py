"""What the engine adds to an update: against a bare loop and Lightning, on the same model and batches.

    python scripts/benchmark_overhead.py    # needs the peers extra

All three use fused AdamW, a cosine schedule and clipping, and log every tenth update. The bare loop indexes its
data directly.
"""

import argparse
import copy
import json
import logging
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from _bench import add_beside, fit_quietly, in_turn, report, seconds_per_update
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from trainer.models.gpt import GPT
from trainer.models.mlp import MLP

RATE, LOG_EVERY, WARMUP = 1e-3, 10, 10


class OneByOne(Dataset):
    """A user's usual data set, with no way to ask for a whole batch."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self.inputs, self.targets = tensors

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.inputs[index], self.targets[index]


@dataclass
class Case:
    model: torch.nn.Module
    data: Any
    batch: int
    steps: int

    def optimizer(self, model: torch.nn.Module) -> tuple[Any, Any]:
        optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda t: (1 + math.cos(math.pi * t / self.steps)) / 2
        )


def loss_of(model: Any, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def ours(case: Case) -> float:
    overrides = [
        f"optimizer.lr={RATE}",
        f"train.max_steps={case.steps}",
        f"train.effective_batch_size={case.batch}",
    ]
    overrides += ["hardware=cpu", "hardware.precision=fp32", f"log.every={LOG_EVERY}", "checkpoint.every=null"]
    _, lines = fit_quietly(overrides, model=copy.deepcopy(case.model), train_data=case.data)
    return 1e3 * seconds_per_update(lines, WARMUP)


def bare(case: Case) -> float:
    model, data = copy.deepcopy(case.model), case.data
    optimizer, scheduler = case.optimizer(model)
    with tempfile.TemporaryFile("w") as log:
        for step, rows in enumerate(torch.randperm(len(data)).split(case.batch)[: case.steps], 1):
            batch = data[rows] if isinstance(data, TensorDataset) else default_collate([data[i] for i in rows.tolist()])
            loss = loss_of(model, *batch)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            if step % LOG_EVERY == 0:
                print(json.dumps({"step": step, "loss": loss.item()}), file=log, flush=True)
            if step == WARMUP:
                started = time.perf_counter()
    return 1e3 * (time.perf_counter() - started) / (case.steps - WARMUP)


def lightning(case: Case) -> float:
    import lightning as L

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    times = []

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = copy.deepcopy(case.model)

        def training_step(self, batch: Any) -> torch.Tensor:
            loss = loss_of(self.model, *batch)
            self.log("loss", loss)
            return loss

        def on_before_optimizer_step(self, optimizer: Any) -> None:  # its own clipping refuses fused optimizers
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)

        def on_train_batch_end(self, *_: Any) -> None:
            if self.global_step in (WARMUP, case.steps):
                times.append(time.perf_counter())

        def configure_optimizers(self) -> Any:
            optimizer, scheduler = case.optimizer(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    # Whole batches where the data set can give them, as the other two take them.
    rows = torch.randperm(len(case.data)).split(case.batch)
    whole = isinstance(case.data, TensorDataset)
    sampling: Any = {"sampler": rows, "batch_size": None} if whole else {"batch_size": case.batch, "shuffle": True}
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            accelerator="cpu",
            devices=1,
            max_steps=case.steps,
            log_every_n_steps=LOG_EVERY,
            logger=L.pytorch.loggers.CSVLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Module(), DataLoader(case.data, **sampling))
    return 1e3 * (times[1] - times[0]) / (case.steps - WARMUP)


def ours_of(checkout: Path) -> Callable[[Case], float]:
    """`ours` in a process that imports `trainer` from the checkout."""
    sys.path.insert(0, str(checkout.resolve()))  # which a spawned process takes over
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    pool.submit(int).result()
    sys.path.pop(0)
    return lambda case: pool.submit(ours, case).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--gpt-steps", type=int, choices=range(20, 61, 10), default=50)
    parser.add_argument("--brief", action="store_true", help="only the GPT, and without Lightning")
    add_beside(parser)
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    gpt, batch, context = GPT(256), 32, 64
    tokens = torch.randint(gpt.head.out_features, (60 * batch, context + 1))
    points = torch.randn(64_000, 16), torch.randint(4, (64_000,))
    cases = {
        "GPT": Case(gpt, TensorDataset(tokens[:, :-1], tokens[:, 1:]), batch, options.gpt_steps),
        "Tiny MLP, a TensorDataset": Case(MLP(16, 4, 32), TensorDataset(*points), 32, 2000),
        "Tiny MLP, sample by sample": Case(MLP(16, 4, 32), OneByOne(*points), 32, 2000),
    }
    loops = {"bare": bare, "ours": ours, "lightning": lightning}
    if options.brief:
        cases, loops = {"GPT": cases["GPT"]}, {"bare": bare, "ours": ours}
    if options.beside:
        loops |= {"ours": ours_of(Path(__file__).parents[1]), options.beside.name: ours_of(options.beside)}
    for title, case in cases.items():
        results = in_turn({name: partial(loop, case) for name, loop in loops.items()}, options.rounds)
        report(title, "ms per update", results, "bare")
        floor = statistics.median(results.pop("bare"))
        print(
            "overhead per update:", ", ".join(f"{n} {statistics.median(v) - floor:+.3f} ms" for n, v in results.items())
        )


if __name__ == "__main__":
    main()
