"""`profile=true`: a torch.profiler trace of a few updates, and a table of where their time goes."""

import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainer.hardware.ranks import Ranks

_PARTS = ("data", "forward", "backward", "exchange", "optimizer")
_WARM_UP = 5  # updates left out, which compile and fill caches
_PROFILED = 5

_Result = TypeVar("_Result")
_running: "_Stopwatch | None" = None


def begin(part: str) -> None:
    """Says that an update's time goes to `part` from here on. It does nothing unless that update is being profiled."""
    if _running is not None:
        _running.begin(part)


class Profile:
    """Profiles a few updates near the start of a command. All ranks use it alike, and each writes its own trace."""

    def __init__(
        self,
        updates_left: int,
        device: torch.device,
        ranks: Ranks,
        trained: Sequence[Tensor],
        folder: Path,
        say: Callable[[str], None],
    ) -> None:
        self._device, self._ranks, self._trained, self._say = device, ranks, trained, say
        self._folder = folder / "profile"
        self._to_skip = min(_WARM_UP, updates_left // 2)
        self._wanted = min(_PROFILED, updates_left - self._to_skip)
        self._stopwatches: list[_Stopwatch] = []
        self._profiler: torch.profiler.profile | None = None

    def around(self, update: Callable[..., _Result], *arguments: Any) -> _Result:
        """Makes one update, and after the last profiled one reports."""
        self._to_skip -= 1
        if self._to_skip >= 0 or len(self._stopwatches) == self._wanted:
            return update(*arguments)
        if self._profiler is None:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints its every start and stop
            kinds = torch.profiler.ProfilerActivity
            self._profiler = torch.profiler.profile(
                activities=[kinds.CPU, kinds.CUDA] if self._device.type == "cuda" else [kinds.CPU], acc_events=True
            )
            self._profiler.start()
            self._ranks.maximum([0])  # lest a rank's slow start count as the others' exchange
        self._stopwatches.append(stopwatch := _Stopwatch(self._device))
        with stopwatch.running(self._trained if self._ranks.size > 1 else []):
            result = update(*arguments)
        if len(self._stopwatches) == self._wanted:
            self._report(self._profiler)
        return result

    def close(self) -> None:
        """Stops the profiler. A run that ends before its last profiled update gets no report."""
        if self._profiler is not None:
            self._profiler.stop()
            self._profiler = None

    def _report(self, profiler: torch.profiler.profile) -> None:
        self.close()
        self._folder.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(self._folder / f"rank_{self._ranks.rank}.json"))
        updates = [stopwatch.milliseconds() for stopwatch in self._stopwatches]
        by_rank = self._ranks.gather({part: statistics.mean(update[part] for update in updates) for part in _PARTS})
        title = f"Profile of {len(updates)} update{'s' if len(updates) > 1 else ''}"
        self._say(f"{title}\n{_table(by_rank)}\n  Traces, for ui.perfetto.dev: {self._folder}")


class _Stopwatch:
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
        times = dict.fromkeys(_PARTS, 0.0)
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


def _table(by_rank: Sequence[dict[str, float]]) -> str:
    """Milliseconds per update. With several ranks, their mean and their range."""
    rows = {part: [times[part] for times in by_rank] for part in _PARTS}
    rows["update"] = [sum(times.values()) for times in by_rank]
    lines = []
    for part, values in rows.items():
        spread = f"   {min(values):.2f} to {max(values):.2f} on the ranks" if len(values) > 1 else ""
        lines.append(f"  {part:10}{statistics.mean(values):10.2f} ms{sum(values) / sum(rows['update']):6.0%}{spread}")
    return "\n".join(lines)
