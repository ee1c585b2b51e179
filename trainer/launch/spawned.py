"""The program of a rank that `spawn.py` has started. Its standard input is a two-way pipe to its parent."""

import contextlib
import io
import os
import shutil
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

from trainer.parallel.allocator import keep_freed_memory
from trainer.parallel.stop import SIGNALS, Stop


def main() -> None:
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # outside the terminal's process group, we still print
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    parent = Connection(os.dup(0))
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    rank_info, stop, sys.argv, pickled_job = parent.recv()
    for number in SIGNALS:
        signal.signal(number, lambda number, _: stop.record(number))
    threading.Thread(target=_obey, args=(parent, stop, Path(rank_info.store_file).parent), daemon=True).start()
    keep_freed_memory()
    from trainer.launch.rank import run_rank

    job = cloudpickle.loads(pickled_job)
    job.hydra.enter()
    outcome = run_rank(job, rank_info, stop, lambda event, value: parent.send((event, value)))
    outcome.exception = None
    with contextlib.suppress(OSError):  # whoever read our output may have gone
        sys.stdout.flush()
    parent.send(("done", outcome))


def _obey(parent: Connection, stop: Stop, rendezvous: Path) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            stop.record(parent.recv())
    # The parent is gone.
    shutil.rmtree(rendezvous, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
