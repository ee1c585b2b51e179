"""Seeds as pure functions of where a run is, so that no random state has to be saved or replayed."""

import hashlib
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch


def derive(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def mix(values: np.ndarray, key: int) -> np.ndarray:
    """SplitMix64's output function (Steele et al., 2014): a well-mixed uint64 for each value."""
    x = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))


def _seed_numpy(seed: int) -> None:
    np.random.seed(seed % 2**32)


def _numpy_state() -> object:
    _, key, *rest = np.random.get_state()
    return np.asarray(key).tobytes(), rest


class GlobalGenerator(NamedTuple):
    seed: Callable[[int], object]
    state: Callable[[], object]


def _seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def _torch_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def _seed_python(seed: int) -> None:
    random.seed(seed)  # this method, once pickled for a worker, would be that of a copy


def _python_state() -> object:
    return random.getstate()


GENERATORS = (
    GlobalGenerator(_seed_torch, _torch_state),
    GlobalGenerator(_seed_python, _python_state),
    GlobalGenerator(_seed_numpy, _numpy_state),
)


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Like `torch.manual_seed` for Python, NumPy and torch, in microseconds."""
    seed %= 2**64
    for seed_generator, _ in GENERATORS:
        seed_generator(seed)
    if device is not None and device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)


def generator_states(device: torch.device) -> list[object]:
    """Compare two of these to learn whether a global generator has been drawn from in between."""
    on_device = [] if device.type == "cpu" else [getattr(torch, device.type).get_rng_state().tolist()]
    return [state() for _, state in GENERATORS] + on_device
