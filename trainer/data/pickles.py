"""Reads the pickles that data sets come in, without importing or running anything."""

import io
import pickle
from typing import Any


def load_inert(content: bytes, encoding: str = "ASCII") -> Any:
    """Numbers, strings and containers. A NumPy array comes back as an object with its bytes in `raw`."""
    return _InertUnpickler(io.BytesIO(content), encoding=encoding).load()


class _PickledArray:
    """Stands in for numpy's arrays and dtypes, and keeps only an array's bytes."""

    def __init__(self, *arguments: Any) -> None:
        self.raw = arguments[0]  # where protocol 5 puts them

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.raw = state[-1]


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing, so a pickle has nothing to call."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _PickledArray
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in protocol 2
            return lambda text, _encoding: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
