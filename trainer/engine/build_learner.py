"""Builds the model and the task, and puts them on this rank's device: whole, sharded, or in outline for a dry run."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trainer.config.instantiate import instantiate, is_ours, locate, required
from trainer.config.plan import shard_size
from trainer.config.schema import Config
from trainer.data.seeding import seed_all
from trainer.engine.data import DATA_SIZES, Data
from trainer.engine.ema import Ema
from trainer.engine.learner import Learner
from trainer.engine.probe import Probe, is_lazy, misfit, probe
from trainer.engine.recompute import recompute
from trainer.engine.twin import Twin
from trainer.errors import UsageError
from trainer.hardware.allocator import save_memory
from trainer.hardware.blocks import Blocks, find_blocks
from trainer.hardware.device import Device
from trainer.hardware.ranks import Ranks
from trainer.models.hf import check_tokenizer
from trainer.models.untrained import outline_of

_DRY_RUN_BYTES = 2**30  # of weights; a dry run allocates no more
_LARGE_BYTES = 2**26  # of weights, from which a sharded run values host memory over speed
_BUILT_BY_ROWS = ("GPT", "hf_causal_lm")


@dataclass(frozen=True)
class Placed:
    learner: Learner
    probe: Probe | None  # None for an outline, which has shapes but no weights
    twin: Callable[[nn.Module, Ema], Twin] = Twin  # makes `run.ema_model`


def build_learner(
    config: Config, given: nn.Module | None, data: Data, ranks: Ranks, device: Device, notes: list[str]
) -> Placed:
    shards, hardware = shard_size(config, ranks.size), config.hardware
    task_node = data.with_sizes(config.task, "task")
    with ranks.first_goes_first():
        if given is None:
            check_tokenizer(config.model, data.splits.inference.get("tokenizer"))
            model, has_own_rows = _new_model(config, ranks.rank % shards, shards, notes)
        else:
            seed_all(config.seed)
            model, has_own_rows = getattr(given, "_orig_mod", given), False
        task = _task(task_node)
    learner = Learner(model, task, device, ranks, hardware.sync_batchnorm and ranks.size > 1)
    blocks = _blocks(config, learner) if shards > 1 or hardware.recompute else {}
    size = sum(p.nbytes for p in learner.parameters() if not nn.parameter.is_lazy(p))
    save_memory(hardware.recompute or (shards > 1 and size > _LARGE_BYTES))
    if hardware.recompute:
        recompute(blocks.values())
        notes.append(f"the activations of {_listed(blocks)} are recomputed")

    if config.dry_run and given is None and any(p.is_meta for p in learner.parameters()):
        notes.append("the model is too large for a dry run to allocate, so it has not been tried on a batch")
        return Placed(learner, None)
    seen = None
    if shards == 1 or any(map(is_lazy, learner.modules())):  # a lazy layer has no shape to shard yet
        learner.move_to_device()
        seen = probe(config, learner, data)
    twin = _shard(config, learner, blocks, shards, has_own_rows, notes) if shards > 1 else Twin
    return Placed(learner, seen or probe(config, learner, data), twin)


def _new_model(config: Config, index: int, shards: int, notes: list[str]) -> tuple[nn.Module, bool]:
    """Returns the model, and whether it has only this rank's rows."""
    if config.dry_run and config.resume is None and config.train.init_from is None:
        untrained = outline_of(config.model) if is_ours(config.model) else config.model
        with _outline_if_large():
            model = _model(config, untrained)
        if untrained == config.model or any(p.is_meta for p in model.parameters()):
            return model, False
        del model  # before the real one is built
    if shards > 1 and is_ours(config.model) and config.model["_target_"].rpartition(".")[2] in _BUILT_BY_ROWS:
        from trainer.hardware.sharding.rows import OwnRows

        with (rows := OwnRows(index, shards)).building():
            model = _model(config, config.model)
        if not rows.is_spoiled:
            return model, True
        notes.append("this model reads its weights while it is built, so each rank builds all of it in host memory")
    return _model(config, config.model), False


@contextlib.contextmanager
def _outline_if_large() -> Iterator[None]:
    """Past the limit, each new parameter keeps only its shape."""
    sizes: dict[int, int] = {}

    def hollow_out(module: nn.Module, name: str, p: nn.Parameter) -> None:
        if not (p.is_meta or nn.parameter.is_lazy(p)):
            sizes[id(p)] = p.nbytes
            if sum(sizes.values()) > _DRY_RUN_BYTES:
                torch.utils.swap_tensors(p, nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad))

    with register_module_parameter_registration_hook(hollow_out):
        yield


def _model(config: Config, node: Mapping[str, Any]) -> nn.Module:
    for name in required(locate(node, "model")) if is_ours(node) else ():
        if name in DATA_SIZES and node.get(name) is None:
            raise misfit(config, f"it needs model.{name}, which this data does not give")
    seed_all(config.seed)  # as torch.manual_seed(seed) would, just before the model is made
    try:
        return instantiate(node, "model")
    except (ValueError, TypeError) as error:
        if not is_ours(node):
            raise
        raise UsageError(f"model={config.choices['model']}: {error}") from None


def _task(node: Mapping[str, Any]) -> Any:
    """A function of (model, batch) or (model, batch, context) is the task. Any other target makes one."""
    target = locate(node, "task")
    is_the_task = not isinstance(target, type) and sum(name not in node for name in required(target)) in (2, 3)
    task = instantiate({"_partial_": is_the_task, **node}, "task")
    if not callable(task):
        raise UsageError(f"task._target_={node['_target_']} must give something callable as task(model, batch).")
    return task


def _blocks(config: Config, learner: Learner) -> Blocks:
    blocks = find_blocks(dict(learner.named_parts()), learner.model, config.hardware.shard_modules)
    if config.hardware.recompute and not blocks:
        raise UsageError(
            "hardware.recompute finds no repeated blocks in the model. Name some in hardware.shard_modules."
        )
    return blocks


def _shard(
    config: Config, learner: Learner, blocks: Blocks, shards: int, has_own_rows: bool, notes: list[str]
) -> Callable[[nn.Module, Ema], Twin]:
    from trainer.engine.sharded_twin import ShardedTwin, outline
    from trainer.hardware.sharding.layout import ShardedLayout

    twin_of = outline(learner.model) if config.hooks and config.train.ema_decay is not None else {}
    # A task that is no module has these as plain attributes, which FSDP could not exchange.
    kept_whole = [] if learner.task is learner.task_module else learner.task_module.parameters(recurse=False)
    ranks, device = learner.layout.ranks, learner.device.torch
    layout = ShardedLayout(learner, blocks, kept_whole, config.hardware, ranks, shards, device, has_own_rows)
    learner.layout = layout
    if config.train.batch_size == "auto" and not hasattr(layout.root, "reset_iter_state"):
        raise UsageError(
            f"torch {torch.__version__} cannot take up a sharded update again after running out of memory. "
            "Upgrade it to 2.14, or give train.batch_size a number."
        )
    if layout.blocks:
        notes.append(f"sharded over {shards} ranks, and gathered one at a time: {_listed(layout.blocks)}")
    else:
        notes.append("the model is sharded, but gathered whole for each pass. Name its parts in hardware.shard_modules")
    return functools.partial(ShardedTwin, twin_of=twin_of, layout=layout)


def _listed(blocks: Blocks) -> str:
    first, last = next(iter(blocks)), next(reversed(blocks))
    return first if len(blocks) == 1 else f"{len(blocks)} blocks ({first} to {last})"
