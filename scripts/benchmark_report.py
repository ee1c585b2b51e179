"""Measure trainer-report and trainer-runs on a large made-up sweep: their times, and the page's size and time to open.

python scripts/benchmark_report.py    # 500 runs of 10,000 logged steps: 1.3 GB of temporary files
"""

import argparse
import json
import math
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml

OPTIMIZERS = ("adamw", "gmuon", "muon", "sgd")
SEEDS = 5


def write_run(folder: Path, job: int, steps: int) -> None:
    setting, seed = divmod(job, SEEDS)
    rate_index, optimizer_index = divmod(setting, len(OPTIMIZERS))
    optimizer, peak = OPTIMIZERS[optimizer_index], float(f"{1e-3 * 1.25**rate_index:.3g}")
    random = np.random.default_rng(job)
    floor = 1.5 + 0.04 * optimizer_index + 0.05 * math.log(peak / 3e-3) ** 2 + random.normal(0, 0.005)
    lines = []
    for step, noise in enumerate(random.normal(0, 0.03, steps).tolist(), 1):
        loss = floor + 3 * math.exp(-8 * step / steps)
        rate = peak * min(20 * step / steps, (1 + math.cos(math.pi * step / steps)) / 2)
        clock = {"step": step, "train_seconds": step * (0.0213 + 0.002 * optimizer_index)}
        rates = {"lr": rate, "lr/decay": rate, "lr/no_decay": rate}
        load = {"grad_norm": 1 + noise, "samples_per_s": 1500 + noise, "memory_mb": 812.5}
        lines.append({**clock, "epoch": 0, "train/loss": loss + noise, **rates, **load})
        if step % 100 == 0 or step == steps:
            lines.append({**clock, "val/loss": loss, "val/perplexity": math.exp(loss)})
    config = {
        "seed": seed,
        "choices": {"optimizer": optimizer},
        "optimizer": {"lr": peak},
        "model": {f"key_{index}": index for index in range(80)},  # as many keys as a real config has
        "eval": {"metric": "val/loss", "mode": "min"},
    }
    overrides = [f"optimizer={optimizer}", f"optimizer.lr={peak}", f"seed={seed}"]
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "overrides.yaml").write_text(yaml.safe_dump(overrides))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "summary.json").write_text(json.dumps({"status": "finished", "lr": peak, **lines[-1]}))


def seconds_to_open(chromium: str, page: Path) -> float:
    """From the start of navigation until every chart is drawn, by the page's own clock."""
    command = [chromium, "--headless", "--disable-gpu", "--no-first-run", "--window-size=1280,900"]
    command += [f"--disable-{name}" for name in ("quic", "background-networking", "component-update", "sync")]
    command += [f"--user-data-dir={page.parent / 'profile'}", "--dump-dom", page.as_uri()]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    drawn = re.search(r'<body data-drawn-after-ms="(\d+)"', dom)
    if not drawn:
        sys.exit("The page did not draw its charts.")
    return int(drawn[1]) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--steps", type=int, default=10_000, help="logged steps of each run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sweep, page = Path(scratch, "sweep"), Path(scratch, "report.html")
        for job in range(options.runs):
            write_run(sweep / str(job), job, options.steps)
        size = sum(file.stat().st_size for file in sweep.glob("*/metrics.jsonl"))
        print(f"{options.runs} runs of {options.steps:,} logged steps, {size / 1e6:,.0f} MB of metrics")
        start = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("trainer-runs"), sweep], check=True, stdout=subprocess.DEVNULL)
        print(f"list   {time.perf_counter() - start:.1f} s")
        start = time.perf_counter()
        command = [sys.executable, "-m", "trainer.report", str(sweep), "--out", str(page)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"build  {seconds:.1f} s, {peak / 1e6:.0f} MB of memory")
        print(f"page   {page.stat().st_size / 1e6:.1f} MB")
        if chromium := shutil.which("chromium"):
            print(f"open   {seconds_to_open(chromium, page):.1f} s")
        else:
            print("open   not measured: no chromium on PATH")


if __name__ == "__main__":
    main()
