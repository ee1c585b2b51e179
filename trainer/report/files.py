"""Reads a run's config, overrides and summary, any of which may be missing, half-written or edited."""

import json
import math
import re
from pathlib import Path
from typing import Any

import yaml


class _Loader(yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader):  # type: ignore[misc]
    """Reads `1e-3` as a number, as Hydra does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_text(path: Path, problems: list[str]) -> str | None:
    """Returns the file's text, or None if it is missing or cannot be read."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        problems.append(f"{path.name} cannot be read ({error.strerror})")
        return None
    return content.decode(json.detect_encoding(content), "replace")


def read_mapping(path: Path, problems: list[str]) -> dict[str, Any]:
    """Returns a JSON or YAML mapping."""
    return _parse(path, dict, problems)


def flattened(mapping: dict[str, Any], file_name: str, problems: list[str]) -> dict[str, Any]:
    """Returns `mapping` with dotted keys and hashable values."""
    try:
        return _flatten(mapping, "")
    except RecursionError:
        problems.append(f"{file_name} refers to itself")
        return {}


def read_overrides(path: Path, problems: list[str]) -> dict[str, str]:
    """Returns the `key=value` strings of the command line, by key."""
    pairs = (str(override).partition("=") for override in _parse(path, list, problems))
    return {key.lstrip("+~"): value for key, _, value in pairs}


def number(value: Any) -> float:
    """Returns `value` as a finite number, or NaN."""
    try:
        return float(value) if math.isfinite(float(value)) else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _parse(path: Path, kind: type, problems: list[str]) -> Any:
    if (text := read_text(path, problems)) is None:
        return kind()
    try:
        parsed = json.loads(text) if path.suffix == ".json" else yaml.load(text, _Loader)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else getattr(error, "lineno", None)
        problems.append(f"{path.name} is damaged" + (f" at line {line}" if line else ""))
        return kind()
    if not isinstance(parsed, kind):
        problems.append(f"{path.name} holds no {'list' if kind is list else 'keys'}")
        return kind()
    return parsed


def _flatten(node: Any, key: str) -> dict[str, Any]:
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return {key: _hashable(node)}
    flat: dict[str, Any] = {}
    for name, child in node.items():
        flat |= _flatten(child, f"{key}.{name}" if key else str(name))
    return flat


def _hashable(value: Any) -> Any:
    if isinstance(value, list):
        return f"[{','.join(str(_hashable(item)) for item in value)}]" if value else None
    if isinstance(value, str) and value in (str(number(value)), f"{number(value):.0f}"):
        value = float(value)  # A number that was put in quotes.
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return int(value)
    if value is None or (isinstance(value, int | float) and not math.isnan(number(value))):
        return value
    return str(value)
