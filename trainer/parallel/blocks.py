"""A model's blocks: the units that are sharded, recomputed and compiled."""

import collections
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from trainer.errors import UsageError, suggest

Blocks = dict[str, nn.Module]
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(parts: Mapping[str, nn.Module], model: nn.Module, patterns: str | Sequence[str] | None) -> Blocks:
    """Returns the outermost of the `parts` that the globs name, or without globs the model's repeated blocks."""
    callable_parts = {name: part for name, part in parts.items() if name and _is_callable(part)}
    if patterns is None:
        # A task's copy of the model, such as a teacher, is laid out alike, so that their weights can be mixed.
        copies = [part for name, part in parts.items() if name.startswith("task.") and type(part) is type(model)]
        repeated = set().union(*map(_repeated, [model, *copies]))
        return _outermost(callable_parts, {name for name, part in callable_parts.items() if part in repeated})
    names = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matched := [name for name in callable_parts if fnmatchcase(name, pattern)]):
            globs = {f"{name.rpartition('.')[0]}.*" for name in callable_parts if "." in name}
            hint = suggest(pattern, globs) or f" The names begin: {', '.join(list(callable_parts)[:5])}."
            raise UsageError(f"hardware.shard_modules: {pattern} matches no module that can be called.{hint}")
        names += matched
    return _outermost(callable_parts, set(names))


def blocks_to_compile(parts: Mapping[str, nn.Module], model: nn.Module, patterns: str | Sequence[str] | None) -> Blocks:
    """Single layers have nothing to fuse. So a model without repeated blocks has its one block compiled, or is one."""
    blocks = find_blocks(parts, model, patterns)
    if patterns is None and not any(map(_is_composite, blocks.values())):
        listed = {part for owner in model.modules() if isinstance(owner, nn.ModuleList) for part in owner}
        called = {name for name, part in parts.items() if part in listed and _is_composite(part) and _is_callable(part)}
        blocks = _outermost(dict(parts), called) or {"the model": model}
    return blocks


def _is_callable(part: nn.Module) -> bool:
    return type(part).forward is not nn.Module.forward


def _is_composite(part: nn.Module) -> bool:
    """Whether it has matrices, and all of them in its layers."""
    return any(p.ndim > 1 for p in part.parameters()) and not any(p.ndim > 1 for p in part.parameters(recurse=False))


def _repeated(model: nn.Module) -> set[nn.Module]:
    """The entries of lists whose class comes more than once. Single layers count only in a model with nothing else."""
    listed = {part for owner in model.modules() if isinstance(owner, _CONTAINERS) for part in owner.children()}
    listed = {part for part in listed if any(p.ndim > 1 for p in part.parameters())}
    kinds = collections.Counter(map(type, listed))
    repeated = {part for part in listed if kinds[type(part)] > 1}
    composite = set(filter(_is_composite, repeated))
    # A stage, which only lists further blocks, gives way to them.
    stages = {part for part in composite if isinstance(part, _CONTAINERS) and composite & {*part.modules()} - {part}}
    return composite - stages or repeated


def _outermost(parts: Blocks, names: set[str]) -> Blocks:
    def is_inside_another(name: str) -> bool:
        return any(name[:end] in names for end, letter in enumerate(name) if letter == ".")

    return {name: part for name, part in parts.items() if name in names and not is_inside_another(name)}


def describe_blocks(blocks: Blocks) -> str:
    first, last = next(iter(blocks)), next(reversed(blocks))
    return first if len(blocks) == 1 else f"{len(blocks)} blocks ({first} to {last})"
