"""Learning rates as a tensor on the GPU, where a CUDA graph can read each update's own."""

import contextlib
from collections.abc import Iterator

import torch
from torch.optim import Optimizer


class DeviceRates:
    """The optimizer's groups hold the tensor only during a step, so schedulers and checkpoints see plain numbers.

    Updates without a graph use it too, since a tensor rounds otherwise than a number does.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._rates = torch.zeros(len(optimizer.param_groups), device=device)
        self._of_groups = self._rates.unbind()

    def upload(self) -> None:
        rates = [float(group["lr"]) for group in self._optimizer.param_groups]
        self._rates.copy_(torch.tensor(rates, device="cpu").pin_memory(), non_blocking=True)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        if not torch.cuda.is_current_stream_capturing():  # a graph is given each update's before it is replayed
            self.upload()
        groups = self._optimizer.param_groups
        numbers = [group["lr"] for group in groups]
        for group, rate in zip(groups, self._of_groups, strict=True):
            group["lr"] = rate
        try:
            yield
        finally:
            for group, number in zip(groups, numbers, strict=True):
                group["lr"] = number
