"""Notices that a GPU has stopped in a collective. NCCL would abort the process, with no word of what to do."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import torch

_PROBES_PER_TIMEOUT = 20


def stream_probe(device: torch.device) -> Callable[[], None]:
    """Returns a function that waits until the GPU has done all that was asked of it so far."""
    stream = torch.cuda.current_stream(device)

    def probe() -> None:
        torch.cuda.set_device(device)  # a new thread starts on GPU 0
        event = stream.record_event()
        while not event.query():
            time.sleep(0.1)

    return probe


@contextlib.contextmanager
def watching(probe: Callable[[], None], seconds: float, on_stall: Callable[[], None]) -> Iterator[None]:
    """Calls `on_stall` from a thread if `probe` ever takes that many seconds."""
    ended, answered = threading.Event(), threading.Event()

    def keep_probing() -> None:
        with contextlib.suppress(RuntimeError):  # an error of the GPU reaches the loop too
            while not ended.wait(seconds / _PROBES_PER_TIMEOUT):
                probe()
                answered.set()
        ended.set()

    def keep_time() -> None:
        missed = 0  # in rounds and not by the clock, which goes on while the process is suspended
        while missed < _PROBES_PER_TIMEOUT:
            if ended.wait(seconds / _PROBES_PER_TIMEOUT):
                return
            missed = 0 if answered.is_set() else missed + 1
            answered.clear()
        on_stall()

    for work in (keep_probing, keep_time):
        threading.Thread(target=work, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
