"""Requests to stop. A signal only sets a flag; the loop saves between updates. Imports no torch."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# A stop's code is the exit status 128 + n after signal n, or this for a time limit or a sweep that failed.
QUIET = 1
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_ERASE_BAR, _SHOW_CURSOR = "\r\x1b[2K", "\x1b[?25h"
_MARKER_SECONDS = 0.5
_DOUBLE_DELIVERY_SECONDS = 0.02  # a wrapper such as `timeout` passes on a Ctrl-C that we got as well


class Stop:
    def __init__(self, deadline: float | None = None, marker: Path | None = None) -> None:
        self.code = 0
        self.signals: set[int] = set()
        self._deadline, self._marker = deadline, marker
        self._marker_read = self._interrupted = 0.0

    def __call__(self) -> int:
        if not self.code and (self._deadline is not None or self._marker is not None):
            now = time.time()
            if self._deadline is not None and now >= self._deadline:
                self.code = QUIET
            elif self._marker is not None and now - self._marker_read > _MARKER_SECONDS:
                self._marker_read = now
                self.code = self.code or read_marker(self._marker)
        return self.code

    @property
    def is_urgent(self) -> bool:
        """Whether Slurm is about to kill this process, so that nothing but the checkpoint may be waited for."""
        warnings = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
        is_scheduled = "SLURM_JOB_ID" in os.environ or "SUBMITIT_FOLDER" in os.environ
        return is_scheduled and any(number in self.signals or self.code == 128 + number for number in warnings)

    def on_signal(self, number: int) -> None:
        if number == signal.SIGINT:
            if self._interrupted and time.monotonic() - self._interrupted > _DOUBLE_DELIVERY_SECONDS:
                _tell("Quit without saving." + _SHOW_CURSOR * os.isatty(2))
                os._exit(128 + number)
            self._interrupted = time.monotonic()
            if not self.signals:
                _tell("Stopping after this update. Ctrl-C again quits at once.")
        self.signals.add(number)
        if self.code <= QUIET:
            self.code = 128 + number


def _tell(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{_ERASE_BAR * os.isatty(2)}{text}\n".encode())  # print is not safe in a signal handler


def read_marker(marker: Path) -> int:
    """The code that a sweep left for its jobs, which may run in other processes or on other machines."""
    try:
        return int(marker.read_text())
    except (OSError, ValueError):
        return 0


def ignore_signals() -> None:
    """For a helper process. A scheduler or a terminal signals the whole group, and helpers must outlast the save."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def catch_signals(handler: Callable[[int], None]) -> Iterator[None]:
    previous: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup
                previous[number] = signal.signal(number, lambda number, _: handler(number))
    try:
        yield
    finally:
        for taken, old in previous.items():
            signal.signal(taken, signal.SIG_DFL if old is None else old)
