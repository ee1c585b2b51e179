"""Builds a model from its config. A dry run keeps a large one on the meta device."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trainer.build.carry import base_sizes
from trainer.build.preflight import misfit
from trainer.config.instantiate import instantiate, locate, parameters, required, without_pretrained
from trainer.config.schema import Config
from trainer.errors import UsageError, passed_through_users_code
from trainer.loading.data import DATA_SIZES, Data
from trainer.loading.seeding import seed_all
from trainer.optim.dtypes import DTYPES
from trainer.parallel.strategy import Strategy

_DRY_RUN_BYTES = 2**30  # of weights; a dry run allocates no more
_DRY_RUN_WINDOW = 64  # tokens. For longer ones it allocates less, as its passes would take minutes


def is_on_meta(module: nn.Module) -> bool:
    return any(p.is_meta for p in module.parameters())


def build_model(config: Config, data: Data, strategy: Strategy, is_needed_whole: bool) -> nn.Module:
    target = locate(config.model, "model")
    for name in required(target):
        if name in DATA_SIZES and config.model.get(name) is None and "_args_" not in config.model:
            raise misfit(config, f"it needs model.{name}, which this data does not give")
    if hasattr(target, "check_data"):
        target.check_data(config.model, data.splits.inference)
    # No part of the config, since a run may move to hardware of another precision.
    whole = config.model | (
        {"frozen_dtype": DTYPES[strategy.device.precision]} if "frozen_dtype" in parameters(target) else {}
    )
    if (base := base_sizes(config)) and base.model and "tuned_at" in parameters(target):
        whole["tuned_at"] = base.model
    if config.dry_run:
        node = without_pretrained(whole, for_checkpoint=False)
        share = min(1.0, _DRY_RUN_WINDOW / data.splits.sizes.get("block_size", 1))
        with contextlib.suppress(Exception), torch.device("meta"):  # the quickest way, for a model whose code allows it
            model = instantiate_model(config, node)
            if sum(p.nbytes for p in model.parameters()) > share * _DRY_RUN_BYTES:
                return model
        with on_meta_if_large(share):
            model = instantiate_model(config, node)
        if not isinstance(model, nn.Module) or is_on_meta(model) or node == whole:
            return model
        del model  # before the real one is built
    build = functools.partial(instantiate_model, config, whole)
    return strategy.build_model(build, getattr(target, "supports_sharded_init", False) and not is_needed_whole)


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


def instantiate_model(config: Config, node: Mapping[str, Any]) -> nn.Module:
    seed_all(config.seed)  # as torch.manual_seed(seed) would, just before the model is made
    try:
        return instantiate(node, "model")
    except (ValueError, TypeError) as error:
        if passed_through_users_code(error):
            raise
        raise UsageError(f"model={config.choices['model']}: {error}") from None
