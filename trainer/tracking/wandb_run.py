"""The training process's end of a W&B run.

The client lives in a side process (wandb_process.py), so that its imports, threads, hooks and network waits
never touch training. The two talk through files, which unlike pipes never fill up: we append messages to a
queue file, and read the other's replies from its output.
"""

import base64
import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.secrets import redact

_CONNECT_SECONDS = 15.0
_UPLOAD_SECONDS = 30.0
_LOCAL_SECONDS = 60.0  # to import the client and write its files, on a busy machine
_CHECKPOINT_SECONDS_PER_PARAMETER = 8e-6  # weights, EMA and optimizer state, 16 bytes, at 2 MB/s
_BACKLOG_SECONDS_PER_BYTE = 1e-5
_CLIENT_TROUBLE = re.compile(r"wandb: (?:WARNING )?((?:ERROR|Fatal error|Network error).*)")


class WandbRun:
    """One W&B run. No method raises: whatever goes wrong with W&B is a warning through `say`."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        *,
        folder: Path,
        config: Mapping[str, Any],
        columns: Mapping[str, Any],
        default_name: str,
        default_group: str | None,
        resumed: bool,
        say: Callable[[str], None],
    ) -> None:
        mode = settings.get("mode") or "auto"
        self._active = (os.environ.get("WANDB_MODE") if mode == "auto" else mode) != "disabled"
        self._home = folder.absolute() / "wandb"
        self._say = say
        self._said: set[str] = set()
        self._upload_best = bool(settings.get("upload_best"))
        upload_seconds = _UPLOAD_SECONDS
        if self._upload_best:
            upload_seconds += _CHECKPOINT_SECONDS_PER_PARAMETER * (columns.get("parameters") or 0)
        self._job: dict[str, Any] = {
            "settings": {**settings, "mode": mode},
            "folder": str(self._home.parent),
            "config": {**config, **columns},
            "default_name": default_name,
            "default_group": default_group,
            "resumed": resumed,
            "argv": sys.argv,
            "trainer_pid": os.getpid(),
            "connect_seconds": _seconds("WANDB_INIT_TIMEOUT", _CONNECT_SECONDS),
            "upload_seconds": _seconds("WANDB_FINISH_TIMEOUT", upload_seconds),
        }
        self._cleanup = contextlib.ExitStack()
        self._queue: Any = None
        self._process: subprocess.Popen[bytes] | None = None
        self._unread = b""
        self._client_folder: Path | None = None
        self._uploaded = False
        self._client_complained = False

    def start(self) -> None:
        """Start the client, and return at once. What was logged before is kept."""
        if self._active and self._process is None:
            with self._warn_on_error():
                self._open_queue()
                self._launch()

    def log(self, record: Mapping[str, Any]) -> None:
        """Log one line of metrics.jsonl."""
        self._send("metrics", record)

    def log_text(self, step: int, text: str) -> None:
        self._send("text", {"step": step, "text": text})

    def log_predictions(self, step: int, columns: list[str], rows: list[list[Any]]) -> None:
        """Log a table. A cell may be a uint8 array of shape (height, width, channels)."""
        self._send("predictions", {"step": step, "columns": columns, "rows": rows})

    def finish(self, summary: Mapping[str, Any], best_checkpoint: Path | None) -> None:
        """Close the run, wait for the client for a bounded time, and say how to upload what is left."""
        if not self._active:
            return
        checkpoint = best_checkpoint.absolute() if best_checkpoint and self._upload_best else None
        with self._warn_on_error(), self._cleanup:
            self._send("finish", {"summary": redact(summary), "checkpoint": checkpoint})
            self.start()
            if self._active and not self._wait():
                self._record_again_offline()
            self._say_how_to_sync()
        self._active = False

    @contextlib.contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._active = False
            with contextlib.suppress(Exception):
                self._cleanup.close()
                self._say_once(f"W&B is off for the rest of this run: {error}")

    def _send(self, kind: str, content: Mapping[str, Any]) -> None:
        if not self._active:
            return
        with self._warn_on_error():
            self._open_queue()
            self._queue.write(_encode([kind, dict(content)]))
            self._queue.flush()
            if self._process is not None:
                self._read_replies()

    def _open_queue(self) -> None:
        if self._queue is None:
            self._home.mkdir(parents=True, exist_ok=True)
            # The client of a killed run may still be reading its own queue.
            path = self._home / f"queue-{os.urandom(4).hex()}.jsonl"
            self._cleanup.callback(path.unlink, missing_ok=True)
            self._queue = self._cleanup.enter_context(path.open("wb"))
            self._queue.write(_encode(redact(self._job)))
            self._queue.flush()

    def _launch(self, *flags: str) -> None:
        script = Path(__file__).with_name("wandb_process.py")
        with (self._home / "client.log").open("ab") as output:
            self._replies = self._cleanup.enter_context(Path(output.name).open("rb", buffering=0))  # noqa: SIM115
            self._replies.seek(0, os.SEEK_END)
            self._process = subprocess.Popen(
                # -P: the script's neighbours, such as secrets.py, must not hide the standard library.
                [sys.executable, "-P", script, self._queue.name, *flags],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        self._cleanup.callback(self._process.wait)
        self._cleanup.callback(self._process.kill)

    def _wait(self) -> bool:
        """Whether the side process closed the run in time."""
        assert self._process is not None
        network_seconds = 2 * self._job["connect_seconds"] + self._job["upload_seconds"]
        try:
            self._process.wait(network_seconds + _LOCAL_SECONDS + _BACKLOG_SECONDS_PER_BYTE * self._queue.tell())
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._read_replies()
        return self._process.returncode == 0

    def _record_again_offline(self) -> None:
        """The client died, as when a scheduler signals every process of a job. The queue still has it all."""
        broken, self._client_folder = self._client_folder, None
        self._launch("--offline", *(["--same-run"] if broken else []))
        if self._wait() and broken and broken != self._client_folder:
            shutil.rmtree(broken, ignore_errors=True)

    def _read_replies(self) -> None:
        assert self._process is not None
        died = self._process.poll()
        *lines, self._unread = (self._unread + self._replies.read()).split(b"\n")
        for line in (raw.decode(errors="replace") for raw in lines):
            if line.startswith('{"reply": '):
                reply = json.loads(line)["reply"]
                if "say" in reply:
                    self._say_once(reply["say"])
                if "folder" in reply:
                    self._client_folder = Path(reply["folder"])
                self._uploaded = reply.get("uploaded", self._uploaded)
            elif (trouble := _CLIENT_TROUBLE.match(line)) and not self._client_complained:
                self._client_complained = True
                self._say_once(f"W&B has trouble, and training goes on: {trouble[1]}")
        if died:
            self._say_once(f"W&B's client stopped, and training goes on. See {self._replies.name}")

    def _say_how_to_sync(self) -> None:
        if (current := self._client_folder) is None:
            return
        run_file = next(current.glob("*.wandb")).name
        # Each invocation of a resumed run has a folder of its own.
        files = sorted(current.parent.glob(f"offline-run-*/{run_file}"))
        waiting = [str(file.parent) for file in files if not Path(f"{file}.synced").exists()]
        if current.name.startswith("run-") and (self._client_complained or not self._uploaded):
            waiting = ["--include-online", *waiting, str(current)]
        if waiting:
            self._say_once(f"To upload this run to W&B: {shlex.join(['wandb', 'sync', *waiting])}")

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._say(redact(line))


def _seconds(variable: str, default: float) -> float:
    try:
        seconds = float(os.environ.get(variable, ""))
    except ValueError:
        return default
    return seconds if seconds > 0 else default


def _encode(message: Any) -> bytes:
    return json.dumps(message, default=_plain, skipkeys=True).encode() + b"\n"


def _plain(value: Any) -> Any:
    if getattr(value, "ndim", 0) >= 2 and str(value.dtype) == "uint8":
        return {"pixels": base64.b64encode(value.tobytes()).decode(), "shape": value.shape}
    return value.tolist() if hasattr(value, "tolist") else str(value)
