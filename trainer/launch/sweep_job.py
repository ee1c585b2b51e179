"""One job of a sweep, as Hydra's launcher calls it: in this process, in another, or on another machine."""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from trainer.config.compose import Composer
from trainer.config.hydra_bridge import plain_list, redact_file
from trainer.config.secrets import redact
from trainer.errors import UsageError
from trainer.launch.job import Caller, Outcome, SweepMember, is_rank_zero, prepare
from trainer.launch.processes import record_failure, run_ranks, show_error
from trainer.launch.sweep_gpus import claim_gpus
from trainer.parallel.launcher import submitit_job, usable_cores
from trainer.parallel.stop import QUIET, SIGNALS, catch_signals, read_marker
from trainer.storage.run_folder import RunFolder
from trainer.tracking.console import say

_MARKER_SECONDS = 0.2
_RUNNING_A_JOB = threading.RLock()


@dataclass
class SweepTask:
    """The function that Hydra runs for each job. Every error comes back in the outcome."""

    composer: Composer
    caller: Caller
    swept: list[str]  # the keys in which the jobs differ
    marker: Path  # in the sweep's folder
    fail_fast: bool = False
    sweep_pid: int = field(default_factory=os.getpid)

    def name(self, lines: list[str]) -> str:
        """The overrides by which a job differs from the others."""
        return " ".join(line for line in redact(lines) if line.lstrip("+~").partition("=")[0] in self.swept)

    def __call__(self, config: DictConfig) -> Outcome:
        if os.getpid() != self.sweep_pid and submitit_job() is None:
            _outlast_one_signal()
            _end_with_parent()
        with _RUNNING_A_JOB:
            return self._job(config)

    def _job(self, config: DictConfig) -> Outcome:
        hydra = HydraConfig.get()
        lines, folder = plain_list(hydra.overrides.task), Path(hydra.runtime.output_dir)
        if hydra.output_subdir is not None and is_rank_zero():
            for file in (folder / hydra.output_subdir).glob("*.yaml"):
                redact_file(file)
        if code := read_marker(self.marker):
            outcome = Outcome("not started", stop=code)
        else:
            name = self.name(lines) or f"job {hydra.job.num}"
            outcome = self._run(lines, config, folder, membership(hydra, self.marker.parent, name, self.marker.name))
        if outcome.stop > QUIET and submitit_job() is None:  # Slurm's signals are meant for one job
            leave_marker(self.marker, outcome.stop)
        elif outcome.status in ("failed", "refused") and self.fail_fast:
            leave_marker(self.marker, QUIET)
        with contextlib.suppress(OSError):
            folder.rmdir()  # Hydra made it; it stays only if something is in it
        outcome.exception = None
        gc.collect()
        return outcome

    def _run(self, lines: list[str], config: DictConfig, folder: Path, member: SweepMember) -> Outcome:
        if is_rank_zero():
            say(f"\nJob {member.number}: {member.name}")
        try:
            with _interruptible(member):
                request = replace(self.composer.request(lines), cache=OmegaConf.get_cache(config))
                job = prepare(request, self.composer, folder, True, self.caller, member)
                outcome = job if isinstance(job, Outcome) else run_ranks(job)
        except UsageError as error:
            cause = redact(str(error))
            outcome = Outcome("refused", error=cause, report=f"Error: {cause}" if is_rank_zero() else "")
        except KeyboardInterrupt as interrupt:
            return Outcome("not started", stop=128 + (interrupt.args or [signal.SIGINT])[0])
        failed_early = outcome.status in ("failed", "refused") and outcome.folder is None
        if failed_early and is_rank_zero() and not RunFolder(folder).holds_run():
            outcome.folder = folder
            record_failure(folder, outcome, lines)
        show_error(outcome)
        return outcome


def membership(hydra: Any, folder: Path, name: str, marker: str) -> SweepMember:
    """The current job as a member of the sweep in `folder`. A parallel job takes its share of the GPUs here."""
    slots = int(hydra.launcher.get("n_jobs") or 1)
    slots = slots if slots > 0 else max(1, usable_cores() + 1 + slots)  # joblib counts from the end
    if slots > 1:
        claim_gpus(slots, f"{marker}.{os.getppid()}")
    return SweepMember(hydra.job.num, name, f"{folder.parent.name}/{folder.name}", folder / marker, slots > 1)


def leave_marker(marker: Path, code: int) -> None:
    """Tells all jobs of the sweep to stop."""
    if code > read_marker(marker):
        with contextlib.suppress(OSError):
            marker.write_text(str(code))


def _outlast_one_signal() -> None:
    """For a worker between its jobs. If it died of a signal to the group, joblib would kill the others as they save."""
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: signal.signal(number, signal.SIG_DFL))


@functools.cache
def _end_with_parent() -> None:
    """For a worker of a local launcher, which would idle for minutes after its sweep was killed. A job saves first."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(_MARKER_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)
        with _RUNNING_A_JOB:
            os._exit(128 + signal.SIGTERM)

    if multiprocessing.parent_process() is not None:
        threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()


@contextlib.contextmanager
def _interruptible(member: SweepMember) -> Iterator[None]:
    """Lets a signal end a job that is still being built, as in tokenising. Once it trains, it takes the signals."""
    if submitit_job() is not None:  # submitit's own handlers requeue it
        yield
        return

    def interrupt(number: int) -> None:
        if not over.is_set():
            over.set()
            raise KeyboardInterrupt(number)

    def pass_on_marker(handler: Any) -> None:
        while not over.wait(_MARKER_SECONDS) and signal.getsignal(signal.SIGTERM) is handler:
            if (code := read_marker(member.marker)) > QUIET:
                signal.pthread_kill(thread, code - 128)
                return

    over, thread = threading.Event(), threading.get_ident()
    with catch_signals(interrupt):
        listener = threading.Thread(target=pass_on_marker, args=[signal.getsignal(signal.SIGTERM)], daemon=True)
        if member.parallel and threading.current_thread() is threading.main_thread():
            listener.start()  # only the sweep's own process may have got the signal
        try:
            yield
        finally:
            over.set()
