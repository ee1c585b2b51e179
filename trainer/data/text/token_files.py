"""Several files of token ids, read as if they were one."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainer.errors import RunError

# Every touched page of a map stays in the process's resident memory, with up to 2 MB of its neighbours.
# So anything larger is read one window at a time, which is also cheaper than a page fault.
_MAX_MAPPED_BYTES = 64 << 20


class TokenFiles:
    """The ids at the positions `spans` of the `paths`, one after another. A file is open only while it is read."""

    def __init__(self, paths: Sequence[Path], spans: Sequence[range], dtype: str) -> None:
        self.paths, self._spans, self.dtype = paths, spans, dtype
        self._starts = np.cumsum([0, *map(len, spans)])
        is_small = len(paths) == 1 and paths[0].stat().st_size <= _MAX_MAPPED_BYTES
        self._map = (
            np.asarray(np.memmap(paths[0], dtype, mode="r"))[spans[0].start : spans[0].stop] if is_small else None
        )

    @classmethod
    def whole(cls, path: Path, dtype: str) -> "TokenFiles":
        return cls([path], [range(path.stat().st_size // np.dtype(dtype).itemsize)], dtype)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return TokenFiles, (self.paths, self._spans, self.dtype)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Returns (len(starts), length). What lies beyond the last id is arbitrary."""
        if self._map is not None:
            return self._map.take(starts[:, None] + np.arange(length), mode="clip")
        tokens = np.zeros((len(starts), length), self.dtype)
        for row, start in zip(tokens, starts.tolist(), strict=True):
            self._read(row[: len(self) - start], start)
        return tokens

    def read(self, start: int, length: int) -> np.ndarray:
        self._read(ids := np.empty(length, self.dtype), start)
        return ids

    def _read(self, into: np.ndarray, start: int) -> None:
        number = int(np.searchsorted(self._starts, start, side="right")) - 1
        while len(into):
            path, span = self.paths[number], self._spans[number][start - self._starts[number] :]
            part, into = into[: len(span)], into[len(span) :]
            try:
                file = os.open(path, os.O_RDONLY)
            except OSError as error:
                raise RunError(f"Cannot read {path} any more ({error.strerror}). Put it back, and resume.") from None
            try:
                if os.preadv(file, [part.data], span.start * part.itemsize) != part.nbytes:
                    raise RunError(f"{path} became shorter during the run.")
            finally:
                os.close(file)
            start, number = start + len(part), number + 1
