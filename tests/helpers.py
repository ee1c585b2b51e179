import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import trainer
from trainer.cli import train
from trainer.storage import checkpoint as store
from trainer.storage.shards import materialize_all

TESTS = Path(__file__).parent
ROOT = TESTS.parent
TOY = ["--config-dir", str(TESTS / "conf"), "experiment=toy"]
POINTS = ["data=points", "model=small"]
GAN = [*POINTS, "task=gan", "optimizer@phases.critic.optimizer=adamw", "phases.critic.match='task.critic.*'"]
GAN += ["phases.critic.optimizer.eps=1e-3"]
TORCHRUN = ("-m", "torch.distributed.run")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
TIMINGS = ("samples_per_s", "tokens_per_s", "mfu", "train_seconds")
ENV = {**os.environ, "COLUMNS": "2000", "PYTHONPATH": os.pathsep.join([str(ROOT), str(TESTS)])}


def fit(folder, *overrides, **objects):
    """A toy run, in this process or on its ranks."""
    return trainer.fit([*TOY, f"hydra.run.dir={folder}", *overrides], **objects)


def command(*overrides):
    """The command line, in this process. Returns its exit status."""
    return train([*TOY, *map(str, overrides)])


def launch(*overrides, before=(sys.executable,), env=None, **options):
    """The command line, in a process and a session of its own."""
    words = [*before, str(ROOT / "train.py"), *TOY, *map(str, overrides)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(words, env=ENV | (env or {}), start_new_session=True, **pipes | options)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def lines(folder, key=None):
    records = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in r.items() if k not in TIMINGS} for r in records if key is None or key in r]


def column(folder, key):
    return [record[key] for record in lines(folder, key)]


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def checkpoint(folder, pattern="step_*"):
    path = max(path for path in Path(folder).glob(f"checkpoints/{pattern}") if path.suffix in ("", ".pt"))
    return materialize_all(store.load(path)) if path.is_dir() else torch.load(path, weights_only=True)


def outputs(folder):
    """The predictions and the media of a run."""
    predictions = {path.stem: load_file(path) for path in Path(folder).glob("predictions/*.safetensors")}
    files = [*Path(folder).glob("media/*"), *Path(folder).glob("predictions/*.json")]
    return predictions, {path.name: path.read_bytes() for path in files}


def assert_same_run(one, other):
    """Bit for bit."""
    assert lines(one) == lines(other)
    a, b = checkpoint(one), checkpoint(other)
    for part in ("step", "model", "task", "ema"):
        torch.testing.assert_close(a[part], b[part], rtol=0, atol=0)
    for x, y in zip((a, *a["phases"].values()), (b, *b["phases"].values()), strict=True):
        torch.testing.assert_close(x["optimizer"]["state"], y["optimizer"]["state"], rtol=0, atol=0)
    assert summary(one)["best"] == summary(other)["best"]
    a, b = (checkpoint(folder, "best*") for folder in (one, other))
    torch.testing.assert_close((a["step"], a["model"]), (b["step"], b["model"]), rtol=0, atol=0)
    torch.testing.assert_close(outputs(one)[0], outputs(other)[0], rtol=0, atol=0)
    assert outputs(one)[1] == outputs(other)[1]


def assert_close_runs(one, other):
    assert column(one, "lr") == column(other, "lr")
    torch.testing.assert_close(checkpoint(one)["model"], checkpoint(other)["model"], rtol=0, atol=1e-5)
    for key in ("train/loss", "grad_norm", "val/loss"):
        torch.testing.assert_close(column(one, key), column(other, key), rtol=1e-4, atol=1e-5)


def hook(name, target, **keys):
    """The override that adds one of research.py's hooks."""
    return f"hooks.{name}={{{','.join(f'{k}:{v}' for k, v in {'_target_': f'research.{target}', **keys}.items())}}}"


def options(group):
    return sorted(path.stem for path in (ROOT / "conf" / group).glob("*.yaml"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
