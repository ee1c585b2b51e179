"""Builds the model and the task, and hands them to the strategy. A dry run keeps a large model on the meta device."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trainer.build.preflight import Preflight, is_lazy, misfit, run_preflight
from trainer.build.pretrained import frozen_task_parts
from trainer.build.recompute import recompute
from trainer.build.task import build_task, takes_model
from trainer.config.instantiate import instantiate, locate, parameters, required, without_pretrained
from trainer.config.schema import Config
from trainer.engine.frozen_parts import FrozenParts
from trainer.engine.learner import Learner
from trainer.errors import UsageError, passed_through_users_code
from trainer.loading.data import DATA_SIZES, Data
from trainer.loading.seeding import seed_all
from trainer.optim.dtypes import DTYPES
from trainer.parallel.allocator import save_memory
from trainer.parallel.blocks import Blocks, describe_blocks, find_blocks
from trainer.parallel.strategy import Strategy
from trainer.plan.run import synchronises_batchnorm

_DRY_RUN_BYTES = 2**30  # of weights; a dry run allocates no more


def build_learner(
    config: Config, given: Mapping[str, Any], data: Data, strategy: Strategy, notes: list[str]
) -> tuple[Learner, Preflight, FrozenParts]:
    hardware, ranks = config.hardware, strategy.ranks
    task_node = {} if "task" in given else data.with_sizes(config.task, "task")
    with ranks.rank_zero_first():
        seed_all(config.seed)
        model = given["model"] if "model" in given else _new_model(config, data, strategy, takes_model(task_node))
        task = given["task"] if "task" in given else build_task(task_node, model)
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model is a {type(model).__name__}; it must be a torch.nn.Module.")
    learner = Learner(model, task, strategy.device, synchronises_batchnorm(config) and ranks.world_size > 1)
    for name, module in learner.named_parts():
        if getattr(module, "sparse", False) is True:
            raise UsageError(f"{name} has sparse gradients, which cannot be clipped or summed. Use sparse=False.")
    blocks = _blocks(config, learner) if strategy.uses_blocks or hardware.recompute else {}
    save_memory(hardware.recompute)
    if hardware.recompute:
        recompute(blocks.values())
        notes.append(f"the activations of {describe_blocks(blocks)} are recomputed")
    if config.train.batch_size == "auto":
        strategy.check_can_retry()

    if config.dry_run and "model" not in given and is_on_meta(learner):
        notes.append("the model is too large for a dry run to allocate, so it has not been tried on a batch")
        return learner, Preflight(), FrozenParts(learner.task_module, {}, strategy)
    preflight = None
    if any(map(is_lazy, learner.modules())):  # its parameters have no shape to distribute before a first pass
        learner.to(strategy.device.torch).rebind_task_buffers()
        preflight = run_preflight(config, learner, data, contextlib.nullcontext())
    fingerprints = ranks.broadcast(frozen_task_parts(config, learner) if ranks.rank == 0 else None)
    needs_ema_model = config.hooks and config.train.ema_decay is not None
    strategy.distribute(learner, blocks, learner.unregistered_parameters(), model if needs_ema_model else None)
    learner.rebind_task_buffers()
    frozen_parts = FrozenParts(learner.task_module, fingerprints, strategy)
    return learner, preflight or run_preflight(config, learner, data, strategy.inference()), frozen_parts


def is_on_meta(module: nn.Module) -> bool:
    return any(p.is_meta for p in module.parameters())


def _new_model(config: Config, data: Data, strategy: Strategy, is_needed_whole: bool) -> nn.Module:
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
    if config.dry_run and config.resume is None and config.train.init_from is None:
        node = without_pretrained(whole, for_checkpoint=False)
        with _on_meta_if_large():
            model = _instantiate_model(config, node)
        if not isinstance(model, nn.Module) or is_on_meta(model) or node == whole:
            return model
        del model  # before the real one is built
    build = functools.partial(_instantiate_model, config, whole)
    return strategy.build_model(build, getattr(target, "supports_sharded_init", False) and not is_needed_whole)


@contextlib.contextmanager
def _on_meta_if_large() -> Iterator[None]:
    """Past the limit, each new parameter moves to the meta device."""
    sizes: dict[int, int] = {}

    def move_to_meta(module: nn.Module, name: str, p: nn.Parameter) -> None:
        if not (p.is_meta or nn.parameter.is_lazy(p)):
            sizes[id(p)] = p.nbytes
            if sum(sizes.values()) > _DRY_RUN_BYTES:
                torch.utils.swap_tensors(p, nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad))

    with register_module_parameter_registration_hook(move_to_meta):
        yield


def _instantiate_model(config: Config, node: Mapping[str, Any]) -> nn.Module:
    seed_all(config.seed)  # as torch.manual_seed(seed) would, just before the model is made
    try:
        return instantiate(node, "model")
    except (ValueError, TypeError) as error:
        if passed_through_users_code(error):
            raise
        raise UsageError(f"model={config.choices['model']}: {error}") from None


def _blocks(config: Config, learner: Learner) -> Blocks:
    blocks = find_blocks(dict(learner.named_parts()), learner.model, config.hardware.shard_modules)
    if config.hardware.recompute and not blocks:
        raise UsageError(
            "hardware.recompute finds no repeated blocks in the model. Name some in hardware.shard_modules."
        )
    return blocks
