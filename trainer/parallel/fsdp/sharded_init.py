"""Builds a model of which this rank holds only its own rows, with the values that one process would give them."""

import contextlib
import mmap
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from hydra.core.utils import env_override
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trainer.optim.shards import row_bounds
from trainer.parallel.allocator import release_gaps
from trainer.torch_internals import DispatchMode

# They work element by element, so the rows that are missing do not matter to those that are kept.
_INITIALISERS = {"normal_", "uniform_", "fill_", "zero_", "copy_", "mul_", "div_", "add_", "erfinv_", "clamp_"}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class ShardedInit(DispatchMode):
    """Moves each new matrix to memory that takes up no room until it is written to, and writes only this rank's rows.

    An initialiser still runs on a whole matrix, one at a time, so that it draws the same random numbers.
    If the model's code reads a matrix, `was_read` is set, and the model has to be built whole.
    """

    def __init__(self, index: int, shards: int) -> None:
        super().__init__()
        self._index, self._shards = index, shards
        self._matrices: dict[int, Tensor] = {}  # by the address of their memory
        self.was_read = False

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        # transformers would otherwise read all weights at once, in threads.
        with (
            self,
            env_override({"HF_DEACTIVATE_ASYNC_LOAD": "1"}),
            register_module_parameter_registration_hook(self._thin_out),
        ):
            yield
        self._matrices.clear()

    def _thin_out(self, module: nn.Module, name: str, p: Tensor) -> None:
        if p.is_cpu and p.ndim > 1 and p.numel() and p.dtype in _DTYPES and self._matrix_of(p) is None:
            untouched = mmap.mmap(-1, p.nbytes, flags=mmap.MAP_PRIVATE)
            matrix = torch.frombuffer(untouched, dtype=p.dtype).view(p.shape)
            self._own(matrix).copy_(self._own(p.data))
            p.data = self._matrices[matrix.data_ptr()] = matrix
            release_gaps()  # glibc may not reuse what this has freed, and would come to hold the whole model

    def _own(self, matrix: Tensor) -> Tensor:
        return matrix[slice(*row_bounds(len(matrix), self._shards)[self._index : self._index + 2])]

    def _matrix_of(self, value: Any) -> Tensor | None:
        is_dense = isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided
        return self._matrices.get(value.untyped_storage().data_ptr()) if is_dense else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        values = [item for arg in (*args, *kwargs.values()) for item in (arg if isinstance(arg, list) else [arg])]
        thinned = [value for value in values if self._matrix_of(value) is not None]
        if len(thinned) == 1 and thinned[0] is args[0] and name in _INITIALISERS:
            target, matrix = args[0], self._matrices[args[0].untyped_storage().data_ptr()]
            whole = torch.zeros_like(matrix)
            self._own(whole).copy_(self._own(matrix))
            op(whole.as_strided(target.shape, target.stride(), target.storage_offset()), *args[1:], **kwargs)
            self._own(matrix).copy_(self._own(whole))
            return target
        if len(thinned) == 1 and name == "_to_copy" and self._matrix_of(args[0]).shape == args[0].shape:  # type: ignore[union-attr]
            converted = op(*args, **kwargs)  # as peft does to an adapter: it has the same rows
            self._matrices[converted.untyped_storage().data_ptr()] = converted
            return converted
        self.was_read |= bool(thinned) and not (op.is_view or name.endswith("_like"))
        return op(*args, **kwargs)


def complete_rows(matrix: Tensor, shards: dist.ProcessGroup) -> Tensor:
    """The whole of a matrix of which each of these ranks has built its own rows."""
    own, whole = slice(*row_bounds(len(matrix), shards.size())[shards.rank() :][:2]), torch.zeros_like(matrix)
    whole[own] = matrix[own]
    dist.all_reduce(whole, group=shards)
    return whole
