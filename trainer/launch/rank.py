"""One rank's whole life in a run: join, build, claim the folder, train, report."""

import contextlib
import shlex
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainer.checkpoint import store
from trainer.checkpoint.resume import Start, reopen
from trainer.config.instantiate import instantiate
from trainer.config.plan import shard_size
from trainer.data.workers import explain_worker_death
from trainer.engine.auto_batch import advice, is_out_of_memory
from trainer.engine.build import build
from trainer.engine.describe import describe, draw_schedule, identify_given
from trainer.engine.failure import AgreedError
from trainer.engine.loop import Loop
from trainer.engine.run import Run
from trainer.engine.samples import log_samples
from trainer.errors import RunError, UsageError
from trainer.hardware.device import use_device
from trainer.hardware.launcher import Place, submitit_job
from trainer.hardware.ranks import Ranks
from trainer.launch.given_model import keeping_forwards, stand_in_for, take_trained_weights
from trainer.launch.job import Job, Outcome
from trainer.secrets import redact
from trainer.stop import Stop, catch_signals
from trainer.tracking.console import Console, say, show_metrics
from trainer.tracking.folder import FolderTracker, RunFolder, refuse_overwrite, strict
from trainer.tracking.provenance import provenance
from trainer.tracking.record import Record
from trainer.tracking.tracker import RunInfo
from trainer.tracking.wandb import WandbTracker

Notify = Callable[[str, Any], None]


def run_rank(job: Job, place: Place, stop: Stop, notify: Notify = lambda event, value: None) -> Outcome:
    """Every error comes back in the outcome. `notify` tells a parent process of "folder" and "error"."""
    ranks, is_first, config = Ranks(place), place.rank == 0, job.config
    folder = record = None
    failed = True
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(lambda: ranks.leave(failed))
        try:
            device = cleanup.enter_context(use_device(config.hardware, place))
            ranks.join(device, config.hardware.timeout)
            if is_first and job.start.in_place and not config.dry_run:
                folder = cleanup.enter_context(contextlib.closing(RunFolder(job.start.folder)))
            start, resumption = reopen(job.start, ranks)
            trackers = _chosen_trackers(job) if is_first else []
            model = job.given.get("model") if place.store_file is None else None  # else it is a copy already
            has_stand_in = model is not None and shard_size(config, ranks.size) > 1
            given = {**job.given, "model": stand_in_for(model)} if has_stand_in else job.given
            cleanup.enter_context(keeping_forwards(model))
            run = build(start.config, given, ranks, device, resumption)
            cleanup.callback(lambda: run.batches.close())
            ranks.maximum([0])  # no folder until every rank has been built
            if is_first:
                brief = job.sweep is not None and job.sweep.number > 0 and not config.dry_run
                say(redact(describe(run, start.notes, brief)) + (f"\n\n{draw_schedule(run)}" if config.dry_run else ""))
            if config.dry_run:
                failed = False
                return Outcome("planned", summary={"status": "planned", "max_steps": run.plan.max_steps})

            if is_first and folder is None:
                folder = cleanup.enter_context(contextlib.closing(RunFolder(start.folder, not start.folder_is_named)))
                if not start.owns_folder:
                    refuse_overwrite(folder.path)
            if place.store_file is None:  # else the parent hears the signals, and passes them on
                cleanup.enter_context(catch_signals(stop.on_signal))
            if folder is not None:
                notify("folder", folder.path)
                store.tidy(folder.path, resumption.damaged if resumption and start.in_place else [])
            info, record = _record(job, start, run, folder, trackers)
            record.start(info)
            record.update_summary({"status": "running", **run.summary()})
            savers = ranks.new_host_group() if run.learner.layout.shards > 1 else None
            writer = store.Writer(info.folder, config.checkpoint.keep, savers)
            cleanup.callback(writer.close)
            cleanup.enter_context(run.learner.layout.guarding())

            loop = Loop(run, record, writer, redact(start.overrides), stop)
            stopping = (
                loop.evaluate_only(start.source or Path(str(config.train.init_from)))
                if config.eval.only
                else loop.train()
            )
            run.averaging.finish()

            summary = {"status": "stopped" if stopping else "finished", **run.summary()}
            record.update_summary(summary)
            if not stopping:
                log_samples(run, record)
            record.finish(summary, store.best_checkpoint(info.folder), stop.is_urgent)
            record.say(_closing_words(job, run, summary, info.folder))
            # A sweep's next job must not start on one rank while another has been told to stop.
            stopping = ranks.maximum([stopping or stop.code])[0]
            if has_stand_in:
                take_trained_weights(model, info.folder)
            failed = False
            summary = strict(record.completed(summary))
            path = folder.path if folder else None
            return Outcome(summary["status"], path, summary, stopping, signals=frozenset(stop.signals))
        except Exception as error:
            batch, step = (None, None) if record is None else (run.plan.batch, run.progress.step)
            told = advice(error, batch, config.train.batch_size == "auto") if is_out_of_memory(error) else error
            outcome = _failure(told, ranks, step)
            notify("error", outcome)
            if record is not None:
                summary = {"status": "failed", **run.summary(), "error": outcome.error}
                with contextlib.suppress(RunError):  # the disk may be what failed
                    record.update_summary(summary)
                record.finish(summary, store.best_checkpoint(record.folder), stop.is_urgent)
                outcome.status, outcome.folder = "failed", folder.path if folder else None
                outcome.summary = strict(record.completed(summary))
            outcome.exception = error
            return outcome


def _chosen_trackers(job: Job) -> list[Any]:
    """Made before there is a folder, so that a mistake in their settings leaves none."""
    own = [] if job.config.tracker is None else [instantiate(job.config.tracker, "tracker")]
    return [WandbTracker(job.config.wandb.model_dump()), *own]


def _record(job: Job, start: Start, run: Run, folder: RunFolder | None, trackers: list[Any]) -> tuple[RunInfo, Record]:
    path, sweep, progress = run.ranks.from_first(folder and folder.path), job.sweep, run.progress
    console = Console(f"job {sweep.number}" if sweep and sweep.parallel else "", shows_samples=sweep is None)
    info = RunInfo(
        folder=path,
        name=sweep.name if sweep else f"{path.parent.name}/{path.name}",
        group=sweep.group if sweep else None,
        config=redact(run.config.model_dump()),
        headline=run.headline(),
        resumed=start.owns_folder,
        step=progress.step,
        evaluated_step=progress.evaluated_step,
        max_steps=run.plan.max_steps,
        say=console.say,
    )
    if folder is None:
        return info, Record(info, None, [], {})
    optional: Mapping[str, Any] = {"given": identify_given(job.given, run), "submitit_job": submitit_job()}
    facts = {"folder": str(path), **provenance(), **{key: value for key, value in optional.items() if value}}
    return info, Record(info, FolderTracker(folder, start.overrides, start.in_place), [console, *trackers], facts)


def _failure(error: Exception, ranks: Ranks, step: int | None) -> Outcome:
    error = explain_worker_death(ranks.explain_timeout(error))
    is_ours = isinstance(error, UsageError | RunError)
    line = str(error) if is_ours else traceback.format_exception_only(error)[-1].strip()
    where = f" on rank {ranks.rank}" if ranks.size > 1 and not is_ours else ""
    where += "" if step is None else f" after step {step}"
    report = f"Error{where}: {line}" if is_ours else f"Error{where}:\n{''.join(traceback.format_exception(error))}"
    if isinstance(error, AgreedError):
        report = f"{error.details}{report}"
    is_mistake = isinstance(error, UsageError) and step is None
    first_rank, first = ranks.first_error(f"{int(is_mistake)}{line}")
    status: Any = "refused" if first[0] == "1" else "failed"
    return Outcome(status, error=redact(first[1:]), report=redact(report.rstrip()) if first_rank == ranks.rank else "")


def _closing_words(job: Job, run: Run, summary: Mapping[str, Any], folder: Path) -> str:
    step = summary["step"]
    if summary["status"] == "stopped":
        if job.sweep is not None or job.config.eval.only:
            return f"Stopped at step {step}: {folder}"
        return f"Stopped and saved at step {step}. Continue with:\n  {job.command} {shlex.quote(f'resume={folder}')}"
    skipped = f", {summary['skipped_updates']} skipped" if summary["skipped_updates"] else ""
    early = f" (early, by {summary['ended_by']})" if "ended_by" in summary else ""
    done = f"Finished {step:,} updates{early}{skipped} in {summary['train_seconds']:.1f} s"
    return f"{'Evaluated' if job.config.eval.only else done}: {show_metrics(run.progress.last)}\nRun folder: {folder}"
