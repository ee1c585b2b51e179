"""The side process that holds the W&B client: it plays a queue file from wandb_run.py into one W&B run.

It runs as a script and imports nothing of the package. The queue's first line describes the job, and each
further line is [kind, content].
"""

import base64
import contextlib
import gc
import html
import json
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

_DEFAULT_PROJECT = "hydra-trainer"
_POLL_SECONDS = 0.05
_ORPHAN_SECONDS = 15.0
_LONGEST_NAME = 128  # the server's limit for a group


def _main(queue_path: Path, flags: list[str]) -> None:
    # These ask the trainer to save and stop; it then tells us to finish.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    with queue_path.open("rb") as queue:
        job = json.loads(queue.readline())
        if "--offline" in flags:
            job["settings"]["mode"] = "offline"
        job["same_run"] = job["resumed"] or "--same-run" in flags
        sys.argv = job["argv"]  # W&B shows it as the run's command
        threading.Thread(target=_follow_trainer_out, args=(job, queue_path), daemon=True).start()
        if run := _open_run(job):
            _play(run, job, _messages(queue, job))


def _reply(**fields: Any) -> None:
    # The client shares this output, and may have left a line unfinished.
    os.write(sys.stdout.fileno(), f"\n{json.dumps({'reply': fields})}\n".encode())


def _is_orphan(job: dict[str, Any]) -> bool:
    return os.getppid() != job["trainer_pid"]


def _interrupt_trainer(job: dict[str, Any]) -> None:
    """The stop button on the run's page."""
    if not _is_orphan(job):
        os.kill(job["trainer_pid"], signal.SIGINT)


def _follow_trainer_out(job: dict[str, Any], queue_path: Path) -> None:
    """If the trainer is killed, leave time to close the run, then exit even if the client hangs."""
    while not _is_orphan(job):
        time.sleep(1)
    time.sleep(_ORPHAN_SECONDS)
    queue_path.unlink(missing_ok=True)
    os._exit(1)


def _messages(queue: BinaryIO, job: dict[str, Any]) -> Iterator[list[Any]]:
    line = b""
    while True:
        orphan = _is_orphan(job)  # asked before reading, so that the trainer's last lines are not missed
        line += queue.readline()
        if line.endswith(b"\n"):
            yield json.loads(line)
            line = b""
        elif orphan:
            Path(queue.name).unlink(missing_ok=True)
            summary = {"status": "failed", "error": "The training process was killed."}
            yield ["finish", {"summary": summary, "checkpoint": None}]
        else:
            time.sleep(_POLL_SECONDS)


def _prepare_environment(job: dict[str, Any], saved: dict[str, Any]) -> None:
    """Put our choices among the WANDB_* variables, so that the client's own rules do the rest."""
    env = os.environ
    for name in [name for name, value in env.items() if name.startswith("WANDB_") and not value]:
        del env[name]
    env.pop("WANDB_SERVICE", None)  # a client in the user's own code is none of ours
    env.setdefault("WANDB_ERROR_REPORTING", "false")
    env.setdefault("WANDB_DIR", job["folder"])
    env.setdefault("WANDB_DATA_DIR", str(Path(job["folder"], "wandb")))  # tables wait here for a sync
    env.setdefault("WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL", "1")  # what a lost machine can take with it
    env["WANDB_INIT_TIMEOUT"] = str(job["connect_seconds"])
    env["WANDB_FINISH_TIMEOUT"] = str(job["upload_seconds"])
    if job["settings"]["mode"] != "auto":
        env["WANDB_MODE"] = job["settings"]["mode"]

    in_sweep = job["default_group"] is not None
    under_agent = "WANDB_SWEEP_ID" in env
    is_branch = not job["resumed"] and job["config"].get("resume") not in (None, "auto")
    if in_sweep or (is_branch and not under_agent):
        env.pop("WANDB_RUN_ID", None)
        env.pop("WANDB_RESUME", None)
    if not (under_agent and "WANDB_RUN_ID" in env):
        env["WANDB_RUN_ID"] = saved.get("id") or env.get("WANDB_RUN_ID") or os.urandom(6).hex()
    if job["resumed"]:
        env["WANDB_RESUME"] = "allow"


def _open_run(job: dict[str, Any]) -> Any:
    identity_file = Path(job["folder"], "wandb", "run.json")
    saved = {}
    if job["same_run"]:
        with contextlib.suppress(OSError, ValueError):
            saved = json.loads(identity_file.read_text())
    _prepare_environment(job, saved)

    gc.disable()  # the import makes many objects, and no garbage
    import wandb

    gc.freeze()
    gc.enable()

    ambient = wandb.setup().settings  # from WANDB_* variables and W&B's settings files
    if ambient.mode == "disabled":
        return None
    typed = job["settings"]
    fallbacks = {
        "project": ambient.project or _DEFAULT_PROJECT,
        "entity": ambient.entity,
        "group": ambient.run_group or (job["default_group"] or "")[:_LONGEST_NAME],
        "name": ambient.run_name or job["default_name"],
    }
    identity = {key: str(typed.get(key) or saved.get(key) or value or "") or None for key, value in fallbacks.items()}
    options: dict[str, Any] = {
        **identity,
        "tags": [str(tag) for tag in typed.get("tags") or []] or None,
        "config": job["config"],
        "settings": wandb.Settings(
            console="off",
            silent=False,  # the trainer reads our output for the client's errors
            quiet=True,
            finish_timeout_raises=True,
            stop_fn=lambda: _interrupt_trainer(job),
            x_stats_pid=job["trainer_pid"],
            x_save_requirements=False,  # it reads every installed package; summary.json has the versions
        ),
    }
    run = None
    if ambient.mode not in ("offline", "dryrun"):
        run = _open_online(options, required=typed["mode"] == "online")
    run = run or wandb.init(mode="offline", **options)

    identity |= {"id": run.id, "project": run.project, "entity": run.entity or None}
    partial = identity_file.with_suffix(".partial")
    partial.write_text(json.dumps(identity))
    partial.replace(identity_file)
    _reply(folder=run.settings.sync_dir)
    return run


def _open_online(options: dict[str, Any], *, required: bool) -> Any:
    import wandb

    try:
        if wandb.login(prompt=False, verify=False):
            run = wandb.init(**options)
            _reply(say=f"W&B run: {run.url}")
            return run
        if required:
            _reply(say="W&B records offline, since you are not logged in. Run `wandb login`.")
    except Exception as error:
        reason = _one_line(error).partition(" Consider increasing")[0]  # advice for callers of wandb.init
        _reply(say=f"W&B records offline, since it could not start online: {reason}")
        wandb.teardown()  # drops the half-open run, which holds our id
    return None


def _play(run: Any, job: dict[str, Any], messages: Iterator[list[Any]]) -> None:
    # W&B's own step only counts rows: given ours, it would drop the updates that a resumed run does again.
    run.define_metric("step", hidden=True)
    run.define_metric("*", step_metric="step")
    # An agent's `optimizer=sgd` takes the place of the config's `optimizer` node.
    for name, node in job["config"].items():
        if isinstance(node, dict) and not isinstance(run.config.get(name), dict):
            run.config.update({f"{name}_config": node}, allow_val_change=True)

    run.summary.update({"status": "running", "error": None})
    best = _Best(job)
    for kind, content in messages:
        if kind == "finish":
            _finish(run, **content)
            return
        if kind == "metrics":
            run.log(_with_nan(content))
            if best.improves(content):
                run.summary.update(_best_columns(content))
        else:
            with _optional(kind):
                media = _text(content) if kind == "text" else _table(content)
                run.log({"step": content["step"], f"samples/{kind}": media})


class _Best:
    """Follows the objective, so that the summary has the best values while the run is going."""

    def __init__(self, job: dict[str, Any]) -> None:
        objective = job["config"].get("eval", {})
        self._metric = objective.get("metric")
        self._sign = -1 if objective.get("mode") == "max" else 1
        self._lowest = math.inf
        if job["resumed"]:
            with (
                contextlib.suppress(OSError, ValueError),
                Path(job["folder"], "metrics.jsonl").open() as past,
            ):
                for line in past:
                    self.improves(json.loads(line))

    def improves(self, record: dict[str, Any]) -> bool:
        is_evaluation = any(name.startswith("val") for name in record)
        value = record.get(self._metric) if is_evaluation else None
        if value is None or not self._sign * value <= self._lowest:
            return False
        self._lowest = self._sign * value
        return True


def _with_nan(record: dict[str, Any]) -> dict[str, Any]:
    """Null stands for a non-finite value. Left out, a diverged run would show its last good loss."""
    return {name: math.nan if value is None else value for name, value in record.items()}


def _best_columns(record: dict[str, Any]) -> dict[str, Any]:
    return {f"best/{name}": value for name, value in _with_nan(record).items()}


def _text(content: dict[str, Any]) -> Any:
    import wandb

    page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(content["text"])}</pre>'
    return wandb.Html(page.encode(errors="replace").decode(), inject=False, data_is_not_path=True)


def _table(content: dict[str, Any]) -> Any:
    import numpy as np
    import wandb
    from PIL import Image

    def cell(value: Any) -> Any:
        if not (isinstance(value, dict) and "pixels" in value):
            return value
        height, width = value["shape"][:2]
        pixels = np.frombuffer(base64.b64decode(value["pixels"]), np.uint8).reshape(height, width, -1)
        return wandb.Image(Image.fromarray(pixels if pixels.shape[2] in (3, 4) else pixels[..., 0]))

    rows = [[cell(value) for value in row] for row in content["rows"]]
    return wandb.Table(columns=content["columns"], data=rows, allow_mixed_types=True)


def _finish(run: Any, summary: dict[str, Any], checkpoint: str | None) -> None:
    import wandb

    best = summary.get("best") or {}
    last = {name: value for name, value in summary.items() if name == "step" or name.startswith("val")}
    outcome = {"status": summary.get("status"), "error": summary.get("error")}
    run.summary.update(_with_nan(last) | _best_columns(best) | outcome)
    if checkpoint:
        with _optional("best checkpoint"):
            name = re.sub(r"[^\w.-]", "-", f"best-{run.id}", flags=re.ASCII)
            artifact = wandb.Artifact(name, type="model", metadata=best)
            artifact.add_file(checkpoint, name="best.pt", skip_cache=True)
            run.log_artifact(artifact, aliases=["best"])
    try:
        run.finish(exit_code=int(summary.get("status") == "failed"))
        _reply(uploaded=True)
    except TimeoutError:
        _reply(say=f"W&B did not take the whole run within {run.settings.finish_timeout:.0f} s.")


@contextlib.contextmanager
def _optional(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _reply(say=f"W&B could not log the {what}: {_one_line(error)}")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


if __name__ == "__main__":
    try:
        _main(Path(sys.argv[1]), sys.argv[2:])
    except Exception as failure:
        _reply(say=f"W&B failed: {_one_line(failure)}")
        raise
