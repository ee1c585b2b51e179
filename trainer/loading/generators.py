"""Random generator objects of the user's own: finding them, seeding them, and reading and setting their state."""

import itertools
import pickle
import random
import types
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from trainer.loading.seeding import derive

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random, torch.Generator)
# The search stops at these limits, so that a list of a million samples costs nothing.
_ITEMS_SEARCHED = 100
_OBJECTS_SEARCHED = 20_000


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, random.SystemRandom):  # it has none
        return None
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif state is not None:
        generator.setstate(state) if isinstance(generator, random.Random) else generator.set_state(state)


class OwnGenerator(NamedTuple):
    """A generator that is an attribute of a data set. Its `salt` keeps its draws apart from those of others."""

    generator: Any
    salt: int

    def seed(self, seed: int) -> None:
        generator, seed = self.generator, (seed ^ self.salt) % 2**64
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, random.Random):
            generator.seed(seed)
        elif isinstance(generator, np.random.RandomState):
            generator.seed(seed % 2**32)
        else:
            bits = getattr(generator, "bit_generator", generator)
            bits.state = type(bits)(seed).state

    def state(self) -> bytes:
        state = get_state(self.generator)
        return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def own_generators(owner: Any, key: str) -> list[OwnGenerator]:
    """The random generators among the attributes of the data set at the config's `key`, at any depth.

    Those that are in one state stay in step, as twins for an image and its mask must.
    """
    global_ones: list[Any] = [random.random, np.random.rand]
    seen = {id(value): value for value in (owner, torch.default_generator, *(f.__self__ for f in global_ones))}
    found, queue, numbers = [], deque([owner]), dict[bytes, int]()
    while queue and len(seen) < _OBJECTS_SEARCHED:
        for member in _members(queue.popleft()):
            if id(member) not in seen and not isinstance(member, str | bytes | int | float | types.ModuleType | type):
                seen[id(member)] = member
                if isinstance(member, GENERATOR_TYPES):
                    number = numbers.setdefault(OwnGenerator(member, 0).state(), len(numbers))
                    found.append(OwnGenerator(member, derive("own generator", key, number)))
                else:
                    queue.append(member)
    return found


def _members(value: Any) -> Iterable[Any]:
    """The items or the attributes of `value`. No property is run."""
    if isinstance(value, dict | list | tuple):
        return itertools.islice(value.values() if isinstance(value, dict) else value, _ITEMS_SEARCHED)
    return getattr(value, "__dict__", {}).values()
