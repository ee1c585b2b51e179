"""The buffers that a module saves, such as BatchNorm's statistics."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from trainer.torch_internals import persistent_buffer_names


class Buffers:
    """Finds buffers by module and name, since a forward pass may put a new tensor there, even of another shape."""

    def __init__(self, root: nn.Module) -> None:
        self._slots = [(module, name) for module in root.modules() for name in persistent_buffer_names(module)]

    def read(self) -> list[Tensor | None]:
        return [getattr(module, name) for module, name in self._slots]

    def write(self, values: Sequence[Tensor | None]) -> None:
        for (module, name), value in zip(self._slots, values, strict=True):
            setattr(module, name, value)

    def tensors(self) -> list[Tensor]:
        return [buffer for buffer in self.read() if buffer is not None]

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that puts the buffers back as they are now."""
        buffers = self.read()
        tensors = [buffer for buffer in buffers if buffer is not None]
        copies = torch._foreach_add(tensors, False) if tensors else ()  # adding False keeps every dtype

        def restore() -> None:
            self.write(buffers)
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.data = copy

        return restore
