"""Writes run folders with known results, and runs the report on them."""

import csv
import json
from types import SimpleNamespace

import yaml

from trainer.report.command import main

OPTIMIZERS = {
    "adamw": {"_target_": "torch.optim.AdamW", "betas": [0.9, 0.95], "weight_decay": 0.1},
    "gmuon": {"_target_": "trainer.optim.GMuon", "momentum": 0.95, "weight_decay": 0.01},
}


def write_run(folder, loss, *, seed=0, optimizer="adamw", lr=1e-3, status="finished", steps=100, **more):
    """A run whose val/loss falls in a straight line from `loss` + 1 to `loss`, at two updates a second.

    `config` holds typed overrides by dotted key; `summary` goes over the summary.
    """
    typed = more.get("config", {})
    config = {
        "seed": seed,
        "resume": None,
        "choices": {"optimizer": optimizer, "data": "text", "task": "language_model", "hardware": "cpu"},
        "optimizer": {**OPTIMIZERS[optimizer], "lr": lr, "blr": None},
        "data": {"path": "input.txt"},
        "train": {"max_steps": steps, "effective_batch_size": 32, "time_limit": None},
        "lr_scaling": {"rule": "linear", "reference_batch_size": 256},
        "eval": {"every": 10, "metric": "val/loss", "mode": "min"},
        "log": {"every": 10},
        "wandb": {"name": ascii(folder.name)},
    }
    for key, value in typed.items():
        section, name = key.split(".")
        config.setdefault(section, {})[name] = value
    lines = []
    for step in range(10, steps + 1, 10):
        value = None if loss is None else loss + (steps - step) / steps
        common = {"step": step, "train_seconds": step / 2}
        lines.append({**common, "train/loss": value, "lr": lr})
        lines.append({**common, "val/loss": value, "val/accuracy": value and value / 10})
    summary = {"status": status, "lr": lr, "effective_batch_size": 32, "data_fingerprint": "abc", **lines[-1]}
    overrides = {"optimizer": optimizer, "optimizer.lr": lr, "seed": seed, **typed}
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    (folder / "overrides.yaml").write_text(yaml.safe_dump([f"{k}={v}" for k, v in overrides.items()]))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "summary.json").write_text(json.dumps(summary | more.get("summary", {})))
    return folder


def write_seeds(root, losses, **options):
    """One run for each of `losses`, with seeds 0, 1, ..., numbered on as a sweep's jobs are."""
    first = len(list(root.glob("[0-9]*")))
    return [write_run(root / str(first + n), loss, seed=n, **options) for n, loss in enumerate(losses)]


def run_report(root, capsys, *options):
    """The terminal's text on one line, and the CSV's rows."""
    assert main([str(root), "--out", str(root / "report.html"), *options]) == 0
    with (root / "report.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    raw = capsys.readouterr().out
    return SimpleNamespace(raw=raw, text=" ".join(raw.split()), rows=rows)
