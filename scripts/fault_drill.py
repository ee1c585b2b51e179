"""Kills a run at random moments, resumes it each time, and compares its end with an unbroken run's.

The runs have EMA, accumulation and Muon, and save so often that some kills land in a save. The GPT has dropout, and the
GAN, which is the tests' own, a second optimizer that starts late. In the last, each kill also takes the run
folder, so that the run has to come back from its mirror.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from _bench import TRAIN

from trainer.storage import checkpoint as store
from trainer.storage import shards

TESTS = Path(__file__).resolve().parents[1] / "tests"
COMMON = [
    *("optimizer=gmuon", "train.effective_batch_size=8", "train.batch_size=2", "train.ema_decay=0.9"),
    *("log.every=3", "eval.every=7", "eval.max_samples=8", "checkpoint.every=2", "wandb.mode=disabled"),
    *("hardware.threads=1", "log.sample_tokens=0"),
]
GPT = ["model.n_layer=2", "model.n_embd=32", "model.dropout=0.1", "data.block_size=16"]
GAN = [f"--config-dir={TESTS / 'conf'}", "data=points", "model=small", "task=gan", "phases.critic.start_step=9"]
GAN += ["optimizer@phases.critic.optimizer=adamw", "phases.critic.match='task.critic.*'", "phases.critic.every=2"]
DRILLS = {
    "one": [*GPT, "hardware=cpu"],
    "ranks": [*GPT, "hardware=ddp_cpu"],
    "shards": [*GPT, "hardware=fsdp_cpu"],
    "gan": [*GAN, "hardware=cpu"],
    "mirror": [*GPT, "hardware=cpu"],
}
TIMINGS = ("samples_per_s", "tokens_per_s", "mfu", "train_seconds")


def launch(folder: Path, overrides: list[str]) -> subprocess.Popen[bytes]:
    command = [*TRAIN, *overrides, *COMMON, f"hydra.run.dir={folder}", "resume=auto"]
    return subprocess.Popen(command, cwd=TESTS, stdout=subprocess.DEVNULL, start_new_session=True)


def written(folder: Path) -> int:
    path = folder / "config.yaml"
    if (folder / ".run_id").exists() and not any(folder.glob("checkpoints/.mirror.*")):
        return 0  # it has only been fetched from the mirror, and is not uploading yet
    return path.stat().st_mtime_ns if path.exists() else 0


def result(folder: Path) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    state = shards.materialize_all(store.load(max(folder.glob("checkpoints/step_*"))))
    tensors = {part: state[part] for part in ("model", "task", "ema", "task_ema")}
    tensors |= {name: phase["optimizer"]["state"] for name, phase in {"main": state, **state["phases"]}.items()}
    return [{key: value for key, value in line.items() if key not in TIMINGS} for line in lines], tensors


def drill(root: Path, name: str, kills: int, steps_per_kill: int, chance: random.Random) -> None:
    steps = steps_per_kill * (kills + 2)
    overrides = [*DRILLS[name], f"train.max_steps={steps}"]
    unbroken, broken = root / f"unbroken_{name}", root / f"broken_{name}"
    if launch(unbroken, overrides).wait():
        sys.exit("The unbroken run failed.")
    overrides += [f"checkpoint.mirror=file://{root}/mirror"] * (name == "mirror")
    # On average a life gets half of its share done, so the run outlasts the kills.
    window = json.loads((unbroken / "summary.json").read_text())["train_seconds"] / (kills + 2)
    in_a_save = 0
    for kill in range(kills):
        before, process = written(broken), launch(broken, overrides)
        while written(broken) == before and process.poll() is None:
            time.sleep(0.002)
        time.sleep(chance.uniform(0, window))
        if process.poll() is not None:
            sys.exit(f"The run ended by itself before kill {kill + 1}, with status {process.returncode}.")
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        time.sleep(0.1)
        in_a_save += any(not path.name.startswith(".mirror.") for path in broken.rglob(".*.partial"))
        if name == "mirror":
            shutil.rmtree(broken)
    if launch(broken, overrides).wait():
        sys.exit("The last resume failed.")
    (lines, tensors), (expected_lines, expected_tensors) = result(broken), result(unbroken)
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
    if lines != expected_lines:
        sys.exit("The metrics differ.")
    print(
        f"{name}: {kills} kills in {steps} updates, {in_a_save} of them in the middle of writing a file: "
        f"weights, EMA, optimizer state and all {len(lines)} lines of metrics are identical"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps-per-kill", type=int, default=40)
    parser.add_argument("--drills", nargs="+", choices=DRILLS, default=list(DRILLS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        for name in arguments.drills:
            drill(Path(root), name, arguments.kills, arguments.steps_per_kill, random.Random(arguments.seed))


if __name__ == "__main__":
    main()
