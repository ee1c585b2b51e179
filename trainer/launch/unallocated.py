"""What a dry run does with a model that is too large to allocate: it keeps it on the meta device, and counts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from trainer.build.costs import count_flops
from trainer.build.model import instantiate_model, model_node
from trainer.config.instantiate import without_pretrained
from trainer.engine.context import MAIN, Context
from trainer.engine.learner import Learner
from trainer.engine.state import TrainState
from trainer.loading.data import Data
from trainer.optim import _roles
from trainer.optim.dtypes import DTYPES
from trainer.parallel.device import Device

_DRY_RUN_BYTES = 2**30  # of weights; a dry run allocates no more
_DRY_RUN_WINDOW = 64  # tokens. For longer ones it allocates less, as its passes would take minutes


def large_model_on_meta(state: TrainState) -> nn.Module | None:
    """None for a model that is small enough to be built and tried."""
    node = without_pretrained(model_node(state), for_checkpoint=False)
    share = min(1.0, _DRY_RUN_WINDOW / state.data.splits.sizes.get("block_size", 1))
    with contextlib.suppress(Exception), torch.device("meta"):  # the quickest way, for a model whose code allows it
        model = instantiate_model(state.config, node)
        return model if sum(p.nbytes for p in model.parameters()) > share * _DRY_RUN_BYTES else None
    with on_meta_if_large(share):
        model = instantiate_model(state.config, node)
    return model if isinstance(model, nn.Module) and any(p.is_meta for p in model.parameters()) else None


@contextlib.contextmanager
def on_meta_if_large(share: float = 1.0) -> Iterator[None]:
    """Past that share of the limit, all parameters move to the meta device, and so does each new one."""
    real: dict[int, nn.Parameter] = {}
    total = 0

    def move_to_meta(module: nn.Module, name: str, p: nn.Parameter) -> None:
        nonlocal total
        if not (p.is_meta or nn.parameter.is_lazy(p) or id(p) in real):
            real[id(p)], total = p, total + p.nbytes
        while real and total > share * _DRY_RUN_BYTES:
            p = real.popitem()[1]
            torch.utils.swap_tensors(p, nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad))

    with register_module_parameter_registration_hook(move_to_meta):
        yield


def count_activations(learner: Learner, data: Data, device: Device) -> float:
    """The bytes that a pass keeps for its backward pass, by how they grow with its samples. 0 if that fails."""

    def kept_for(samples: int) -> int:
        (batch, ids), storages = data.trial_batch(range(samples), samples, 0), {}

        def keep(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            storages[id(storage)] = storage
            return tensor.detach()

        mode = _AsOnAGpu(DTYPES[learner.device.precision])
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), device.autocast(), mode:
            learner(device.put(batch), Context(0, 1, False, MAIN, 0, ids, device))
        return sum(storage.nbytes() for storage in storages.values())

    with contextlib.suppress(Exception):
        return max(0, kept_for(4) - kept_for(2)) / 2
    return 0.0


def costs_on_meta(learner: Learner, data: Data) -> tuple[float, float]:
    """Both. Where the model's code needs real values, six FLOPs for each token and weight outside a table."""
    (batch, ids), device = data.example, Device(torch.device("meta"), "fp32", 1)
    learner.to(device.torch).eval()
    if flops := count_flops(lambda: learner(device.put(batch), Context(0, 1, False, MAIN, 0, ids, device))):
        return flops / len(ids), count_activations(learner, data, device)
    tables = _roles.embeddings(learner) - _roles.head(learner.model)
    return 6 * sum(p.numel() for p in learner.parameters() if p not in tables) * (data.tokens_per_sample or 0), 0.0


class _AsOnAGpu(TorchFunctionMode):
    """The meta device has neither autocast nor an attention kernel that keeps no scores."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.linear, F.conv2d) and args[0].is_meta:
            args = [part.to(self._dtype) if isinstance(part, Tensor) else part for part in args]
        if function is F.scaled_dot_product_attention and args[0].is_meta:
            return _FusedAttention.apply(*(part.to(self._dtype) for part in args[:3]))
        return function(*args, **kwargs or {})


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        context.save_for_backward(query, key, value, result := value.new_empty(*query.shape[:-1], value.shape[-1]))
        return result
