"""Writes run folders with known results, and runs the report on them."""

import csv
import json
from types import SimpleNamespace
from unittest import mock

import yaml

from trainer.cli.report import main

OPTIMIZERS = {
    "adamw": {"_target_": "torch.optim.AdamW", "betas": [0.9, 0.95], "weight_decay": 0.1},
    "gmuon": {"_target_": "trainer.optim.GMuon", "momentum": 0.95, "weight_decay": 0.01},
}


def to_yaml(value):
    return yaml.dump(value, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False)


def write_run(folder, loss, *, seed=0, optimizer="adamw", lr=1e-3, status="finished", steps=100, **more):
    """A run whose val/loss falls in a straight line from `loss` + 1 to `loss`, at two updates a second.

    `config` holds typed overrides by dotted key, and `stored` keys that came from a file. `summary` goes over the
    summary, and `lines` follow the log.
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
    for key, value in (more.get("stored", {}) | typed).items():
        section, name = key.split(".", 1)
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
    (folder / "config.yaml").write_text(to_yaml(config))
    (folder / "overrides.yaml").write_text(to_yaml([f"{k}={v}" for k, v in overrides.items()]))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines + more.get("lines", [])))
    (folder / "summary.json").write_text(json.dumps(summary | more.get("summary", {})))
    return folder


def write_seeds(root, losses, **options):
    """One run for each of `losses`, with seeds 0, 1, ..., numbered on as a sweep's jobs are."""
    first = len(list(root.glob("[0-9]*")))
    return [write_run(root / str(first + n), loss, seed=n, **options) for n, loss in enumerate(losses)]


def run_report(root, capsys, *options):
    """The terminal's text on one line, and the CSV's rows."""
    with mock.patch("trainer.report.page.get_plotlyjs", return_value=""):  # 5 MB that only a browser needs
        assert main([str(root), "--out", str(root / "report.html"), *options]) == 0
    with (root / "report.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    raw = capsys.readouterr().out
    return SimpleNamespace(raw=raw, text=" ".join(raw.split()), rows=rows)
