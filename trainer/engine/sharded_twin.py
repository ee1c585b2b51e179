"""`run.ema_model` of a sharded run."""

import torch
from torch import Tensor, nn

from trainer.engine.buffers import Buffers
from trainer.engine.ema import Ema
from trainer.engine.twin import Twin, copy_with
from trainer.hardware.sharding.layout import Place, ShardedLayout, parameter_places
from trainer.optim.shards import is_sharded

Outline = dict[nn.Module, nn.Module]  # for each module of a model, its copy without weights


def outline(model: nn.Module) -> Outline:
    """Call it before the model is sharded, as torch cannot copy a sharded module."""
    twin = copy_with(model, lambda p: torch.empty_like(p, device="meta"), lambda buffer: buffer)
    return dict(zip(model.modules(), twin.modules(), strict=True))


class ShardedTwin(Twin):
    """A second model without weights. Each of its blocks gathers the averaged ones for as long as it runs."""

    def __init__(self, model: nn.Module, ema: Ema, twin_of: Outline, layout: ShardedLayout) -> None:
        super().__init__(model, ema)
        self._twin_of, rest = twin_of, dict(parameter_places(model))
        for block in self._twin_of.keys() & layout.blocks.values():
            for place, _ in parameter_places(block):
                del rest[place]
        for block in filter(self._twin_of.__contains__, layout.blocks.values()):
            places = dict(parameter_places(block))
            ask = layout.lockstep.service(lambda is_wanted, places=places: self._gather(places, is_wanted))  # type: ignore[misc]
            self._twin_of[block].register_forward_pre_hook(lambda *_, ask=ask: ask())
            self._twin_of[block].register_forward_hook(lambda *_, places=places: self._release(places))
        self._rest = rest
        self._ask_for_rest = layout.lockstep.service(lambda is_wanted: self._gather(rest, is_wanted))

    def lend(self) -> nn.Module:
        self._ask_for_rest()
        twin = self._twin_of[self._model]
        Buffers(twin).write(self._ema.averaged_buffers(Buffers(self._model).read()))
        return twin

    def take_back(self) -> bool:
        self._release(self._rest)
        return True

    def _gather(self, places: dict[Place, Tensor], is_wanted: bool) -> None:
        whole = {}
        for p in dict.fromkeys(places.values()):
            average = self._ema.average_of(p).detach()
            whole[p] = nn.Parameter((average.full_tensor() if is_sharded(p) else average).to(p.dtype), False)  # type: ignore[attr-defined]
        if is_wanted:
            for (module, name), p in places.items():
                setattr(self._twin_of[module], name, whole[p])

    def _release(self, places: dict[Place, Tensor]) -> None:
        for (module, name), p in places.items():
            setattr(self._twin_of[module], name, nn.Parameter(torch.empty(p.shape, device="meta"), False))
