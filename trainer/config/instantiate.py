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


def takes_any_keyword(target: Any) -> bool:
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters(target).values())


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
    """Calls the node's target with `args` and the node's keys, as plain Python values."""
    import hydra.utils  # here, as the report uses this module and needs no Hydra
    from hydra.errors import InstantiationException

    try:
        return hydra.utils.instantiate(_checked(node, key, len(args)), *args, _convert_="all")
    except InstantiationException as error:
        if not isinstance(cause := error.__cause__, Exception):
            raise UsageError(f"{key}: {' '.join(str(error).split())}") from None
    raise cause  # out here, so that the traceback shows it alone


def bind(node: Mapping[str, Any], key: str) -> functools.partial[Any]:
    """Returns the node's target with the node's keys filled in."""
    bound = instantiate({**node, "_partial_": True}, key)
    return functools.partial(bound.func, *bound.args, **bound.keywords)  # Hydra's own kind checks every call


def _checked(value: Any, key: str, positional: int = 0) -> Any:
    """Refuses an unknown or a missing argument by its key. Returns `value` as Hydra is to be given it."""
    if isinstance(value, str) and ("${" in value or value == "???"):  # resolved already: Hydra must not do so again
        return {"_target_": "builtins.str", "_args_": [value.encode(), "utf-8"]}
    if isinstance(value, list):
        return [_checked(item, f"{key}.{index}") for index, item in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    if "_target_" in value:
        _check_arguments(value, key, positional + len(value.get("_args_", ())))
    keys = {name: item for name, item in value.items() if name != "_convert_"}
    return keys if keys.get("_recursive_") is False else {n: _checked(item, f"{key}.{n}") for n, item in keys.items()}


def _check_arguments(node: Mapping[str, Any], key: str, positional: int) -> None:
    target, name = locate(node, key), node["_target_"]
    known = parameters(target)
    if not takes_any_keyword(target):
        for unknown in node.keys() - {*known, *_SPECIAL}:
            raise UsageError(f"Unknown key {key}.{unknown}: {name} takes no such argument.{suggest(unknown, known)}")
    for needed in () if node.get("_partial_") else required(target):
        if needed not in node and needed not in list(known)[:positional]:
            raise UsageError(f"{key}.{needed} is missing: {name} needs it. Add it to the option's file.")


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
