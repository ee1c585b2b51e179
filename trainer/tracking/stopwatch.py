"""Times the parts of an update that is being profiled."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

PARTS = ("data", "forward", "backward", "exchange", "optimizer")

_running: "Stopwatch | None" = None


def begin(part: str) -> None:
    """Says that an update's time goes to `part` from here on. It does nothing unless that update is being profiled."""
    if _running is not None:
        _running.begin(part)


def is_running() -> bool:
    return _running is not None


class Stopwatch:
    """Times the parts of one update, and names them in the trace.

    On a CUDA GPU its moments are events in the stream, so it reads the GPU's own time and makes nothing wait.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._moments: list[tuple[str, Any]] = []  # at which each part began
        self._last_gradient: Any = None
        self._label = contextlib.ExitStack()

    @contextlib.contextmanager
    def running(self, exchanged: Sequence[Tensor]) -> Iterator[None]:
        """`exchanged` are the parameters whose gradients the ranks exchange."""
        global _running
        with contextlib.ExitStack() as hooks, torch.profiler.record_function("update"), self._label:
            for p in exchanged:
                hooks.enter_context(p.register_post_accumulate_grad_hook(self._note_gradient))
            _running = self
            try:
                self.begin("data")
                yield
            finally:
                _running = None
            self._moments.append(("end", self._now()))

    def begin(self, part: str) -> None:
        if self._last_gradient is not None:  # a backward pass does not return until the gradients have been exchanged
            self._moments.append(("exchange", self._last_gradient))
            self._last_gradient = None
        self._label.close()
        self._moments.append((part, self._now()))
        self._label.enter_context(torch.profiler.record_function(part))

    def milliseconds(self) -> dict[str, float]:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        times = dict.fromkeys(PARTS, 0.0)
        for (part, start), (_, end) in itertools.pairwise(self._moments):
            times[part] += start.elapsed_time(end) if self._device.type == "cuda" else 1000 * (end - start)
        return times

    def _note_gradient(self, _: Tensor) -> None:
        self._last_gradient = self._now()

    def _now(self) -> Any:
        if self._device.type == "cuda":
            return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
        if self._device.type == "mps":
            torch.mps.synchronize()
        return time.perf_counter()
