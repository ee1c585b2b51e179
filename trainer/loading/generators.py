"""Random generator objects of the user's own: finding them, and reading and setting their state."""

import itertools
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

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


def own_generators(dataset: Any) -> list[str]:
    """The random generators among a data set's attributes, as paths such as `dataset.transform.rng`.

    Unlike the global ones, these are not seeded for each sample: every worker repeats the others' draws.
    """
    global_ones: list[Any] = [random.random, np.random.rand]
    seen = {id(value): value for value in (dataset, torch.default_generator, *(f.__self__ for f in global_ones))}
    found, queue = [], deque([("", dataset)])
    while queue and len(seen) < _OBJECTS_SEARCHED:
        path, value = queue.popleft()
        for step, member in _members(value):
            if id(member) not in seen and not isinstance(member, str | bytes | int | float | types.ModuleType | type):
                seen[id(member)] = member
                if isinstance(member, GENERATOR_TYPES):
                    found.append(f"{path}{step}".lstrip("."))
                else:
                    queue.append((path + step, member))
    return found


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """The items or the attributes of `value`, each with the step that leads to it. No property is run."""
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in itertools.islice(value.items(), _ITEMS_SEARCHED))
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value[:_ITEMS_SEARCHED]))
    else:
        if isinstance(value, torch.nn.Module):
            yield from ((f".{name}", child) for name, child in value.named_children())
        yield from ((f".{name}", item) for name, item in getattr(value, "__dict__", {}).items())
