"""Builds objects from plain `_target_` nodes. A user's own exception passes through with its traceback.

`hydra.utils.instantiate` would not do: it resolves `${` in a value a second time, refuses callables such as
`operator.itemgetter` that stored configs may name, and drops `_args_` beside positional arguments.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from trainer.errors import UsageError, suggest

_SPECIAL = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")
Fill = Callable[[str], Any]


def locate(node: Any, key: str) -> Any:
    path = node.get("_target_") if isinstance(node, Mapping) else None
    if not isinstance(path, str) or "." not in path.strip(".") or path.startswith("."):
        raise UsageError(f"{key} needs a _target_ such as my_code.Thing, and has {path!r}.")
    found: Any = None
    parts = path.split(".")
    for depth, part in enumerate(parts):
        if found is not None and hasattr(found, part):
            found = getattr(found, part)
            continue
        module = ".".join(parts[: depth + 1])
        try:
            found = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if found is not None and module.startswith(str(error.name)):
                cause = f"{'.'.join(parts[:depth])} has no {part}.{suggest(part, dir(found))}"
            else:
                cause = f"{error}. Install it, or put your code in the working directory or on PYTHONPATH."
            raise UsageError(f"{key}._target_={path} does not import: {cause}") from None
    if not callable(found):
        raise UsageError(f"{key}._target_={path} is not a class or a function.")
    return found


def parameters(target: Any) -> Mapping[str, Parameter]:
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):  # written in C
        return {"keys": Parameter("keys", Parameter.VAR_KEYWORD)}


def required(target: Any) -> list[str]:
    named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    return [p.name for p in parameters(target).values() if p.default is p.empty and p.kind in named]


def is_curve(node: Mapping[str, Any]) -> bool:
    """Whether the schedule is a function of the step, made from the run's peak learning rate and length."""
    return "peak_lr" in parameters(locate(node, "scheduler"))


def filled(node: Mapping[str, Any], key: str, fill: Fill) -> dict[str, Any]:
    """`node` with `fill(name)` for each argument that it sets to null, or that is required and absent."""
    open_names = [name for name, value in node.items() if value is None]
    if "_args_" not in node:
        open_names += [name for name in required(locate(node, key)) if name not in node]
    return {**node, **{name: value for name in open_names if (value := fill(name)) is not None}}


def instantiate(node: Mapping[str, Any], key: str, *args: Any) -> Any:
    """Calls the node's target with `args` and the node's keys, whose own nodes are built first."""

    def build(value: Any, inner_key: str) -> Any:
        if node.get("_recursive_") is False:
            return value
        if isinstance(value, Mapping):
            if "_target_" in value:
                return instantiate(value, inner_key)
            return {name: build(item, f"{inner_key}.{name}") for name, item in value.items()}
        return [build(item, f"{inner_key}.{i}") for i, item in enumerate(value)] if isinstance(value, list) else value

    target, name = locate(node, key), node["_target_"]
    known = parameters(target)
    if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in known.values()):
        for unknown in node.keys() - {*known, *_SPECIAL}:
            raise UsageError(f"Unknown key {key}.{unknown}: {name} takes no such argument.{suggest(unknown, known)}")
    args = (*args, *build(node.get("_args_", []), key))
    keys = {argument: build(value, f"{key}.{argument}") for argument, value in node.items() if argument not in _SPECIAL}
    if node.get("_partial_"):
        return functools.partial(target, *args, **keys)
    for needed in required(target):
        if needed not in keys and needed not in list(known)[: len(args)]:
            raise UsageError(f"{key}.{needed} is missing: {name} needs it. Add it to the option's file.")
    return target(*args, **keys)


def own_method(owner: Any, name: str) -> Callable[..., Any] | None:
    """An optional method of a task or a model, unless a subclass has replaced the computation that it speaks for."""
    for kind in type(owner).__mro__:
        if vars(kind).keys() & {name, "__call__", "forward"}:
            return getattr(owner, name) if name in vars(kind) else None
    return None


def without_pretrained(node: Mapping[str, Any], for_checkpoint: bool) -> dict[str, Any]:
    """A model's node for the same architecture, which reads no pretrained weights if its target knows how."""
    change = getattr(locate(node, "model"), "without_pretrained", None)
    return {**node, **(change(node, for_checkpoint) if change else {})}
