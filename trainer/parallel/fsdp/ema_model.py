"""`run.ema_model` of a sharded run."""

import functools

import torch
from torch import Tensor, nn

from trainer.parallel.blocks import Blocks
from trainer.parallel.buffers import Buffers
from trainer.parallel.ema_model import Averages, EmaModel, copy_with
from trainer.parallel.fsdp.requests import Requests
from trainer.parallel.fsdp.units import Slot, parameter_slots, whole_parameters

MetaCopies = dict[nn.Module, nn.Module]  # for each module of a model, its copy on the meta device


def meta_copies(model: nn.Module) -> MetaCopies:
    """Call it before the model is sharded, as torch cannot copy a sharded module."""
    meta_model = copy_with(model, lambda p: torch.empty_like(p, device="meta"), lambda buffer: buffer)
    return dict(zip(model.modules(), meta_model.modules(), strict=True))


class ShardedEmaModel(EmaModel):
    """A second model on the meta device. Each of its blocks all-gathers the averaged weights for as long as it runs."""

    def __init__(self, model: nn.Module, ema: Averages, copies: MetaCopies, blocks: Blocks, requests: Requests) -> None:
        super().__init__(model, ema)
        self._copies = copies
        self._outside_blocks = dict(parameter_slots(model))
        for block in filter(copies.__contains__, blocks.values()):
            slots = dict(parameter_slots(block))
            self._outside_blocks = {slot: p for slot, p in self._outside_blocks.items() if slot not in slots}
            ask = requests.offer(functools.partial(self._gather, slots))
            copies[block].register_forward_pre_hook(lambda *_, ask=ask: ask())
            copies[block].register_forward_hook(lambda *_, slots=slots: self._free(slots))
        self._ask_for_rest = requests.offer(functools.partial(self._gather, self._outside_blocks))

    def acquire(self) -> nn.Module:
        self._ask_for_rest()
        ema_model = self._copies[self._model]
        Buffers(ema_model).write(self._ema.averaged_buffers(Buffers(self._model).read()))
        return ema_model

    def release(self) -> bool:
        self._free(self._outside_blocks)
        return True

    def _gather(self, slots: dict[Slot, Tensor], is_wanted_here: bool) -> None:
        whole = whole_parameters(slots, self._ema.average_of)
        for (module, name), p in whole.items() if is_wanted_here else ():
            setattr(self._copies[module], name, p)

    def _free(self, slots: dict[Slot, Tensor]) -> None:
        for (module, name), p in slots.items():
            setattr(self._copies[module], name, nn.Parameter(torch.empty(p.shape, device="meta"), False))
