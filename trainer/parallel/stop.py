"""Requests to stop, and the signals that make them. A signal only sets a flag; the loop saves between updates."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

# A stop's code is the exit status 128 + n after signal n, or this for a time limit or a sweep that failed.
QUIET = 1
# Slurm sends these before it pre-empts a job or ends it at its time limit.
_WARNINGS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
SIGNALS = (signal.SIGINT, signal.SIGHUP, *_WARNINGS)
# Repeating one of these quits without saving. A signal to a process group also comes a second time through a
# wrapper such as `timeout` or torchrun, so a repeat within this many seconds is taken for an echo.
_ECHO_SECONDS: dict[int, float] = {signal.SIGINT: 0.02, signal.SIGTERM: 1.0}
_ERASE_BAR, _SHOW_CURSOR = "\r\x1b[2K", "\x1b[?25h"
_MARKER_SECONDS = 0.5

# A forked child, such as a loader worker, would otherwise report its own signals as ours.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


class Stop:
    """Whether a run has been asked to stop: by a signal, by its deadline, or by its sweep's marker file.

    Calling it returns the stop's code, or 0 to go on.
    """

    def __init__(self, deadline: float | None = None, marker: Path | None = None) -> None:
        self.code = 0
        self.signals: set[int] = set()
        self._deadline, self._marker = deadline, marker
        self._marker_read = 0.0

    def __call__(self) -> int:
        if not self.code and (self._deadline is not None or self._marker is not None):
            now = time.time()
            if self._deadline is not None and now >= self._deadline:
                self.code = QUIET
            elif self._marker is not None and now - self._marker_read > _MARKER_SECONDS:
                self._marker_read = now
                code = read_marker(self._marker)
                self.code = self.code or code  # a signal may have come meanwhile
        return self.code

    @property
    def is_urgent(self) -> bool:
        """Whether Slurm is about to kill this process, so that nothing but the checkpoint may be waited for."""
        is_scheduled = "SLURM_JOB_ID" in os.environ or "SUBMITIT_FOLDER" in os.environ
        return is_scheduled and any(number in self.signals or self.code == 128 + number for number in _WARNINGS)

    def on_signal(self, number: int) -> None:
        """Records a signal in the process that the user sees, and answers a Ctrl-C."""
        if number == signal.SIGINT and not self.signals:
            _tell("Stopping after this update. Ctrl-C again quits at once.")
        self.record(number)

    def record(self, number: int) -> None:
        """Records a signal. The first one gives the code."""
        self.signals.add(number)
        if self.code <= QUIET:
            self.code = 128 + number


def read_marker(marker: Path) -> int:
    """Returns the code that a sweep left for its jobs, which may run in other processes or on other machines."""
    try:
        return int(marker.read_text())
    except (OSError, ValueError):
        return 0


def ignore_signals() -> None:
    """Lets a helper process outlast the save, when a scheduler or a terminal signals the whole group."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def catch_signals(handler: Callable[[int], None], before_quitting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Passes the stop signals to `handler`, and quits the process at a second Ctrl-C or SIGTERM."""
    with contextlib.ExitStack() as restore:
        if _can_handle_signals():
            restore.enter_context(_quitting_on_repeat(before_quitting))
        for number in SIGNALS:
            is_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_nohup:
                restore.enter_context(_handling(number, handler))
        yield


@contextlib.contextmanager
def suspending_too(send: Callable[[int], None]) -> Iterator[None]:
    """Extends Ctrl-Z and `fg` to the processes that `send` signals, which the terminal does not reach."""

    def suspend(number: int) -> None:
        send(signal.SIGSTOP)
        handler = signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)  # returns when we are continued
        signal.signal(number, handler)
        send(signal.SIGCONT)

    with _handling(signal.SIGTSTP, suspend):
        yield


def _can_handle_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _handling(number: int, handler: Callable[[int], None]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if _can_handle_signals():
            previous = signal.signal(number, lambda number, _: handler(number))
            restore.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield


@contextlib.contextmanager
def _quitting_on_repeat(before_quitting: Callable[[], None]) -> Iterator[None]:
    """Listens from a thread, because no handler runs while the main thread waits for a rank that hangs."""
    echoes = dict(_ECHO_SECONDS)
    if "SLURM_JOB_ID" in os.environ and not os.isatty(0):
        del echoes[signal.SIGTERM]  # Slurm repeats it when the grace time ends, and kills us itself a little later
    reader, writer = os.pipe()

    def listen() -> None:
        first_heard: dict[int, float] = {}
        while number := os.read(reader, 1)[0]:
            now = time.monotonic()
            if number in echoes and now - first_heard.setdefault(number, now) > echoes[number]:
                before_quitting()
                _tell("Quit without saving." + (_SHOW_CURSOR if os.isatty(2) else ""))
                os._exit(128 + number)

    os.set_blocking(writer, False)
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    previous = signal.set_wakeup_fd(writer)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        os.write(writer, b"\0")
        listener.join()
        os.close(reader)
        os.close(writer)


def _tell(text: str) -> None:
    with contextlib.suppress(OSError):
        erase = _ERASE_BAR if os.isatty(2) else ""
        os.write(2, f"{erase}{text}\n".encode())  # print is not safe in a signal handler
