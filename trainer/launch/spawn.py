"""Starts the ranks of one machine, watches them, and leaves none behind."""

import contextlib
import copyreg
import io
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import cloudpickle

from trainer.errors import UsageError
from trainer.launch.job import Job, Outcome
from trainer.parallel.launcher import RankInfo
from trainer.parallel.stop import Stop, catch_signals, suspending_too

_GRACE_SECONDS = 2.0  # for the other ranks to notice a failure
_CLOSING_SECONDS = 60.0  # for rank 0 to tell W&B of it


def run_local_ranks(job: Job, size: int) -> Outcome:
    """Runs the job on `size` new processes, and returns rank 0's outcome or the first failure."""
    try:
        _Pickler(payload := io.BytesIO()).dump(job)
    except Exception as error:
        raise UsageError(
            f"Several ranks need a copy of the given model, task and data, and one cannot be pickled: {error}"
        ) from None
    # The ranks meet in a file that torch locks, and a cluster's TMPDIR may be on a file system without locks.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    rendezvous = Path(tempfile.mkdtemp(prefix="trainer-", dir=memory))
    with contextlib.closing(_LocalRanks(rendezvous)) as ranks:
        ranks.start(size, job.new_stop(), payload.getvalue())
        return ranks.watch()


def start_rank(pipe: Connection, env: dict[str, str]) -> Any:
    """Starts spawned.py with `pipe` as its standard input.

    In a process group of its own, so that a terminal's Ctrl-C reaches us alone, and one kill ends all that it started.
    """
    flags = [*["-O"] * sys.flags.optimize, *(f"-W{option}" for option in sys.warnoptions)]
    command = [sys.executable, *flags, "-P", "-m", "trainer.launch.spawned"]
    return subprocess.Popen(command, stdin=pipe.fileno(), env=env, process_group=0)


class _Pickler(cloudpickle.Pickler):
    """Copies classes that cannot be imported: those of a notebook, and those that torch's parametrizations make."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")  # without it there is no model, and the parent need not import it
        if torch and isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
            state = torch.nn.Module.__getstate__(value)  # its own `__getstate__` only raises
            return copyreg.__newobj__, (type(value),), state  # type: ignore[attr-defined]
        return super().reducer_override(value)


class _LocalRanks:
    """The ranks as their parent sees them: it passes signals on to them, and hears how they fare."""

    def __init__(self, rendezvous: Path) -> None:
        self._rendezvous = rendezvous
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []
        self._stop = Stop()
        self._folder: Path | None = None
        self._done: dict[int, Outcome] = {}
        self._failure: Outcome | None = None
        self._failed_at: float | None = None
        self._patience = _GRACE_SECONDS

    def start(self, size: int, stop: Stop, pickled_job: bytes) -> None:
        env = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", **os.environ}
        env |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # the user's code imports as it does here
        for rank in range(size):
            ours, theirs = Pipe()
            with theirs:
                self._processes.append(start_rank(theirs, env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}))
            self._pipes.append(ours)
        for rank, pipe in enumerate(self._pipes):
            with contextlib.suppress(OSError):  # `watch` reports a rank that has died
                pipe.send((RankInfo(rank, size, rank, size, f"{self._rendezvous}/store"), stop, sys.argv, pickled_job))

    def watch(self) -> Outcome:
        with catch_signals(self._on_signal, before_quitting=self._kill), suspending_too(self._send):
            while waiting := [rank for rank in range(len(self._processes)) if rank not in self._done]:
                if self._stop.code and self._folder is None and not self._done:
                    return Outcome("not started", stop=self._stop.code)
                if self._failed_at is not None and time.monotonic() > self._failed_at + self._patience:
                    break
                wait([self._pipes[rank] for rank in waiting], 0.1)
                for rank in waiting:
                    self._listen(rank)
        if self._failed_at is None:
            self._done[0].signals |= self._stop.signals
            return self._done[0]
        failure = self._failure or self._done[min(self._done)]
        if self._folder is not None:
            failure.status, failure.folder = "failed", self._folder
        return failure

    def close(self) -> None:
        self._kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.wait()
            pipe.close()

    def _send(self, number: int) -> None:
        """Signals each rank together with its loader workers."""
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def _kill(self) -> None:
        self._send(signal.SIGKILL)
        shutil.rmtree(self._rendezvous, ignore_errors=True)

    def _on_signal(self, number: int) -> None:
        self._stop.on_signal(number)
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(number)
        self._send(signal.SIGCONT)  # a suspended rank would keep all the others from saving

    def _listen(self, rank: int) -> None:
        code = self._processes[rank].poll()  # read first: whatever it sent before it ended is in the pipe
        with contextlib.suppress(EOFError, OSError):
            while rank not in self._done and self._pipes[rank].poll():
                event, value = self._pipes[rank].recv()
                if event == "folder":
                    self._folder = value
                elif event == "error":
                    self._fail(value if value.report else None)
                else:
                    self._done[rank] = value
                if rank == 0:
                    self._patience = _CLOSING_SECONDS if event == "error" else _GRACE_SECONDS
        if code is not None and rank not in self._done:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            why = " The machine may have run out of memory." if code == -signal.SIGKILL else ""
            error = f"Rank {rank} {how}.{why}"
            self._done[rank] = self._failure = Outcome("failed", error=error, report=f"Error: {error}")
            self._fail(None)

    def _fail(self, outcome: Outcome | None) -> None:
        self._failure = self._failure or outcome
        self._failed_at = self._failed_at or time.monotonic()
