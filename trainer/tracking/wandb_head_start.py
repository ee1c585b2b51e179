"""A process that imports W&B while the trainer imports torch, and then becomes the run's client.

Started with the run, the client would take a core from the first updates, whose threads all wait for the slowest.
This file is also that process's script, and imports nothing of the package.
"""

import contextlib
import os
import pickle
import runpy
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import IO

_waiting: list[tuple[subprocess.Popen[bytes], socket.socket]] = []


@contextlib.contextmanager
def waiting_process(env: dict[str, str]) -> Iterator[None]:
    """Meanwhile `take` has a process to give. One that is not taken leaves no trace."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs, contextlib.suppress(OSError):
            command, nowhere = [sys.executable, "-P", __file__], subprocess.DEVNULL
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=nowhere, stderr=nowhere, env=env, start_new_session=True
            )
            _waiting.append((process, ours))
        try:
            yield
        finally:
            _discard()


def take(script: str, stdin: IO[bytes], output: IO[bytes], env: dict[str, str]) -> subprocess.Popen[bytes] | None:
    """Has the waiting process run `script` with these files and variables. None if there is none, or it has died."""
    if not _waiting:
        return None
    try:
        with _waiting[0][1] as channel:
            socket.send_fds(channel, [b"."], [stdin.fileno(), output.fileno()])
            channel.sendall(pickle.dumps((script, env)))
    except OSError:
        _discard()
        return None
    return _waiting.pop()[0]


def _discard() -> None:
    while _waiting:
        with _waiting.pop()[0] as process:
            process.kill()


def _wait_for_script() -> None:
    import wandb  # noqa: F401

    with socket.socket(fileno=os.dup(0)) as channel, channel.makefile("rb") as message:
        _, (stdin, output), *_ = socket.recv_fds(channel, 1, 2)  # raises if the trainer is gone
        script, env = pickle.load(message)
    for standard, file in enumerate((stdin, output, output)):
        os.dup2(file, standard)
    sys.stdin = os.fdopen(stdin)  # Python's own has found its file not to be seekable
    os.environ.clear()
    os.environ.update(env)
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    _wait_for_script()
