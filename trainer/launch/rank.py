"""One rank's whole life in a run: join, build, claim the folder, train, report."""

import contextlib
import math
import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from trainer.build.restore import read_initial, restore
from trainer.build.run import build
from trainer.build.settle import settle
from trainer.checks.compiled import compile_if_right
from trainer.checks.run import check_data, check_parts, check_passes, repeated_checks
from trainer.config import secrets
from trainer.config.instantiate import instantiate
from trainer.config.schema import Config
from trainer.config.secrets import keyed_texts, redact
from trainer.engine.auto_batch import is_out_of_memory, out_of_memory_error
from trainer.engine.loop import Loop
from trainer.engine.samples import log_samples
from trainer.engine.state import TrainState
from trainer.errors import RunError
from trainer.launch.describe import describe, identify_given
from trainer.launch.failure import failure
from trainer.launch.given_model import keeping_forwards, take_trained_weights
from trainer.launch.job import Job, Outcome
from trainer.parallel.choose import choose_strategy
from trainer.parallel.device import timing_convolutions, use_device
from trainer.parallel.launcher import RankInfo, submitit_job
from trainer.parallel.ranks import Ranks
from trainer.parallel.stop import Stop, catch_signals
from trainer.parallel.strategy import Strategy
from trainer.parallel.watchdog import stream_probe, watching
from trainer.start.decide import Start
from trainer.storage.download import local_copy
from trainer.storage.mirror import Mirror, Unreachable
from trainer.storage.run_folder import Retention, RunFolder, is_run_folder, strict_json, tested_step
from trainer.storage.uploader import Uploader, check_owner
from trainer.storage.writer import CheckpointWriter
from trainer.torch_internals import uncompiled
from trainer.tracking.console import Console, say, show_metrics, wrapped
from trainer.tracking.folder import FolderTracker
from trainer.tracking.provenance import add_stretch, provenance
from trainer.tracking.tracker import RunInfo
from trainer.tracking.trackers import Trackers
from trainer.tracking.wandb import WandbTracker

Notify = Callable[[str, Any], None]


def run_rank(job: Job, rank_info: RankInfo, stop: Stop, notify: Notify = lambda event, value: None) -> Outcome:
    """Every error comes back in the outcome. `notify` tells a parent process of "folder" and "error"."""
    with contextlib.ExitStack() as cleanup:
        rank = _Rank(job, rank_info, stop, notify, cleanup)
        try:
            return rank.run()
        except Exception as error:
            return rank.fail(error)


def set_up(start: Start, given: Mapping[str, Any], strategy: Strategy) -> TrainState:
    """From what the command asks for to a run that is ready for its next update. It writes nothing."""
    initial = read_initial(start, strategy.ranks)
    state = settle(start, given, strategy, initial)
    check_data(state, start, initial)
    build(state, given, start.resume, initial)
    check_parts(state, start)
    check_passes(state, start)
    compile_if_right(state)
    restore(state, start.resume, initial)
    return state


class _Rank:
    """The stages of a run on one rank. What they open stays open until `cleanup` ends."""

    def __init__(self, job: Job, info: RankInfo, stop: Stop, notify: Notify, cleanup: contextlib.ExitStack) -> None:
        self._job, self._info, self._stop, self._notify, self._cleanup = job, info, stop, notify, cleanup
        self._start, self._ranks = job.start, Ranks(info)
        self._has_parent = info.store_file is not None  # which has copied the given objects, and passes signals on
        self._folder: RunFolder | None = None  # on rank 0, once it holds the lock
        self._trackers: Trackers | None = None  # from when the run has a folder
        self._mirror: Mirror | None = None  # on rank 0, as is the uploader
        self._uploader: Uploader | None = None
        self._succeeded = False
        cleanup.callback(lambda: self._ranks.leave(failed=not self._succeeded))

    def run(self) -> Outcome:
        job, state = self._job, self._build()
        self._ranks.barrier()  # no folder until every rank has been built
        if self._ranks.rank == 0:
            say(describe(state, self._start.notes, brief=job.sweep is not None and job.sweep.number > 0))
        self._claim_folder()
        outcome = self._train(state, self._start_trackers(state))
        self._succeeded = True
        return outcome

    def _build(self) -> TrainState:
        config, ranks, cleanup = self._job.config, self._ranks, self._cleanup
        device = cleanup.enter_context(use_device(config.hardware, self._info))
        ranks.join(device, config.hardware.timeout, config.hardware.collective_timeout)
        if device.torch.type == "cuda" and ranks.world_size > 1:
            cleanup.enter_context(watching(stream_probe(device.torch), ranks.collective_seconds, self._end_hung_run))
        if ranks.rank == 0 and self._start.in_place:
            self._folder = cleanup.enter_context(RunFolder(self._start.folder).lock())
        secrets.remember(config.model_dump())
        # Made before there is a folder, so that a mistake in their settings leaves none.
        self._chosen_trackers = chosen_trackers(config) if ranks.rank == 0 else []
        if ranks.rank == 0 and (url := self._start.config.checkpoint.mirror) and not config.eval.only:
            self._mirror = Mirror(url)
            self._mirror.refuse_if_inside(self._start.folder)
            with contextlib.suppress(Unreachable):  # the uploader will say so, and look again
                check_owner(self._mirror, self._mirror.marker_soon(), RunFolder(self._start.folder))
        strategy, given = choose_strategy(ranks, device, config.hardware), dict(self._job.given)
        trained: dict[str, Any] = {part: uncompiled(given[part]) for part in ("model", "task") if part in given}
        given |= trained if self._has_parent else strategy.adopt(trained)
        self._trains_copies = any(given[part] is not own for part, own in trained.items())
        cleanup.enter_context(keeping_forwards(trained.values()))
        self._state = state = set_up(self._start, given, strategy)
        cleanup.callback(lambda: state.source.close())
        if state.learner.compiler.is_on:
            cleanup.callback(torch.compiler.reset)  # or a sweep's jobs would use up the limit of graphs
        cleanup.enter_context(timing_convolutions(state.data.has_fixed_images, device, config.hardware))
        for ramp in state.ramps:  # a given task may be used again
            cleanup.callback(ramp.write, ramp.first)
        code = ranks.broadcast(provenance(_sources(state)) if ranks.rank == 0 else None)
        if note := add_stretch(state.progress.stretches, state.progress.step, code):
            state.notes.append(note)
        return state

    def _claim_folder(self) -> None:
        start = self._start
        if self._ranks.rank == 0 and self._folder is None:
            self._folder = self._cleanup.enter_context(RunFolder(start.folder).lock(not start.folder_is_named))
            if not start.owns_folder:
                self._folder.refuse_overwrite()
        if not self._has_parent:
            self._cleanup.enter_context(catch_signals(self._stop.on_signal))
        if self._folder is not None:
            self._notify("folder", self._folder.path)
            self._folder.tidy(start.resume.damaged if start.resume and start.in_place else [])

    def _start_trackers(self, state: TrainState) -> Trackers:
        start, sweep, folder = self._start, self._job.sweep, self._folder
        path = self._ranks.broadcast(folder and folder.path)
        console = Console(f"job {sweep.number}" if sweep and sweep.parallel else "", shows_samples=sweep is None)
        info = RunInfo(
            folder=path,
            name=sweep.name if sweep else f"{path.parent.name}/{path.name}",
            group=sweep.group if sweep else None,
            config=redact(state.config.model_dump()),
            headline=state.headline(),
            resumed=start.owns_folder,
            step=state.progress.step,
            evaluated_step=state.progress.evaluated_step,
            max_steps=state.plan.max_steps,
            say=console.say,
        )
        if folder is None:
            self._trackers = Trackers(info, None, [], {})
        else:
            optional = {"given": identify_given(self._job.given, state), "submitit_job": submitit_job()}
            facts = {"folder": str(path), **{key: value for key, value in optional.items() if value}}
            recorder = FolderTracker(folder, start.overrides, start.in_place)
            self._trackers = Trackers(info, recorder, [console, *self._chosen_trackers], facts)
        self._trackers.start(info)
        self._trackers.update_summary({"status": "running", **state.summary()})
        return self._trackers

    def _train(self, state: TrainState, trackers: Trackers) -> Outcome:
        config, folder, stop = state.config, trackers.folder, self._stop
        group = state.strategy.new_checkpoint_group()
        former_best = self._start.resume.best.step if self._start.resume and state.progress.best is None else None
        retention = Retention(config.checkpoint.keep, config.checkpoint.keep_every)
        if self._mirror is not None:
            self._uploader = Uploader(self._mirror, folder, trackers.say)
            self._cleanup.callback(self._uploader.close)
            self._uploader.offer()
        on_written = self._uploader.offer if self._uploader else None
        writer = CheckpointWriter(folder, retention, self._ranks.rank, group, former_best, on_written)
        self._cleanup.callback(writer.close)
        loop = Loop(state, trackers, writer, redact(self._start.overrides), stop)
        if config.eval.only:
            name = config.resume if self._start.resume else config.train.init_from  # a given model needs neither
            source = local_copy(name) if name else None
            stop_code = loop.evaluate_only(RunFolder(source) if source and is_run_folder(source) else None)
        else:
            stop_code = loop.train(repeated_checks(state, trackers.say))
        state.optimizer_averages.finish()
        summary = {"status": "stopped" if stop_code else "finished", **state.summary()}
        trackers.update_summary(summary)
        if not stop_code:
            log_samples(state, loop.view(), trackers)
        trackers.finish(summary, folder.best_checkpoint(), stop.is_urgent)
        if self._uploader is not None:
            self._uploader.finish(stop.is_urgent)
        trackers.say(_closing_words(self._job, state, summary, folder.path))
        # A sweep's next job must not start on one rank while another has been told to stop.
        stop_code = self._ranks.all_reduce_max([stop_code or stop.code])[0]
        needs_weights = self._trains_copies or tested_step(summary) not in (None, summary["step"])
        if needs_weights and self._job.given.keys() & {"model", "task"}:
            take_trained_weights(self._job.given, folder.path)
        summary, path = strict_json(trackers.with_facts(summary)), self._folder.path if self._folder else None
        return Outcome(summary["status"], path, summary, stop_code, signals=frozenset(stop.signals))

    def _end_hung_run(self) -> None:
        """From the watchdog's thread, as the loop's own cannot be woken."""
        outcome = self.fail(self._ranks.hung_error())
        if not self._has_parent:
            say(outcome.report, error=True)
        os._exit(outcome.exit_status)

    def fail(self, error: Exception) -> Outcome:
        """Records the error, if the run has a folder by now."""
        trackers, state = self._trackers, self._state if self._trackers else None
        explained = error
        if is_out_of_memory(error):
            is_auto = self._job.config.train.batch_size == "auto"
            explained = out_of_memory_error(error, state.plan.batch if state else None, is_auto)
        outcome = failure(explained, self._ranks, state.progress.step if state else None)
        self._notify("error", outcome)
        if trackers and state:
            summary = {"status": "failed", **state.summary(), "error": outcome.error}
            with contextlib.suppress(RunError):  # the disk may be what failed
                trackers.update_summary(summary)
            trackers.finish(summary, trackers.folder.best_checkpoint(), self._stop.is_urgent)
            if self._uploader is not None:
                with contextlib.suppress(OSError):
                    self._uploader.finish(hurry=True)
            outcome.status, outcome.folder = "failed", self._folder.path if self._folder else None
            outcome.summary = strict_json(trackers.with_facts(summary))
        outcome.exception = error
        return outcome


def _sources(state: TrainState) -> list[str]:
    """The config's targets, and the modules in which the run's layers and data sets are defined."""
    targets = [name for key, name in keyed_texts(state.config.model_dump()) if key.endswith("_target_")]
    built = [type(part).__module__ for part in (*state.learner.modules(), state.data.splits.train)]
    return [*targets, *built, *state.data.splits.libraries]


def _closing_words(job: Job, state: TrainState, summary: Mapping[str, Any], folder: Path) -> str:
    step = summary["step"]
    if summary["status"] == "stopped":
        if job.sweep is not None or job.config.eval.only:
            return f"Stopped at step {step}: {folder}"
        return f"Stopped and saved at step {step}. Continue with:\n  {job.command} {shlex.quote(f'resume={folder}')}"
    skipped = f", {summary['skipped_updates']} skipped" if summary["skipped_updates"] else ""
    early = f" (early, by {summary['ended_by']})" if "ended_by" in summary else ""
    done = f"Finished {step:,} updates{early}{skipped} in {summary['train_seconds']:.1f} s"
    scores = show_metrics(state.progress.last, job.config.eval.metric)
    lines = [wrapped(f"{'Evaluated' if job.config.eval.only else done}: {scores}", indent=2)]
    goal, progress = job.config.eval, state.progress
    first, last = (progress.at_start or {}).get(goal.metric, math.nan), progress.last.get(goal.metric, math.nan)
    if (last > first if goal.mode == "min" else last < first) and not goal.only:
        lines.append(f"It ended worse than it began: {goal.metric} went from {first:.4f} to {last:.4f}.")
    if (tested := tested_step(summary)) not in (None, step) and not goal.only:
        lines.append(
            f"The test is of the best weights, those of step {tested}. Loading or exporting the run gives those."
        )
    return "\n".join([*lines, f"Run folder: {folder}"])


def chosen_trackers(config: Config) -> list[Any]:
    own = [] if config.tracker is None else [instantiate(config.tracker, "tracker")]
    return [WandbTracker(config.wandb.model_dump()), *own]
