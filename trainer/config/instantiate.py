"""Builds objects from plain `_target_` nodes. A user's own exception passes through with its traceback."""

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


def is_ours(node: Mapping[str, Any]) -> bool:
    return str(node.get("_target_")).startswith("trainer.")


def is_curve(node: Mapping[str, Any]) -> bool:
    """Ours, and a user's like them, are functions of the run's peak rate and length."""
    return "peak_lr" in parameters(locate(node, "scheduler"))


def filled(node: Mapping[str, Any], key: str, fill: Fill) -> dict[str, Any]:
    """`node` with `fill(name)` for each argument that it sets to null, or that is required and absent."""
    open_names = [name for name, value in node.items() if value is None]
    if "_args_" not in node:
        open_names += [name for name in required(locate(node, key)) if name not in node]
    return {**node, **{name: value for name in open_names if (value := fill(name)) is not None}}


def instantiate(node: Mapping[str, Any], key: str, *args: Any, nested: Callable[[Any, str], Any] | None = None) -> Any:
    """Calls the node's target with `args` and the node's keys. `nested` builds the nodes inside it."""
    target = locate(node, key)

    def build(value: Any, place: str) -> Any:
        if node.get("_recursive_") is False:
            return value
        if isinstance(value, Mapping):
            if "_target_" in value:
                return (nested or instantiate)(value, place)
            return {name: build(item, f"{place}.{name}") for name, item in value.items()}
        return [build(item, f"{place}.{i}") for i, item in enumerate(value)] if isinstance(value, list) else value

    args = (*args, *build(node.get("_args_", []), key))
    keys = {name: build(value, f"{key}.{name}") for name, value in node.items() if name not in _SPECIAL}
    known = parameters(target)
    if not any(p.kind is Parameter.VAR_KEYWORD for p in known.values()):
        for name in keys.keys() - known.keys():
            raise UsageError(
                f"Unknown key {key}.{name}: {node['_target_']} takes no such argument.{suggest(name, known)}"
            )
    if node.get("_partial_"):
        return functools.partial(target, *args, **keys)
    for name in required(target):
        if name not in keys and name not in list(known)[: len(args)]:
            raise UsageError(f"{key}.{name} is missing: {node['_target_']} needs it. Add it to the option's file.")
    return target(*args, **keys)
