"""The side process that holds W&B's client: it plays the messages on its standard input into one W&B run.

It runs as a script and imports nothing of the package. It exits with 0 only if it has closed the run.
"""

import contextlib
import gc
import html
import json
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import wandb

_ORPHAN_SECONDS = 15.0
_stopped_by_wandb = threading.Event()


def _main() -> None:
    _, job = pickle.load(sys.stdin.buffer)
    for number in job["signals"]:  # these ask the trainer to save and stop; it then tells us to finish
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_follow_trainer_out, args=(job["pid"],), daemon=True).start()
    if not (run := _open_run(job)):
        return
    # W&B's own step only counts rows: given ours, it would drop the updates that a resumed run does again.
    run.define_metric("step", hidden=True)
    run.define_metric("*", step_metric="step")
    for name, node in job["config"].items():  # an agent's `optimizer=sgd` replaces the node `optimizer`
        if isinstance(node, dict) and not isinstance(run.config.get(name), dict):
            run.config.update({f"{name}_config": node}, allow_val_change=True)
    run.summary.update({"status": "running", "error": None})
    for message in _messages(job["pid"]):
        match message:
            case "log", row:
                run.log(row)
            case "summary", values:
                run.summary.update(values)
            case "media", (step, name, content):
                with _optional(name):
                    is_reserved = name == "step" or name.startswith("_")
                    run.log({"step": step, f"media/{name}" if is_reserved else name: _media(content)})
            case "finish", (status, checkpoint, best):
                if checkpoint:
                    with _optional("the best checkpoint"):
                        name = re.sub(r"[^\w.-]", "-", f"best-{run.id}", flags=re.ASCII)
                        artifact = wandb.Artifact(name, type="model", metadata=_metadata(best, job["config"]))
                        add: Any = artifact.add_dir if checkpoint.is_dir() else artifact.add_file
                        add(str(checkpoint), name=checkpoint.name, skip_cache=True)
                        run.log_artifact(artifact, aliases=["best"])
                is_preempted = status == "stopped" and not _stopped_by_wandb.is_set()
                if is_preempted:  # so a sweep queues it again, and does not take its score for final
                    run.mark_preempting()
                run.finish(exit_code=int(is_preempted or status == "failed"))
                return


def _metadata(best: dict[str, Any] | None, config: dict[str, Any]) -> dict[str, Any]:
    """W&B takes up to 100 keys, and no infinity. The step and the objective come first."""
    first = "step", (config.get("eval") or {}).get("metric")
    finite = [(key, value) for key, value in (best or {}).items() if value is not None and math.isfinite(value)]
    return dict(sorted(finite, key=lambda item: item[0] not in first)[:100])


def _messages(trainer_pid: int) -> Iterator[tuple[str, Any]]:
    queue = sys.stdin.buffer
    while True:
        killed, position = os.getppid() != trainer_pid, queue.tell()  # asked first, lest its last messages be missed
        try:
            yield pickle.load(queue)
        except (EOFError, pickle.UnpicklingError):  # the message is not all there yet
            if killed:
                yield "summary", {"status": "failed", "error": "The training process was killed."}
                yield "finish", ("failed", None, None)
            queue.seek(position)
            time.sleep(0.05)


def _follow_trainer_out(trainer_pid: int) -> None:
    """If the trainer is killed, leaves time to close the run, then exits even if the client hangs."""
    while os.getppid() == trainer_pid:
        time.sleep(1)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def _stop_trainer(trainer_pid: int) -> None:
    _stopped_by_wandb.set()
    if os.getppid() == trainer_pid:
        os.kill(trainer_pid, signal.SIGINT)


def _open_run(job: dict[str, Any]) -> Any:
    identity_file, saved = job["home"] / "run.json", {}
    if job["resumed"]:
        with contextlib.suppress(OSError, ValueError):
            saved = json.loads(identity_file.read_text())
    _set_variables(job, saved.get("id"))
    ambient, typed = wandb.setup().settings, job["settings"]  # ambient: from variables and W&B's settings files
    if ambient.mode == "disabled":
        return None
    fallbacks = {
        "project": ambient.project or "hydra-trainer",
        "entity": ambient.entity,
        "group": ambient.run_group or (job["group"] or "")[:128],
        "name": ambient.run_name or job["name"],
    }
    identity = {key: typed[key] or saved.get(key) or value or None for key, value in fallbacks.items()}
    settings = wandb.Settings(
        console="off",
        silent=False,  # the trainer reads our output for the client's errors
        quiet=True,
        finish_timeout_raises=True,
        stop_fn=lambda: _stop_trainer(job["pid"]),
        x_stats_pid=job["pid"],
        x_save_requirements=False,  # it reads every installed package; summary.json has the versions
    )
    options = {**identity, "tags": list(map(str, typed["tags"])) or None, "config": job["config"], "settings": settings}
    run = None if ambient.mode in ("offline", "dryrun") else _open_online(options, required=typed["mode"] == "online")
    run = run or wandb.init(mode="offline", **options)
    _reply("folder", run.settings.sync_dir)
    partial = identity_file.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(identity | {"id": run.id, "project": run.project, "entity": run.entity or None}))
    partial.replace(identity_file)
    return run


def _set_variables(job: dict[str, Any], saved_id: str | None) -> None:
    """Puts our choices among the WANDB_* variables, so that the client's own rules do the rest."""
    sys.argv, env = job["argv"], os.environ  # W&B shows argv as the run's command
    env.setdefault("WANDB_DIR", str(job["home"].parent))
    env.setdefault("WANDB_DATA_DIR", str(job["home"]))  # tables wait here for a sync
    env.setdefault("WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL", "1")  # what a lost machine can take with it
    with contextlib.suppress(OSError):  # the client drops a remote's password, but a token can be the user name
        command = ["git", "-C", env["WANDB_DIR"], "config", f"remote.{env.get('WANDB_GIT_REMOTE', 'origin')}.url"]
        if remote := subprocess.run(command, capture_output=True, text=True).stdout.strip():
            env.setdefault("WANDB_GIT_REMOTE_URL", re.sub(r"//[^/]*@", "//", remote))
    under_agent = "WANDB_SWEEP_ID" in env
    is_branch = not job["resumed"] and job["config"].get("resume") not in (None, "auto")
    is_used = env.get("WANDB_RUN_ID") == env.get("TRAINER_USED_WANDB_RUN_ID", "")
    if job["group"] is not None or is_used or (is_branch and not under_agent):  # a run of its own
        env.pop("WANDB_RUN_ID", None)
        env.pop("WANDB_RESUME", None)
    if not (under_agent and "WANDB_RUN_ID" in env):
        env["WANDB_RUN_ID"] = saved_id or env.get("WANDB_RUN_ID") or job["new_id"]
    if job["resumed"]:
        env["WANDB_RESUME"] = "allow"


def _open_online(options: dict[str, Any], required: bool) -> Any:
    try:
        if wandb.login(prompt=False, verify=False):
            run = wandb.init(**options)
            _reply("say", f"W&B run: {run.url}")
            return run
        if required:
            _reply("say", "W&B records offline, since you are not logged in. Run `wandb login`.")
    except Exception as error:
        reason = _one_line(error).partition(" Consider increasing")[0]  # advice for callers of wandb.init
        _reply("say", f"W&B records offline, since it could not start online: {reason}")
        wandb.teardown()  # drops the half-open run, which holds our id
    return None


def _media(content: Any) -> Any:
    """Returns W&B's object for a text, for a table as a list of its header and rows, or for an image."""
    if isinstance(content, str):
        page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(content)}</pre>'
        return wandb.Html(page.encode(errors="replace").decode(), inject=False, data_is_not_path=True)
    if isinstance(content, list):
        rows = [[_media(cell) if getattr(cell, "ndim", 0) == 3 else cell for cell in row] for row in content[1:]]
        return wandb.Table(columns=list(content[0]), data=rows, allow_mixed_types=True)
    from PIL import Image

    return wandb.Image(Image.fromarray(content if content.shape[2] > 1 else content[..., 0]))


@contextlib.contextmanager
def _optional(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _reply("say", f"W&B could not log {what}: {_one_line(error)}")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _reply(kind: str, text: str) -> None:
    os.write(1, f"\n{json.dumps([kind, text])}\n".encode())  # the client may have left a line unfinished


if __name__ == "__main__":
    try:
        _main()
    except Exception as failure:
        _reply("say", f"W&B failed: {_one_line(failure)}")
        raise
    gc.freeze()  # the trainer waits for our exit, of which the collector would take most
