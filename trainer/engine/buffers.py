"""The buffers that a module saves, such as BatchNorm's statistics."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


class Buffers:
    """Finds buffers by their place, since a forward pass may put a new tensor there, even of another shape."""

    def __init__(self, root: nn.Module) -> None:
        # torch has no public way to list a buffer that is still None, or to ask whether one is saved.
        self._places = [
            (module, name)
            for module in root.modules()
            for name, _ in module._buffers.items()
            if name not in module._non_persistent_buffers_set
        ]

    def read(self) -> list[Tensor | None]:
        return [getattr(module, name) for module, name in self._places]

    def write(self, values: Sequence[Tensor | None]) -> None:
        for (module, name), value in zip(self._places, values, strict=True):
            setattr(module, name, value)

    def tensors(self) -> list[Tensor]:
        return [buffer for buffer in self.read() if buffer is not None]

    def remember(self) -> Callable[[], None]:
        """Returns a function that puts the buffers back as they are now."""
        buffers = self.read()
        tensors = [buffer for buffer in buffers if buffer is not None]
        copies = torch._foreach_add(tensors, False) if tensors else ()  # adding False keeps every dtype

        def put_back() -> None:
            self.write(buffers)
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.data = copy

        return put_back
