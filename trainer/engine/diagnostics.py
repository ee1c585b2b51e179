"""Throughput, and what `log.diagnostics` measures."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trainer.engine.phase import Phase, group_names
from trainer.parallel.strategy import Strategy

_WAIT_SHARE, _WAIT_SECONDS, _WAIT_UPDATES = 0.2, 0.5, 5


class Speedometer:
    """Measures the run's seconds, and the throughput between two log points without evaluation and saving."""

    def __init__(self, seconds: float, tokens_per_sample: int | None, mfu_per_sample: float) -> None:
        self._tokens, self._mfu_per_sample = tokens_per_sample, mfu_per_sample
        self._read_at = time.perf_counter()
        self._started = self._read_at - seconds
        self.samples = 0  # of this rank, since the last reading

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def read(self, samples: int) -> dict[str, float]:
        """The speeds, given all ranks' samples since the last reading."""
        now = time.perf_counter()
        speed, self._read_at, self.samples = samples / (now - self._read_at), now, 0
        factors = {"samples_per_s": 1, "tokens_per_s": self._tokens, "mfu": self._mfu_per_sample}
        return {name: speed * factor for name, factor in factors.items() if factor}

    def restart(self) -> None:
        """Forgets the time and the samples since the last reading."""
        self._read_at, self.samples = time.perf_counter(), 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._read_at += time.perf_counter() - started


class DataWait:
    """Says once that the run needs loader workers, if it waits for its data for over a fifth of the time."""

    def __init__(self, is_wanted: bool, device: torch.device, say: Callable[[str], None]) -> None:
        self._is_wanted, self._is_on_cuda, self._say = is_wanted, device.type == "cuda", say
        self._batches, self._waited, self._started = 0, 0.0, 0.0

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._batches += 1
        if self._batches <= 2:  # the first update also starts libraries
            self._started = time.perf_counter()
        elif self._is_wanted and (not self._is_on_cuda or torch.cuda.current_stream().query()):  # not while it works
            self._waited += (now := time.perf_counter()) - started
            share = self._waited / (now - self._started)
            if share > _WAIT_SHARE and self._waited > _WAIT_SECONDS and self._batches > _WAIT_UPDATES:
                self._is_wanted = False
                self._say(f"The run waits for its data {share:.0%} of the time. Try hardware.workers=4, or more.")


@contextlib.contextmanager
def measure_update(phase: Phase, line: dict[str, Any], strategy: Strategy) -> Iterator[None]:
    """Adds to `line`, per group, the update's RMS over the weights', and what the optimizer measures itself."""
    optimizer = phase.optimizer
    before = [[p.detach().clone() for p in group["params"]] for group in optimizer.param_groups]
    diagnosing: Any = optimizer.diagnosing() if hasattr(optimizer, "diagnosing") else contextlib.nullcontext({})
    with diagnosing as measures:
        yield
    for name, group, old in zip(group_names(optimizer), optimizer.param_groups, before, strict=True):
        change = [p.detach() - was for p, was in zip(group["params"], old, strict=True)]
        line[phase.label("update_ratio", name)] = float(strategy.norm(change) / strategy.norm(old))
    line |= {phase.label(kind, name): float(value) for kind in measures for name, value in measures[kind].items()}
