"""What W&B costs the training process, and what an outage loses: our tracker against the client used directly.

Each trial is a process that logs to the tests' stand-in server on loopback. It meets its fault half way, or at the
start. Then the server recovers, `wandb sync` runs, and the lines on the server are counted. Needs the `dev` extra.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from _bench import processor

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

LINES = 1000
FAULTS = ["none", "server hangs from the start", "server hangs", "server hangs, pre-empted", "SIGTERM to all"]
Log, Finish = Callable[[int, dict[str, float]], None], Callable[[bool], None]


def tracker() -> tuple[Log, Finish]:
    from trainer.tracking.tracker import RunInfo
    from trainer.tracking.wandb import WandbTracker

    names = dict.fromkeys(["project", "entity", "group", "name"])
    ours = WandbTracker({"mode": "online", "tags": [], "upload_best": False, "upload_samples": False, **names})
    ours.start(RunInfo(Path.cwd(), "run", None, {}, {}, False, 0, -1, LINES, lambda line: None))
    ours.advance(1)
    return ours.log, lambda hurry: ours.finish({"status": "finished"}, None, hurry)


def direct() -> tuple[Log, Finish]:
    import wandb

    settings = wandb.Settings(console="off", x_save_requirements=False, x_transaction_log_flush_interval=1)
    try:
        run = wandb.init(settings=settings)
    except wandb.Error:
        wandb.teardown()
        run = wandb.init(settings=settings, mode="offline")
    return lambda step, metrics: run.log({"step": step, **metrics}), lambda hurry: run.finish()


def train(contender: str, fault: str) -> None:
    """Prints the seconds of the start, of one logged line and of the finish. It waits half way for its fault."""
    started = time.perf_counter()
    log, finish = {"tracker": tracker, "direct": direct}[contender]()
    start, logging = time.perf_counter() - started, 0.0
    for step in range(1, LINES + 1):
        metrics = {"train/loss": 1 / step} | {f"metric{number}": step / 7 for number in range(8)}
        started = time.perf_counter()
        with contextlib.suppress(Exception):
            log(step, metrics)
        logging += time.perf_counter() - started
        time.sleep(0.002)  # an update
        if step == LINES // 2:
            print("half way", flush=True)
            input()
    started = time.perf_counter()
    with contextlib.suppress(Exception):
        finish("pre-empted" in fault)
    print(json.dumps([start, logging / LINES, time.perf_counter() - started]), flush=True)


def trial(contender: str, fault: str, timeout: float) -> list[float]:
    import pytest
    from wandb_standin import KEY, StandIn, wait_until

    with StandIn() as server, tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        server.isolate(patch, Path(folder, "home"))
        env = {"WANDB_API_KEY": KEY, "WANDB_INIT_TIMEOUT": str(timeout), "WANDB_FINISH_TIMEOUT": str(timeout)}
        options: dict[str, Any] = {"cwd": folder, "env": os.environ | env, "stderr": subprocess.DEVNULL, "text": True}
        server.fault = "hang" if "start" in fault else None
        command = [sys.executable, str(ROOT / "scripts/benchmark_wandb.py"), "--train", contender, fault]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as process:
            assert process.stdout is not None
            next(line for line in process.stdout if line.startswith("half way"))
            if not server.fault:
                wait_until(lambda: server.runs)
                time.sleep(1)  # the client catches up
            if "SIGTERM" in fault:  # the trainer itself would go on to save
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.terminate()
            server.fault = "hang" if "hangs" in fault else None
            output = process.communicate("\n")[0]
        start, line, finish = json.loads(next(line for line in output.splitlines() if line.startswith("[")))
        server.fault = None
        if fault != "none":
            online = ["--include-online"] if contender == "direct" else []
            sync = [sys.executable, "-m", "wandb", "sync", *online, "wandb"]
            subprocess.run(sync, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, **options)
        arrived = {step for run in server.runs.values() for step, _ in run.series("train/loss")}
    return [start * 1e3, line * 1e6, finish, LINES - len(arrived)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=5.0, help="seconds, for WANDB_INIT_TIMEOUT and _FINISH_")
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(*options.train)
    print(f"Medians of {options.rounds} rounds, {LINES} lines, timeouts of {options.timeout:g} s; {processor()}")
    print(f"{'fault':28}{'':8}{'start, ms':>12}{'a line, µs':>12}{'finish, s':>12}{'lines lost':>12}")
    for fault in FAULTS:
        results: dict[str, list[list[float]]] = {"tracker": [], "direct": []}
        for _ in range(options.rounds):
            for contender, trials in results.items():
                trials.append(trial(contender, fault, options.timeout))
        for contender, trials in results.items():
            start, line, finish, lost = map(statistics.median, zip(*trials, strict=True))
            print(f"{fault:28}{contender:8}{start:12,.0f}{line:12,.0f}{finish:12.2f}{lost:12.0f}", flush=True)


if __name__ == "__main__":
    main()
