"""torch gives `shard.norm().item()` for one rank's rows alone, in silence. Here it is an error."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch.distributed.tensor import DTensor

from trainer.errors import UsageError

_READS = ("item", "tolist", "__float__", "__int__", "__bool__")


@contextlib.contextmanager
def refusing_partial_numbers() -> Iterator[None]:
    """Patches the class, since a torch function mode would slow down every call on whole tensors too."""
    with mock.patch.multiple(DTensor, **{name: _if_whole(name) for name in _READS}):  # type: ignore[call-overload]
        yield


def _if_whole(name: str) -> Callable[[DTensor], Any]:
    def read(tensor: DTensor) -> Any:
        if not all(placement.is_replicate() for placement in tensor.placements):
            raise UsageError(
                "A number is read from a sharded weight, and would be that of one rank's rows alone. "
                "Take the weight's full_tensor() first, on every rank."
            )
        return getattr(tensor.to_local(), name)()

    return read
