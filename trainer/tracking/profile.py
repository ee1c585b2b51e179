"""`profile=true`: a torch.profiler trace of a few updates, and a table of where their time goes."""

import os
import statistics
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainer.parallel.ranks import Ranks
from trainer.tracking.stopwatch import PARTS, Stopwatch
from trainer.tracking.trackers import Trackers

_WARM_UP = 5  # updates left out, which compile and fill caches
_PROFILED = 5

_Result = TypeVar("_Result")


class Profile:
    """Profiles a few updates near the start of a command. All ranks use it alike, and each writes its own trace."""

    def __init__(
        self, updates_left: int, device: torch.device, ranks: Ranks, trained: Sequence[Tensor], trackers: Trackers
    ) -> None:
        """With no `updates_left` it does nothing."""
        self._device, self._ranks, self._trackers = device, ranks, trackers
        self._exchanged = trained if ranks.world_size > 1 else []
        self._to_skip = min(_WARM_UP, updates_left // 2)
        self._wanted = min(_PROFILED, updates_left - self._to_skip)
        self._stopwatches: list[Stopwatch] = []
        self._profiler: torch.profiler.profile | None = None

    def around(self, update: Callable[..., _Result], *arguments: Any) -> _Result:
        """Makes one update, and after the last profiled one reports."""
        self._to_skip -= 1
        if len(self._stopwatches) == self._wanted or self._to_skip >= 0:
            return update(*arguments)
        if self._profiler is None:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints its every start and stop
            kinds = torch.profiler.ProfilerActivity
            self._profiler = torch.profiler.profile(
                activities=[kinds.CPU, kinds.CUDA] if self._device.type == "cuda" else [kinds.CPU], acc_events=True
            )
            self._profiler.start()
            self._ranks.barrier()  # lest a rank's slow start count as the others' exchange
        self._stopwatches.append(stopwatch := Stopwatch(self._device))
        with stopwatch.running(self._exchanged):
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
        folder = self._trackers.folder.path / self._trackers.folder.PROFILE
        folder.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"rank_{self._ranks.rank}.json"))
        updates = [stopwatch.milliseconds() for stopwatch in self._stopwatches]
        by_rank = self._ranks.all_gather({part: statistics.mean(update[part] for update in updates) for part in PARTS})
        title = f"Profile of {len(updates)} update{'s' if len(updates) > 1 else ''}"
        self._trackers.say(f"{title}\n{_table(by_rank)}\n  Traces, for ui.perfetto.dev: {folder}")


def _table(by_rank: Sequence[dict[str, float]]) -> str:
    """Milliseconds per update. With several ranks, their mean and their range."""
    rows = {part: [times[part] for times in by_rank] for part in PARTS}
    rows["update"] = [sum(times.values()) for times in by_rank]
    lines = []
    for part, values in rows.items():
        spread = f"   {min(values):.2f} to {max(values):.2f} on the ranks" if len(values) > 1 else ""
        lines.append(f"  {part:10}{statistics.mean(values):10.2f} ms{sum(values) / sum(rows['update']):6.0%}{spread}")
    return "\n".join(lines)
