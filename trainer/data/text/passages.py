"""A sketch of the passages in a run of tokens. It does not depend on where they lie, or on how files are cut."""

from pathlib import Path

import numpy as np

from trainer.data.cache import cached, entry_name
from trainer.data.text.token_files import TokenFiles
from trainer.loading.content import Sketch, row_keys

_PASSAGE = 64  # tokens; shorter ones recur by chance
_FIRST_CHUNK, _CHUNK = 2**15, 2**20


def sketch_passages(files: TokenFiles, span: range) -> Sketch:
    def fill(folder: Path) -> None:
        _smallest_keys(files, span).tofile(folder / "keys.bin")

    name = entry_name([files.dtype, span.start, span.stop], files.paths)
    return Sketch.of(np.fromfile(cached(f"passages/{name}", fill) / "keys.bin", np.uint64))


def _smallest_keys(files: TokenFiles, span: range) -> np.ndarray:
    """A key's first 16 bits come from three of its tokens, so few passages have to be hashed whole."""
    sketch, start = Sketch.of(np.empty(0, np.uint64)), span.start
    while start + _PASSAGE <= span.stop:
        count = min(_FIRST_CHUNK + start - span.start, _CHUNK, span.stop - start - _PASSAGE + 1)
        ids = files.read(start, count + _PASSAGE - 1)
        low = ids.astype(np.uint16)
        coarse = (low[:count] * 40503 + low[9 : 9 + count]) * 30011 + low[20 : 20 + count] * 12289  # wraps around
        if len(places := np.flatnonzero(coarse <= sketch.limit >> 48)):
            fine = row_keys(np.lib.stride_tricks.sliding_window_view(ids, _PASSAGE)[places])
            keys = coarse[places].astype(np.uint64) << np.uint64(48) | fine >> np.uint64(16)
            sketch = Sketch.of(np.concatenate([sketch.keys, keys]))
        start += count
    return sketch.keys
