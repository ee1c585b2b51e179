"""Notes which values a config has taken from the environment, so that they are stored as their references."""

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

from trainer.config.secrets import is_credential, is_path, keyed_texts, redact, with_reference

_VARIABLE = re.compile(r"""\$\{oc\.env:\s*['"]?(\w+)""")
_NEVER_SECRET = ("eval.metric", "eval.mode", "._target_", ".interval")  # and read from a stored config as they stand


def taken_from_environment(written: Mapping[str, Any], resolved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `from_env`: for each variable that is no path and no number, the `keys` that hold it, and a `digest`.

    `written` has the interpolations left in. If it is a stored config, its own `from_env` stands for them.
    """
    sources = [(key, text) for key, text in keyed_texts(written) if "${" in text]
    before = written.get("from_env") or {}
    found = {}
    for name in sorted({*before, *(name for _, text in sources for name in _VARIABLE.findall(text))}):
        value = os.environ.get(name, "")
        if not value or is_path(value) or _is_number(value):
            continue
        below = (*(f"{key}." for key, _ in sources), *(f"{key}." for key in before.get(name, {}).get("keys", ())))
        keys = {
            key
            for key, text in keyed_texts(resolved)
            if f"{key}.".startswith(below) and not key.endswith(_NEVER_SECRET) and with_reference(text, name) != text
        }
        if keys:
            is_known_credential = redact(value) != value or any(is_credential(key, value) for key in keys)
            found[name] = {"keys": sorted(keys), "digest": None if is_known_credential else _digest(value)}
    return found


def changed_variables(from_env: Mapping[str, Any]) -> list[str]:
    """The variables of a stored `from_env` that hold another setting now. A credential may have been renewed."""
    values = {name: os.environ.get(name) for name in from_env if from_env[name]["digest"]}
    return [name for name, value in values.items() if value and _digest(value) != from_env[name]["digest"]]


def _digest(value: str) -> str:
    """Sixteen bits tell two settings apart, and are too few to find a password by."""
    return "x" + hashlib.sha256(os.fsencode(value)).hexdigest()[:4]


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text) is not None
