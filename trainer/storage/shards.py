"""A sharded checkpoint: a folder that `torch.distributed.checkpoint` writes, and an index that is safe to read.

torch's own index, `.metadata`, is a pickle, which could run code. It is there for torch's tools, and we never open it.
Ours is the checkpoint's whole dict, in which a note of where its pieces lie stands for each sharded tensor.
"""

import copy
import hashlib
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.errors import UsageError
from trainer.files import read_error
from trainer.optim.shards import is_sharded, local, own_rows, sharded_like
from trainer.torch_internals import piece_location

_PIECES = "__pieces__"


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of a sharded checkpoint that has not been read yet. `materialize` reads it."""

    folder: Path
    shape: torch.Size
    dtype: torch.dtype
    pieces: list[dict[str, Any]]  # each one's `offsets` and `sizes` in the tensor, and `file`, `start` and `length`

    def content(self, piece: dict[str, Any]) -> io.BytesIO:
        """Returns one piece, which is a file in the format of `torch.save`."""
        with (self.folder / Path(piece["file"]).name).open("rb") as file:
            file.seek(piece["start"])
            return io.BytesIO(file.read(piece["length"]))

    def read_into(self, tensor: Tensor, first_row: int = 0) -> None:
        """Fills `tensor` with the rows from `first_row` on. It reads only the pieces that hold some of them."""
        corner = [first_row, *[0] * (tensor.ndim - 1)][: tensor.ndim]
        for piece in self.pieces:
            inside, outside = [], []  # their overlap, as slices of the piece and of `tensor`
            for offset, size, start, length in zip(piece["offsets"], piece["sizes"], corner, tensor.shape, strict=True):
                low, high = max(offset, start), min(offset + size, start + length)
                inside.append(slice(low - offset, high - offset))
                outside.append(slice(low - start, high - start))
            if all(part.start < part.stop for part in inside):
                tensor[tuple(outside)] = self._load(piece)[tuple(inside)]

    def _load(self, piece: dict[str, Any]) -> Tensor:
        try:
            return torch.load(self.content(piece), map_location="cpu", weights_only=True)
        except OSError as error:
            raise read_error(self.folder, error) from None
        except pickle.UnpicklingError:
            raise UsageError(f"{self.folder} holds more than tensors, and loading it could run code.") from None


@torch.no_grad()
def materialize(value: Any, like: Any = None) -> Any:
    """Returns a checkpoint's value in memory: sharded if `like` is a sharded tensor of its shape, and else whole."""
    is_split = is_sharded(like) and getattr(value, "shape", None) == like.shape
    if not isinstance(value, StoredTensor):
        return sharded_like(like, value) if is_split and not is_sharded(value) else value
    if is_split:
        tensor = torch.empty_like(like, dtype=value.dtype)
        value.read_into(local(tensor), own_rows(like).start)
    else:
        value.read_into(tensor := torch.empty(value.shape, dtype=value.dtype, device="cpu"))
    return tensor


def materialize_all(values: Any, like: Any = None) -> Any:
    """Returns dicts and lists with `materialize` applied to each tensor in them."""
    return _mapped(
        values, lambda value: isinstance(value, StoredTensor | Tensor), lambda _, value: materialize(value, like)
    )


def write(state: dict[str, Any], folder: Path, group: Any) -> dict[str, Any] | None:
    """All ranks write their shards of the state's tensors. Rank 0 gets the index, which is still to be saved."""
    import torch.distributed.checkpoint as dcp

    keys: dict[int, str] = {}  # a tied tensor is written once
    tensors: dict[str, Tensor] = {}
    _mapped(state, is_sharded, lambda key, tensor: tensors.setdefault(keys.setdefault(id(tensor), key), tensor))
    files = {}  # where each piece lies, which torch 2.11 leaves out of the metadata that it returns

    own_files: set[str] = set()

    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan: Any, planner: Any) -> Any:
            written = super().write_data(plan, planner)
            own_files.update(piece_location(one)["file"] for one in written.wait())
            return written

        def finish(self, metadata: Any, results: Any) -> None:
            files.update({(one.index.fqn, one.index.offset): piece_location(one) for rank in results for one in rank})
            super().finish(metadata, results)

    try:
        # The tensors are on the host. Copying ahead would open a stream on this thread's GPU, which is GPU 0.
        metadata = dcp.save(tensors, storage_writer=Writer(folder, per_thread_copy_ahead=0), process_group=group)
    except dcp.CheckpointException as error:
        raise _cause(error) from None
    by_rank: list[Any] = [None] * group.size()
    torch.distributed.all_gather_object(by_rank, {name: checksum(folder / name) for name in own_files}, group)
    if group.rank():
        return None
    for name in {location["file"] for location in files.values()}:
        (folder / name).stat()  # it fails if the machines share no file system

    def note(_: str, tensor: Tensor) -> dict[str, Any]:
        key, pieces = keys[id(tensor)], []
        for chunk in metadata.state_dict_metadata[key].chunks:
            if chunk.sizes.numel():
                pieces.append({"offsets": list(chunk.offsets), "sizes": list(chunk.sizes), **files[key, chunk.offsets]})
        return {_PIECES: pieces, "shape": tensor.shape, "dtype": tensor.dtype}

    return _mapped(state, is_sharded, note) | {"checksums": {k: v for own in by_rank for k, v in own.items()}}


def checksum(file: Path) -> str:
    """Each piece has a checksum of its own, which also holds in a file from another step."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def opened(index: dict[str, Any], folder: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    """Returns the checkpoint's dict with a `StoredTensor` for each sharded tensor, and the list of those."""
    found: list[StoredTensor] = []

    def stored(_: str, note: dict[str, Any]) -> StoredTensor:
        found.append(StoredTensor(folder, note["shape"], note["dtype"], note[_PIECES]))
        return found[-1]

    return _mapped(index, lambda value: isinstance(value, dict) and _PIECES in value, stored), found


def _mapped(value: Any, is_leaf: Callable[[Any], bool], change: Callable[[str, Any], Any], key: str = "") -> Any:
    if is_leaf(value):
        return change(key.removeprefix("."), value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, is_leaf, change, f"{key}.{index}") for index, item in enumerate(value))
    if isinstance(value, dict):
        value = copy.copy(value)  # with a state_dict's _metadata
        for name, item in value.items():
            value[name] = _mapped(item, is_leaf, change, f"{key}.{name}")
    return value


def _cause(error: Any) -> OSError:
    """torch wraps each rank's error, and a failed write once more."""
    first = next(iter(error.failures.values()))[0]
    return next((cause for cause in (first, first.__context__) if isinstance(cause, OSError)), OSError(first))
