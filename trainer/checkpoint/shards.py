"""A sharded checkpoint: a folder that `torch.distributed.checkpoint` writes, and an index that is safe to read.

torch's own index, `.metadata`, is a pickle, which could run code. It is there for torch's tools, and we never open it.
Ours is the checkpoint's whole dict, in which a note of where its pieces lie stands for each sharded tensor.
"""

import copy
import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from trainer.files import read_error
from trainer.optim.shards import is_sharded, placed_like

_PIECES = "__pieces__"


@dataclass(frozen=True)
class Stored:
    """A tensor of a sharded checkpoint that has not been read yet. `placed` reads it."""

    folder: Path
    shape: torch.Size
    dtype: torch.dtype
    pieces: list[dict[str, Any]]  # each one's `offsets` and `sizes` in the tensor, and `file`, `start` and `length`

    def contents(self) -> Iterator[io.BytesIO]:
        """Yields each piece, a file in the format of `torch.save`."""
        for piece in self.pieces:
            with (self.folder / Path(piece["file"]).name).open("rb") as file:
                file.seek(piece["start"])
                yield io.BytesIO(file.read(piece["length"]))

    def read_into(self, tensor: Tensor) -> Tensor:
        """Reads the pieces that a whole tensor, or this rank's shard of one, needs. No other rank takes part."""
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

        chunks = [dcp.ChunkStorageMetadata(torch.Size(p["offsets"]), torch.Size(p["sizes"])) for p in self.pieces]
        metadata = dcp.Metadata({"it": dcp.TensorStorageMetadata(TensorProperties(self.dtype), self.shape, chunks)})
        metadata.storage_data = {
            MetadataIndex("it", p["offsets"]): SimpleNamespace(
                relative_path=Path(p["file"]).name, offset=p["start"], length=p["length"], transform_descriptors=None
            )
            for p in self.pieces
        }
        reader: Any = dcp.FileSystemReader(self.folder)
        reader.read_metadata = lambda *_, **__: metadata
        with warnings.catch_warnings(action="ignore"):  # that it loads in a single process
            try:
                dcp.load({"it": tensor}, storage_reader=reader, no_dist=True)
            except dcp.CheckpointException as error:
                raise read_error(self.folder, _cause(error)) from None
        return tensor


def placed(value: Any, like: Any = None) -> Any:
    """Returns a checkpoint's value in memory: sharded if `like` is a sharded tensor of its shape, and else whole."""
    is_split = is_sharded(like) and getattr(value, "shape", None) == like.shape
    if isinstance(value, Stored):
        whole = None if is_split else torch.empty(value.shape, dtype=value.dtype, device="cpu")
        return value.read_into(torch.empty_like(like.detach(), dtype=value.dtype) if whole is None else whole)
    return placed_like(like, value) if is_split and not is_sharded(value) else value


def placed_within(values: Any, like: Any = None) -> Any:
    """Returns dicts and lists with `placed` applied to each tensor in them."""
    return _mapped(values, lambda value: isinstance(value, Stored | Tensor), lambda _, value: placed(value, like))


def write(state: dict[str, Any], folder: Path, group: Any) -> dict[str, Any] | None:
    """All ranks write their shards of the state's tensors. Rank 0 gets the index, which is still to be saved."""
    import torch.distributed.checkpoint as dcp

    keys: dict[int, str] = {}  # a tied tensor is written once
    tensors: dict[str, Tensor] = {}
    _mapped(state, is_sharded, lambda key, tensor: tensors.setdefault(keys.setdefault(id(tensor), key), tensor))
    files = {}  # where each piece lies, which torch 2.11 leaves out of the metadata that it returns

    class Writer(dcp.FileSystemWriter):
        def finish(self, metadata: Any, results: Any) -> None:
            files.update({(one.index.fqn, one.index.offset): one.storage_data for rank in results for one in rank})
            super().finish(metadata, results)

    try:
        metadata = dcp.save(tensors, storage_writer=Writer(folder), process_group=group)
    except dcp.CheckpointException as error:
        raise _cause(error) from None
    if group.rank():
        return None
    for name in {where.relative_path for where in files.values()}:
        (folder / name).stat()  # it fails if the machines share no file system

    def note(_: str, tensor: Tensor) -> dict[str, Any]:
        key, pieces = keys[id(tensor)], []
        for chunk in metadata.state_dict_metadata[key].chunks:
            if chunk.sizes.numel():
                where = files[key, chunk.offsets]
                place = {"file": where.relative_path, "start": where.offset, "length": where.length}
                pieces.append({"offsets": list(chunk.offsets), "sizes": list(chunk.sizes), **place})
        return {_PIECES: pieces, "shape": tensor.shape, "dtype": tensor.dtype}

    return _mapped(state, is_sharded, note)


def opened(index: dict[str, Any], folder: Path) -> tuple[dict[str, Any], list[Stored]]:
    """Returns the checkpoint's dict with a `Stored` for each sharded tensor, and the list of those."""
    found: list[Stored] = []

    def stored(_: str, note: dict[str, Any]) -> Stored:
        found.append(Stored(folder, note["shape"], note["dtype"], note[_PIECES]))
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
