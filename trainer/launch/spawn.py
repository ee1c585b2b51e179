"""Starts the ranks of one machine, watches them, and leaves none behind."""

import atexit
import contextlib
import io
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
import threading
import time
import types
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

import cloudpickle

from trainer.errors import UsageError
from trainer.hardware.allocator import keep_freed_memory
from trainer.hardware.launcher import Place
from trainer.launch.job import Job, Outcome
from trainer.stop import SIGNALS, Stop, catch_signals

_GRACE_SECONDS = 2.0  # for the other ranks to notice a failure
_CLOSING_SECONDS = 60.0  # for rank 0 to tell W&B of it


def run_on_ranks(job: Job, size: int) -> Outcome:
    try:
        payload = cloudpickle.dumps(job)  # by value, for classes from a notebook
    except Exception as error:
        raise UsageError(
            f"Several ranks need a copy of the given model and data, and one cannot be pickled: {error}"
        ) from None
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["trainer.hardware._warm"])
    processes, pipes = [], []
    with tempfile.TemporaryDirectory(prefix="trainer-") as meeting:
        try:
            for rank in range(size):
                ours, theirs = context.Pipe()
                place = Place(rank, size, rank, size, f"{meeting}/store")
                arguments = (
                    payload,
                    job.new_stop(),
                    place,
                    theirs,
                    dict(os.environ),
                    [_Descriptor(1), _Descriptor(2)],
                )
                process = context.Process(target=_rank_main, args=arguments)
                with _plain_start():
                    process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            return _Watch(processes, pipes).until_done()
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # with its loader workers
                process.kill()
                process.join()
            for pipe in pipes:
                pipe.close()


class _Watch:
    def __init__(self, processes: list[Any], pipes: list[Connection]) -> None:
        self._processes, self._pipes = processes, pipes
        self._stop = Stop()
        self._folder: Path | None = None
        self._done: dict[int, Outcome] = {}
        self._failure: Outcome | None = None
        self._failed_at: float | None = None
        self._patience = _GRACE_SECONDS

    def until_done(self) -> Outcome:
        with catch_signals(self._on_signal):
            while len(self._done) < len(self._processes):
                if self._stop.code and self._folder is None and not self._done:
                    return Outcome("not started", stop=self._stop.code)
                if self._failed_at is not None and time.monotonic() > self._failed_at + self._patience:
                    break
                waiting = [rank for rank in range(len(self._processes)) if rank not in self._done]
                wait(
                    [part for r in waiting for part in (self._pipes[r], self._processes[r].sentinel)],
                    timeout=0.1,
                )
                for rank in waiting:
                    self._listen(rank)
        if self._failed_at is None:
            self._done[0].signals = frozenset(self._stop.signals)
            return self._done[0]
        failure = self._failure or self._done[min(self._done)]
        if self._folder is not None:
            failure.status, failure.folder = "failed", self._folder
        return failure

    def _on_signal(self, number: int) -> None:
        self._stop.on_signal(number)
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(self._stop.code)

    def _listen(self, rank: int) -> None:
        code = self._processes[rank].exitcode  # read first: whatever it sent before it ended is in the pipe
        with contextlib.suppress(EOFError, OSError):
            while rank not in self._done and self._pipes[rank].poll():
                event, value = self._pipes[rank].recv()
                if event == "folder":
                    self._folder = value
                elif event == "error":
                    self._fail(value if value.report else None)
                    self._patience = _CLOSING_SECONDS if rank == 0 else self._patience
                else:
                    self._done[rank] = value
                    self._patience = _GRACE_SECONDS if rank == 0 else self._patience
        if code is not None and rank not in self._done:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            error = f"Rank {rank} {how}." + " The machine may have run out of memory." * (code == -signal.SIGKILL)
            self._done[rank] = self._failure = Outcome("failed", error=error, report=f"Error: {error}")
            self._fail(None)

    def _fail(self, outcome: Outcome | None) -> None:
        self._failure = self._failure or outcome
        self._failed_at = self._failed_at or time.monotonic()


class _Descriptor:
    """Arrives as a duplicate: the fork server's own output is that of the moment when it started."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (DupFd(self._number),)


def _detach(duplicate: Any) -> int:
    return int(duplicate.detach())


@contextlib.contextmanager
def _plain_start() -> Iterator[None]:
    """A rank needs neither the user's script run again, nor the start method of a joblib worker."""
    main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    path = os.environ.get("PYTHONPATH")
    sys.modules["__main__"] = types.ModuleType("__main__")
    multiprocessing.set_start_method(None, force=True)
    # The fork server does not get sys.path, and an uninstalled checkout is only there.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [path, str(Path(__file__).parents[2])]))
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(method, force=True)
        os.environ.pop("PYTHONPATH")
        os.environ.update({} if path is None else {"PYTHONPATH": path})


@atexit.register
def _stop_fork_server() -> None:
    """It would go by itself, but only after we have."""
    if pid := getattr(multiprocessing.forkserver._forkserver, "_forkserver_pid", None):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _rank_main(
    payload: bytes,
    stop: Stop,
    place: Place,
    pipe: Connection,
    environment: dict[str, str],
    outputs: list[int],
) -> None:
    os.setpgid(0, 0)  # a terminal's Ctrl-C reaches the parent alone, and one kill ends all that this rank started
    for number in SIGNALS:
        signal.signal(number, lambda number, _: setattr(stop, "code", 128 + number))
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    for standard, descriptor in enumerate(outputs, 1):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(environment)
    os.environ.update(
        RANK=str(place.rank),
        WORLD_SIZE=str(place.size),
        LOCAL_RANK=str(place.rank),
        LOCAL_WORLD_SIZE=str(place.size),
    )
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    keep_freed_memory()
    threading.Thread(target=_obey_parent, args=(pipe, stop), daemon=True).start()
    from trainer.launch.rank import run_rank

    job: Job = cloudpickle.loads(payload)
    outcome = run_rank(job, place, stop, lambda event, value: pipe.send((event, value)))
    outcome.exception = None
    sys.stdout.flush()
    pipe.send(("done", outcome))


def _obey_parent(pipe: Connection, stop: Stop) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            stop.code = pipe.recv()
    os.killpg(0, signal.SIGKILL)  # the parent is gone
