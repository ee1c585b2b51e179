"""Reads weights in the format of torch 1.5 and older, which torch 2.16 opens only by running the file's code.

Such a file is five pickles (a magic number, a version, the machine, the content, the storages' keys), and then for each
key the number of its values as an int64, and the values.
"""

import collections
import pickle
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _OnlyTensors(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="utf-8")
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda values, offset, shape, strides, *_: values.as_strided(shape, strides, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _DTYPES:
                return _DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")

    def persistent_load(self, saved: Any) -> Tensor:
        _, dtype, key, _, count, view = saved
        if key not in self._storages:
            self._storages[key] = torch.empty(count, dtype=dtype, device="cpu")
        if view is not None:
            raise ValueError("it has views of storages, as before torch 0.4")
        return self._storages[key]


def load(path: Path) -> Any:
    storages: dict[str, Tensor] = {}
    with path.open("rb") as file:
        *_, content, keys = (_OnlyTensors(file, storages).load() for _ in range(5))
        for key in keys:
            values = storages.pop(key)
            has_count = file.read(8) == len(values).to_bytes(8, "little")
            if not has_count or file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise ValueError("it is cut short")
    if storages:
        raise ValueError("it lacks the values of a tensor")
    return content
