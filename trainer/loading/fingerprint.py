"""Hashes of a data set's samples, by which a resumed run notices that it has changed."""

from collections.abc import Sequence

import numpy as np

from trainer.loading.inspect import digest
from trainer.loading.loader import Reader
from trainer.loading.order import permute
from trainer.loading.seeding import derive
from trainer.loading.stream import Stream

_SAMPLES = 64


def sample_hashes(source: Reader | Stream) -> list[str]:
    """The length, and a hash for each of a stream's first samples, or of a fixed draw from a data set."""
    if isinstance(source, Stream):
        return hashes_of_stream(source.peek())
    size = len(source.dataset)
    indices = np.sort(permute(np.arange(min(size, _SAMPLES)), size, derive("fingerprint")))
    return [f"{size} samples", *(digest(source.fixed(index[None]))[:8] for index in indices)]


def hashes_of_stream(first: Sequence[object]) -> list[str]:
    return ["a stream", *(digest(sample)[:8] for sample in first)]


def has_changed(source: Reader | Stream, now: Sequence[str], before: Sequence[str]) -> bool:
    """`now` are the hashes of `source`. One in sixteen may differ, as another processor may round a float otherwise."""
    if (now[0], len(now)) != (before[0], len(before)):
        return True
    differing = sum(one != other for one, other in zip(now, before, strict=True))
    # Of data that is other at each reading, only the length can tell.
    return differing > (len(now) - 1) // 16 and sample_hashes(source) == now
