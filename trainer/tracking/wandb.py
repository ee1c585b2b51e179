"""Weights & Biases as a tracker: the training process's end.

W&B's client runs in a side process (wandb_client.py). In ours it would cost a second to import, block while its service
is stalled, and die of a scheduler's SIGTERM. Training only appends messages to a file, which unlike a pipe never fills
up. Whatever keeps the client from closing the run has one remedy: a second client plays that file again, offline.
"""

import contextlib
import json
import math
import os
import pickle
import re
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from trainer.config.secrets import for_upload, redact
from trainer.errors import UsageError
from trainer.parallel.stop import SIGNALS
from trainer.storage import checkpoint
from trainer.storage.run_folder import RunFolder
from trainer.tracking.tracker import EVALUATION_PREFIXES, RunInfo, Tracker

_HURRIED_SECONDS = 20.0  # while Slurm waits to requeue the job
_LOCAL_SECONDS = 60.0  # to import the client and write its files, on a busy machine
_CHECKPOINT_SECONDS_PER_PARAMETER = 8e-6  # weights, EMA and optimizer state, 16 bytes, at 2 MB/s
_BACKLOG_SECONDS_PER_BYTE = 1e-5
_TROUBLE = re.compile(r"wandb: (?:WARNING )?((ERROR|Fatal error|Network error).*)")
_LIMITS = [  # our key, W&B's variable, the most characters, and the forbidden ones
    ("project", "WANDB_PROJECT", 128, "/\\#?%:"),
    ("group", "WANDB_RUN_GROUP", 128, ""),
    ("tags", "WANDB_TAGS", 64, ""),
    ("", "WANDB_JOB_TYPE", 64, ""),
    ("", "WANDB_RUN_ID", 128, ":;,#?/'"),
]


class WandbTracker(Tracker):
    """Records a run in W&B. The constructor refuses names that W&B would; all later trouble costs only a warning."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings, self.takes_samples = settings, settings["upload_samples"]
        self._mode = _mode(settings["mode"])
        self._queue: IO[bytes] | None = None  # None while W&B is off
        self._client: _Client | None = None
        self._said: set[str] = set()
        if self._mode != "disabled":
            _check_names(settings)

    def start(self, run: RunInfo) -> None:
        if self._mode == "disabled":
            return
        self._run, self._home, self._cleanup = run, run.folder.absolute() / RunFolder.WANDB, contextlib.ExitStack()
        with self._warn_on_error():
            self._home.mkdir(parents=True, exist_ok=True)
            upload_seconds = 30.0
            if self._settings["upload_best"]:
                upload_seconds += _CHECKPOINT_SECONDS_PER_PARAMETER * run.headline["parameters"]
            self._timeouts = _seconds("WANDB_INIT_TIMEOUT", 15.0), _seconds("WANDB_FINISH_TIMEOUT", upload_seconds)
            # The file loses its name at once, so that not even a killed run leaves it behind.
            with tempfile.NamedTemporaryFile(dir=self._home) as file:
                ends = map(Path(file.name).open, ("ab", "rb", "rb"))
                self._queue, *self._readers = map(self._cleanup.enter_context, ends)
            job = {"home": self._home, "name": run.name, "group": run.group, "resumed": run.resumed}
            job |= {"settings": dict(self._settings), "config": {**run.config, **run.headline}, "argv": sys.argv}
            job = for_upload(job) | {"config": for_upload(job["config"])}
            self._send("open", job | {"pid": os.getpid(), "signals": SIGNALS, "new_id": os.urandom(6).hex()})

    def advance(self, step: int) -> None:
        if self._queue and not self._client:  # only now, so that it does not delay the first update
            with self._warn_on_error():
                self._client = self._launch("client.log", self._mode)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        memory = {"memory_mb": _peak_memory_mb()} if self._queue and "train/loss" in metrics else {}
        self._send("log", {**metrics, **memory, "step": step})

    def log_text(self, step: int, name: str, text: str) -> None:
        self._send("media", (step, name, text))

    def log_image(self, step: int, name: str, image: Any) -> None:
        self._send("media", (step, name, image))

    def log_table(self, step: int, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        self._send("media", (step, name, [columns, *rows]))

    def update_summary(self, summary: Mapping[str, Any]) -> None:
        values = {name: summary[name] for name in summary if name == "step" or name.startswith(EVALUATION_PREFIXES)}
        values |= {f"best/{name}": value for name, value in (summary.get("best") or {}).items()}
        # Null stands for a non-finite value. Left out, a diverged run would show its last good loss.
        values = {name: math.nan if value is None else value for name, value in values.items()}
        error = for_upload(summary["error"]) if summary.get("error") else None
        self._send("summary", values | {"status": summary.get("status"), "error": error})

    def finish(self, summary: Mapping[str, Any], best_checkpoint: Path | None, hurry: bool) -> None:
        self.update_summary(summary)
        upload, comes_back = None, hurry and summary.get("status") == "stopped"  # and uploads its best then
        if self._queue and best_checkpoint and self._settings["upload_best"] and not comes_back:
            try:
                upload = checkpoint.for_upload(best_checkpoint.absolute(), self._home)
            except (UsageError, OSError, RuntimeError) as error:
                self._say_once(f"W&B could not log the best checkpoint: {error}")
        self._send("finish", (summary.get("status"), upload, summary.get("best")))
        if self._queue:
            with self._warn_on_error(), self._cleanup:
                self._say_how_to_sync(self._close(self._queue.tell(), hurry))
            self._queue = None

    def _close(self, queue_bytes: int, hurry: bool) -> Path | None:
        """Waits until a client has recorded the whole run, and returns that client's folder."""
        seconds = sum(self._timeouts) + _LOCAL_SECONDS + _BACKLOG_SECONDS_PER_BYTE * queue_bytes
        seconds = _HURRIED_SECONDS if hurry else seconds
        client = self._client or self._launch("client.log", "offline" if hurry else self._mode)
        if not hurry or client.is_offline():
            client.stop_after(seconds)
        if client.succeeded():
            return client.folder
        replay = self._launch("replay.log", "offline")
        replay.stop_after(seconds)
        client.stop_after(0)  # in a hurry, it had as long to upload as the replay took
        kept, spare = (replay, client) if replay.succeeded() and not client.succeeded() else (client, replay)
        if kept.succeeded() and spare.folder not in (None, kept.folder):
            shutil.rmtree(str(spare.folder), ignore_errors=True)
        return kept.folder

    def _launch(self, log_name: str, mode: str) -> "_Client":
        env = _environment()
        env["WANDB_INIT_TIMEOUT"], env["WANDB_FINISH_TIMEOUT"] = map(str, self._timeouts)
        env |= {"WANDB_MODE": mode} if mode else {}
        client = _Client(self._readers.pop(), self._home / log_name, env, self._say_once)
        self._cleanup.callback(client.close)
        return client

    def _send(self, kind: str, content: Any) -> None:
        if self._queue:
            with self._warn_on_error():
                self._queue.write(pickle.dumps((kind, content if kind in ("log", "summary") else redact(content))))
                self._queue.flush()
                if self._client:
                    self._client.read_output()

    def _say_how_to_sync(self, folder: Path | None) -> None:
        if folder:  # each invocation of a resumed run has a folder of its own
            files = sorted(folder.parent.glob(f"offline-run-*/{next(folder.glob('*.wandb')).name}"))
            if waiting := [str(file.parent) for file in files if not Path(f"{file}.synced").exists()]:
                self._say_once(f"To upload this run to W&B: {shlex.join(['wandb', 'sync', *waiting])}")

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._run.say(redact(line))

    @contextlib.contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._queue = None
            with contextlib.suppress(Exception), self._cleanup:
                self._say_once(f"W&B is off for the rest of this run: {error}")


class _Client:
    """A side process that plays the queue into W&B, and what its output has told of it."""

    def __init__(self, queue: IO[bytes], log: Path, env: dict[str, str], say: Callable[[str], None]) -> None:
        self.folder: Path | None = None
        self._env, self._say, self._unread, self._troubles = env, say, b"", set[str]()
        with log.open("ab") as output:
            self._output = log.open("rb", buffering=0)
            self._output.seek(0, os.SEEK_END)
            # With -P, the script's neighbours (this file!) hide no module. Its own session is safe from Ctrl-C.
            script = str(Path(__file__).with_name("wandb_client.py"))
            self._process = subprocess.Popen(
                [sys.executable, "-P", script],
                stdin=queue,
                stdout=output,
                stderr=output,
                env=env,
                start_new_session=True,
            )

    def read_output(self) -> None:
        *lines, self._unread = (self._unread + self._output.read()).split(b"\n")
        for line in (raw.decode(errors="replace") for raw in lines):
            if line.startswith('["say", '):
                self._say(json.loads(line)[1])
            elif line.startswith('["folder", '):
                self.folder, self._troubles = Path(json.loads(line)[1]), set()
            elif (trouble := _TROUBLE.match(line)) and trouble[2] not in self._troubles:
                self._troubles.add(trouble[2])
                self._say(f"W&B has trouble, and training goes on: {trouble[1]}")
        if self._process.poll():
            self._say(f"W&B's client has stopped early, which does not affect training. See {self._output.name}")

    def is_offline(self) -> bool:
        return self.folder.name.startswith("offline") if self.folder else self._env.get("WANDB_MODE") == "offline"

    def succeeded(self) -> bool:
        return self._process.poll() == 0 and self._troubles <= {"Network error"}  # which it retries

    def stop_after(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self._process.kill()
        self._process.wait()
        self.read_output()

    def close(self) -> None:
        with self._output:
            self.stop_after(0)


def _mode(configured: str) -> str:
    return os.environ.get("WANDB_MODE", "") if configured == "auto" else configured


def _environment() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if value or not name.startswith("WANDB_")}
    env.setdefault("WANDB_ERROR_REPORTING", "false")
    env.pop("WANDB_SERVICE", None)  # a client in the user's own code is none of ours
    return env


def _check_names(settings: Mapping[str, Any]) -> None:
    for key, variable, longest, forbidden in _LIMITS:
        for source, given in ((f"wandb.{key}", settings.get(key)), (variable, os.environ.get(variable))):
            if not given:
                continue
            names = [given] if key != "tags" else given.split(",") if isinstance(given, str) else given
            for name in map(str, names):
                if not 0 < len(name) <= longest or set(name) & set(forbidden):
                    rule = f"1 to {longest} characters" + (f", and none of {' '.join(forbidden)}" if forbidden else "")
                    raise UsageError(f"W&B refuses {redact(name)!r} in {source}. Give a name of {rule}.")


def _seconds(variable: str, default: float) -> float:
    with contextlib.suppress(ValueError):
        if (seconds := float(os.environ.get(variable, ""))) > 0:
            return seconds
    return default


def _peak_memory_mb() -> float:
    """Returns the most memory that this process has held: on its GPU, if it has used one."""
    torch = sys.modules.get("torch")
    if torch and (on_gpu := torch.cuda.is_initialized() and torch.cuda.max_memory_allocated()):
        return on_gpu / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
