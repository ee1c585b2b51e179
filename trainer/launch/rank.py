"""One rank's whole life in a run: join, build, claim the folder, train, report."""

import contextlib
import shlex
import traceback
from collections.abc import Callable
from typing import Any

from trainer.checkpoint import store
from trainer.checkpoint.resume import reopen
from trainer.engine.build import Run
from trainer.engine.describe import describe, draw_schedule
from trainer.engine.evaluate import evaluate
from trainer.engine.loop import train
from trainer.engine.recorder import Recorder
from trainer.engine.start import start_run
from trainer.errors import RunError, UsageError
from trainer.hardware.device import use_device
from trainer.hardware.launcher import Place
from trainer.hardware.ranks import Ranks
from trainer.launch.job import Job, Outcome
from trainer.secrets import redact
from trainer.stop import Stop, catch_signals
from trainer.tracking.console import say, show_metrics
from trainer.tracking.folder import RunFolder, refuse_overwrite

Notify = Callable[[str, Any], None]


def run_rank(job: Job, place: Place, stop: Stop, notify: Notify = lambda event, value: None) -> Outcome:
    """Every error comes back in the outcome. `notify` tells a parent process of "folder" and "error"."""
    ranks, is_first = Ranks(place), place.rank == 0
    folder = recorder = None
    failed = True
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(lambda: ranks.leave(failed))
        try:
            device = cleanup.enter_context(use_device(job.config.hardware, place))
            ranks.join(device.torch)
            if is_first and job.start.in_place and not job.config.dry_run:
                folder = cleanup.enter_context(contextlib.closing(RunFolder(job.start.folder)))
            start, resumption = reopen(job.start, ranks)
            run = start_run(start, resumption, job.given, ranks, device)
            cleanup.callback(run.close)
            ranks.maximum([0])  # no folder until every rank has been built
            if is_first:
                brief = job.sweep is not None and job.sweep.number > 0 and not job.config.dry_run
                say(describe(run, brief) + (f"\n\n{draw_schedule(run)}" if job.config.dry_run else ""))
            if job.config.dry_run:
                failed = False
                return Outcome("planned", summary={"status": "planned", "max_steps": run.plan.max_steps})

            if is_first and folder is None:
                folder = cleanup.enter_context(contextlib.closing(RunFolder(start.folder, not start.folder_is_named)))
                if not job.start.owns_folder:
                    refuse_overwrite(folder.path)
            if place.store_file is None:  # else the parent hears the signals, and passes them on
                cleanup.enter_context(catch_signals(stop.on_signal))
            if folder is not None:
                notify("folder", folder.path)
                store.tidy(folder.path, resumption.damaged if resumption and start.in_place else [])
            recorder = Recorder(run, job, folder)
            stopping = _evaluate_only(run, recorder, stop) if job.config.eval.only else train(run, recorder, stop)
            summary = recorder.finish("stopped" if stopping else "finished")
            if folder is not None:
                say(_closing_words(job, run, summary))
            # A sweep's next job must not start on one rank while another has been told to stop.
            stopping = ranks.maximum([stopping or stop.code])[0]
            failed = False
            return Outcome(
                summary["status"],
                folder.path if folder else None,
                summary,
                stopping,
                signals=frozenset(stop.signals),
            )
        except Exception as error:
            outcome = _failure(error, ranks, None if recorder is None else run.progress.step)
            notify("error", outcome)
            if recorder is not None:
                outcome.status, outcome.folder = "failed", folder.path if folder else None
                outcome.summary = recorder.fail(outcome.error)
            outcome.exception = error
            return outcome


def _evaluate_only(run: Run, recorder: Recorder, stop: Stop) -> int:
    run.progress.last = {}
    metrics = evaluate(run, stop)
    if metrics is None:
        return run.ranks.maximum([stop()])[0]
    recorder.evaluated(metrics)
    return 0


def _failure(error: Exception, ranks: Ranks, step: int | None) -> Outcome:
    is_ours = isinstance(error, UsageError | RunError)
    line = str(error) if is_ours else traceback.format_exception_only(error)[-1].strip()
    where = f" on rank {ranks.rank}" * (ranks.size > 1 and not is_ours) + f" after step {step}" * (step is not None)
    report = f"Error{where}: {line}" if is_ours else f"Error{where}:\n{''.join(traceback.format_exception(error))}"
    is_mistake = isinstance(error, UsageError) and step is None
    first_rank, first = ranks.first_error(f"{int(is_mistake)}{line}")
    status: Any = "refused" if first[0] == "1" else "failed"
    return Outcome(status, error=redact(first[1:]), report=redact(report.rstrip()) if first_rank == ranks.rank else "")


def _closing_words(job: Job, run: Run, summary: dict[str, Any]) -> str:
    step, folder = summary["step"], summary["folder"]
    if summary["status"] == "stopped":
        if job.sweep is not None or job.config.eval.only:
            return f"Stopped at step {step}: {folder}"
        how = f"{job.command} {shlex.quote(f'resume={folder}')}"
        return f"Stopped and saved at step {step}. Continue with:\n  {how}"
    skipped = f", {summary['skipped_updates']} skipped" * bool(summary["skipped_updates"])
    done = (
        "Evaluated"
        if job.config.eval.only
        else f"Finished {step:,} updates{skipped} in {summary['train_seconds']:.1f} s"
    )
    return f"{done}: {show_metrics(run.progress.last)}\nRun folder: {folder}"
