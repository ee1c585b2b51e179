"""What a task is told about the micro-batch that it is called on, and noise that no split can change."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.errors import UsageError
from trainer.loading.seeding import derive, mix, seed_all
from trainer.parallel.device import Device

MAIN = "main"  # the phase that every run has
ROLLOUT = "rollout"  # what a context has for its phase in a task's rollout
# SplitMix64's constants (Steele et al., 2014), as the int64 numbers with the same bits.
_STRIDE, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_COUNTERS_PER_DRAW = 2**40
_DRAWS_OF_ENCODE = 2**20


class Context:
    """The third argument of a task: `task(model, batch, context)`.

    `step` is the number of updates done, and `max_steps` is the run's length. `training` is false in evaluation.
    `phase` is `main`, `rollout` or the name of another phase. `collecting` says whether anything reads what the task
    gives to `collect`.

    Each draw returns one row for each sample of the micro-batch. A sample's row does not depend on how the batch is
    split. It follows from the seed, the phase, the number of earlier draws and the sample's place in the run.
    """

    def __init__(
        self, step: int, max_steps: int, training: bool, phase: str, seed: int, sample_ids: np.ndarray, device: Device
    ) -> None:
        self._step, self.max_steps, self.training, self.phase = step, max_steps, training, phase
        self.was_step_read = False
        self._seed, self._sample_ids, self._device = seed, sample_ids, device
        self._keys: Tensor | None = None
        self._draws = 0
        self.collecting = False
        self.from_host: Any = None  # what the task's `on_host` has made of this batch
        self.collected: dict[str, Tensor | list[Any]] = {}
        self.is_closed = False  # whether the task has returned

    @property
    def step(self) -> int:
        """The number of updates that are done."""
        self.was_step_read = True  # a CUDA graph would freeze it
        return self._step

    @property
    def has_drawn(self) -> bool:
        return self._keys is not None

    def rand(self, *shape: Any) -> Tensor:
        """Uniform in [0, 1), of shape (samples, *shape)."""
        return (self._signed_24_bits(_sizes(shape)) + 2**23) * 2.0**-24

    def randn(self, *shape: Any) -> Tensor:
        """Standard normal, of shape (samples, *shape). The tails end at 5.4."""
        return ((self._signed_24_bits(_sizes(shape)) + 0.5) * 2.0**-23).erfinv() * math.sqrt(2)

    def randint(self, high: int, *shape: Any) -> Tensor:
        """Whole numbers from 0 to below `high`, of shape (samples, *shape)."""
        if high < 1:
            raise UsageError(f"context.randint({high}, ...) has nothing to choose from. It takes (high, *shape).")
        sizes = _sizes(shape)
        bits = self._bits(math.prod(sizes))  # (B, N)
        return (_shifted(bits, 1) % high).reshape(len(bits), *sizes)

    def collect(self, **columns: Tensor | list[Any]) -> None:
        """Hands rows to `eval.metrics`, `finalize` and `eval.predictions`. It is ignored in training.

        Each column is a tensor of any number of rows, or a list, such as one of strings or of dicts.
        """
        if not self.collecting:
            return
        for name, rows in columns.items():
            if not (isinstance(rows, list | tuple) or (isinstance(rows, Tensor) and rows.ndim)):
                what = "has no dimension" if isinstance(rows, Tensor) else f"is a {type(rows).__name__}"
                raise UsageError(
                    f"context.collect needs rows, and {name} {what}. Give a list, or a tensor (rows, ...)."
                )
            if name in self.collected:
                raise UsageError(f"context.collect was given {name} twice for one batch. Use two names.")
            self.collected[name] = rows if isinstance(rows, Tensor) else list(rows)

    def _sample_keys(self) -> Tensor:
        """Made on first use, so that a task that draws nothing pays nothing."""
        if self._keys is None:
            self._keys = _sample_keys(self._sample_ids, self._seed, self.phase, self.training, self._device)
        return self._keys

    def _bits(self, count: int) -> Tensor:
        """For each sample, `count` outputs of SplitMix64 from a state of that sample's own."""
        if self.is_closed:
            raise UsageError(
                "The context was drawn from after the task had returned, as happens in a block with activation "
                "checkpointing. That would give other noise: draw it outside the block, and pass it in."
            )
        keys = self._sample_keys() + self._draws * _COUNTERS_PER_DRAW
        self._draws += 1
        x = (keys[:, None] + torch.arange(count, device=keys.device)) * _STRIDE  # (B, count); it wraps around
        x = (x ^ _shifted(x, 30)) * _FIRST
        x = (x ^ _shifted(x, 27)) * _SECOND
        return x ^ _shifted(x, 31)

    def _signed_24_bits(self, sizes: tuple[int, ...]) -> Tensor:
        """Whole numbers in [−2²³, 2²³) as float32, which holds them exactly."""
        count = math.prod(sizes)
        words = self._bits((count + 1) // 2)  # flattened, or torch 2.11 cannot compile the view
        halves = words.flatten().view(torch.int32).view(len(words), 2 * words.shape[1])[:, :count]  # (B, count)
        return (halves >> 8).float().reshape(len(halves), *sizes)


@dataclass(frozen=True)
class Contexts:
    """Starts the passes of one update or evaluation. Their noise follows from where they are, never from the rank."""

    step: int
    max_steps: int
    training: bool
    phase: str
    seed: int
    position: int  # of the update's batch
    device: Device
    collecting: bool = False
    # For a CUDA graph, which takes the samples' keys as an input, and is seeded before it is replayed.
    keys: Tensor | None = None
    seed_all: Callable[[int, torch.device], None] = seed_all
    made: list[Context] = field(default_factory=list)

    def seed_for(self, number: int | str) -> None:
        """Seeds the global generators for that micro-batch, for dropout and the like."""
        key = ("noise", self.seed) if self.training else ("evaluation",)
        self.seed_all(derive(*key, number, *[self.phase] * (self.phase != MAIN)) + self.position, self.device.torch)

    def sample_keys(self, sample_ids: np.ndarray) -> Tensor:
        return _sample_keys(sample_ids, self.seed, self.phase, self.training, self.device)

    def for_micro_batch(self, number: int | str, sample_ids: np.ndarray) -> Context:
        """Also seeds the global generators."""
        self.seed_for(number)
        context = Context(self.step, self.max_steps, self.training, self.phase, self.seed, sample_ids, self.device)
        context.collecting, context._keys = self.collecting, self.keys
        if self.training:
            self.made.append(context)
        return context

    def for_whole_batch(self, sample_ids: np.ndarray) -> Context:
        """For a loss over the whole batch, whose draws are not those of `encode` again."""
        context = self.for_micro_batch(f"from {sample_ids[0]}", sample_ids)
        context._draws = _DRAWS_OF_ENCODE
        return context


def _sample_keys(sample_ids: np.ndarray, seed: int, phase: str, training: bool, device: Device) -> Tensor:
    keys = mix(sample_ids, derive("context", seed, phase, training))
    return device.put(torch.from_numpy(keys.view(np.int64)))  # (B,)


def _sizes(shape: tuple[Any, ...]) -> tuple[int, ...]:
    """Takes sizes one by one or as one sequence, as torch does."""
    return tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape


def _shifted(x: Tensor, bits: int) -> Tensor:
    """A right shift that fills with zeros; torch's would copy the sign."""
    return (x >> bits) & (2 ** (64 - bits) - 1)
