"""Keeps W&B keys out of what a run writes or uploads."""

import netrc
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

_HIDDEN = "REDACTED"
_KEY_NAME = r"wandb[._](?:api_?)?key"
_KEY_PATH = re.compile(rf"{_KEY_NAME}$", re.IGNORECASE)
_ASSIGNED_KEY = re.compile(rf"({_KEY_NAME}=['\"]?)[\w.-]+", re.IGNORECASE)
# An old-style key is 40 hex digits, like a git commit, so it is known only by its name or value.
_KEY_SHAPE = re.compile(r"wandb_v\d+_\w{30,}|\blocal-[0-9a-f]{40}\b")
_SHORTEST_KEY = 40  # A placeholder such as WANDB_API_KEY=x must not blank out every x.


def redact(value: Any) -> Any:
    """A copy of a string or of nested plain data, with every W&B key replaced."""
    known = _users_keys()

    def clean(item: Any, path: str) -> Any:
        if isinstance(item, Mapping):
            return {clean(name, ""): clean(inner, f"{path}.{name}") for name, inner in item.items()}
        if isinstance(item, list):
            return [clean(inner, path) for inner in item]
        if isinstance(item, tuple):
            return tuple(clean(inner, path) for inner in item)
        if not isinstance(item, str):
            return item
        if item and _KEY_PATH.search(path):
            return _HIDDEN
        for key in known:
            item = item.replace(key, _HIDDEN)
        return _KEY_SHAPE.sub(_HIDDEN, _ASSIGNED_KEY.sub(rf"\g<1>{_HIDDEN}", item))

    return clean(value, "")


def _users_keys() -> list[str]:
    """The keys in WANDB_API_KEY and in the file that `wandb login` writes."""
    keys = [os.environ.get("WANDB_API_KEY", "").strip()]
    try:
        own_server = urlsplit(os.environ.get("WANDB_BASE_URL", "")).netloc
        logins = netrc.netrc(Path(os.environ.get("NETRC") or "~/.netrc").expanduser()).hosts
    except (OSError, ValueError, RuntimeError, netrc.NetrcParseError):
        logins = {}
    for host, (_, _, password) in logins.items():
        if host == own_server or "wandb" in host or host.endswith("forge.coreweave.com"):
            keys.append(password or "")
    return [key for key in keys if len(key) >= _SHORTEST_KEY]
