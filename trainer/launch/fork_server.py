"""Starts processes quickly, by forking them from a server that has imported torch and has never used it.

multiprocessing offers no way to end its fork server, so this file alone reads two of its private attributes.
"""

import atexit
import contextlib
import io
import multiprocessing
import os
import signal
import sys
import types
from collections.abc import Callable, Iterator
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"  # macOS's own libraries do not survive a fork
_PRELOAD = ["trainer.launch._preload"]
_server: Any = forkserver._forkserver


def start_server() -> None:
    """Lets the server do its imports in the background, if it has not yet. `start_process` would wait for them."""
    if _START_METHOD == "forkserver":
        forkserver.set_forkserver_preload(_PRELOAD)
        with _plain_start():
            forkserver.ensure_running()


def start_process(function: Callable[..., None], *arguments: Any) -> Any:
    """Calls `function` in a new process that has our environment and our output, and returns that process."""
    start_server()
    context: Any = multiprocessing.get_context(_START_METHOD)
    # The server's own output and environment are those of the moment when it started. Connections carry ours over.
    with Connection(os.dup(1)) as stdout, Connection(os.dup(2)) as stderr, _plain_start() as environment:
        process = context.Process(target=_main, args=(function, arguments, environment, [stdout, stderr]))
        process.start()
    return process


@contextlib.contextmanager
def _plain_start() -> Iterator[dict[str, str]]:
    """Hides the user's script, which would be run again, and the start method of a joblib worker."""
    main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    environment = dict(os.environ)
    sys.modules["__main__"] = types.ModuleType("__main__")
    multiprocessing.set_start_method(None, force=True)
    # The server does not get sys.path, and an uninstalled checkout is only there.
    paths = [environment.get("PYTHONPATH"), str(Path(__file__).parents[2])]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    try:
        yield environment
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(method, force=True)
        del os.environ["PYTHONPATH"]
        os.environ.update(environment)


def _main(
    function: Callable[..., None], arguments: tuple[Any, ...], environment: dict[str, str], outputs: list[Connection]
) -> None:
    if _server._forkserver_alive_fd is not None:
        os.close(_server._forkserver_alive_fd)  # so that the server ends with its owner, even if we are suspended
    for standard, output in enumerate(outputs, 1):
        with output:
            os.dup2(output.fileno(), standard)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(environment)
    function(*arguments)


@atexit.register
def _end_server() -> None:
    """It would go by itself, but only after we have."""
    if _server._forkserver_pid:
        with contextlib.suppress(OSError):
            os.kill(_server._forkserver_pid, signal.SIGKILL)
            os.waitpid(_server._forkserver_pid, 0)
