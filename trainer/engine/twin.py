"""`run.ema_model` of a sharded run."""

import torch
from torch import Tensor, nn

from trainer.engine.buffers import Buffers
from trainer.engine.ema import Ema, copy_with
from trainer.hardware.sharding.layout import Place, ShardedLayout, parameter_places
from trainer.optim.shards import is_sharded


class ShardedTwin:
    """A second model without weights. Each of its blocks gathers the averaged ones for as long as it runs.

    It is made before the model is sharded, as torch cannot copy a sharded module, and then `attach`ed.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._twin = copy_with(model, lambda p: torch.empty_like(p, device="meta"), lambda buffer: buffer)
        self._twin_of = dict(zip(model.modules(), self._twin.modules(), strict=True))

    def attach(self, layout: ShardedLayout, ema: Ema) -> None:
        self._ema, rest = ema, dict(parameter_places(self._model))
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

    def get(self) -> nn.Module:
        """Returns the twin with the present averages. It can be called until `release`."""
        self._ask_for_rest()
        Buffers(self._twin).write(self._ema.averaged_buffers(Buffers(self._model).read()))
        return self._twin

    def release(self) -> None:
        self._release(self._rest)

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
