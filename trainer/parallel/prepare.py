"""Everything that a run does to a model, in the order in which it must be done."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from trainer.errors import UsageError
from trainer.parallel.allocator import save_memory
from trainer.parallel.blocks import blocks_to_compile, describe_blocks, find_blocks
from trainer.parallel.buffers import Buffers
from trainer.parallel.compiling import Compiler, make_compilable
from trainer.parallel.float8 import train_in_float8
from trainer.parallel.recompute import recompute
from trainer.parallel.strategy import Strategy
from trainer.parallel.workarounds import mend_average_pools


def prepare(
    root: nn.Module,
    model: nn.Module,
    parts: Mapping[str, nn.Module],
    strategy: Strategy,
    keep_replicated: Iterable[Tensor],
    needs_ema_model: bool,
    trial_passes: Iterable[Callable[[], Any]],
) -> Compiler:
    """Transforms `root`, which holds the `model` and the task, and puts it on the device.

    `parts` has their modules by name, and `trial_passes` call it as the run will. The compiler is still off.
    """
    hardware = strategy.hardware
    needs_blocks = strategy.uses_blocks or hardware.recompute
    blocks = find_blocks(parts, model, hardware.shard_modules) if needs_blocks else {}
    may_compile = strategy.is_on_cuda if hardware.compile == "auto" else hardware.compile
    to_compile = blocks_to_compile(parts, model, hardware.shard_modules) if may_compile else {}

    if hardware.float8:
        in_float8 = blocks_to_compile(parts, model, hardware.shard_modules).values()
        strategy.notes.append(train_in_float8(in_float8, strategy.device.torch))

    # The compiler cannot follow how a recomputed block's buffers are rewound, so such a block is compiled first.
    compiled_first = [block for block in to_compile.values() if hardware.recompute and Buffers(block).read()]
    for block in compiled_first:
        make_compilable(block)

    save_memory(hardware.recompute)
    if hardware.recompute:
        if not blocks:
            raise UsageError(
                "hardware.recompute finds no repeated blocks in the model. Name some in hardware.shard_modules."
            )
        recompute(blocks.values())
        strategy.notes.append(f"the activations of {describe_blocks(blocks)} are recomputed")

    for block in to_compile.values():
        mend_average_pools(block)
        if block not in compiled_first:
            make_compilable(block)

    strategy.distribute(root, blocks, keep_replicated, model if needs_ema_model else None, trial_passes)
    return Compiler(to_compile)
