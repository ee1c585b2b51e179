"""Keeps credentials out of what a run writes, shows or uploads.

One from the environment is replaced by its reference, `${oc.env:NAME}`, which a resume reads again. Others are hidden.
"""

import functools
import netrc
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

_HIDDEN = "REDACTED"
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")

# Names are matched by their last words, in snake case: model.hfToken is model_hf_token.
_SURE_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|db_pass|secret|authorization"
    r"|(api|access|secret|private|account|license|wandb)_?key|(hf|hub|api|auth|access|bearer|refresh)_?token)$"
)
# Under these, only a value that is no ordinary word is a credential.
_LIKELY_NAME = re.compile(r"(^|_)(token|auth|cookie|credentials?)$")
_VOCABULARY = re.compile(r"(^|_)(bos|eos|pad|padding|unk|sep|cls|class|mask|start|end|stop|special|image)_token$")

_NAME = r"(?<![\w.-])([\w.-]*(?:token|key|secret|pass\w*|auth\w*|cookie|credentials?))"
_VALUE = r"""('[^']*'|"[^"]*"|\$\{[^}]*\}|[^\s,&'"})\]]+)"""
_OVERRIDE = re.compile(r"^([+~]*[\w.-]+)(=)(.+)", re.DOTALL)
_ASSIGNMENTS = (
    re.compile(rf"{_NAME}(=){_VALUE}", re.IGNORECASE),
    re.compile(rf"""(?:(?<=[{{,'"])|(?<=, )){_NAME}(['"]?: ?){_VALUE}""", re.IGNORECASE),  # in a dictionary
)
_URL_PASSWORD = re.compile(r"(://[^/\s:@$]*:)[^/\s@{}]+(?=@)")
_TOKEN_SHAPES = re.compile(r"\b(hf|gh[pousr])_[A-Za-z0-9]{30,}\b")  # Hugging Face's and GitHub's
# An old-style W&B key is 40 hex digits, like a git commit, so it is known only by its name or value.
_WANDB_SHAPES = re.compile(r"wandb_v\d+_\w{30,}|\blocal-[0-9a-f]{40}\b")
_SHORTEST_WANDB_KEY = 40  # A placeholder such as WANDB_API_KEY=x must not blank out every x.

_remembered: set[str] = set()


def redact(value: Any) -> Any:
    """A copy of a string or of nested plain data, with every credential replaced."""
    variables = {text: name for name, text in sorted(os.environ.items(), reverse=True) if _is_distinctive(text)}
    exported = {text: name for name, text in sorted(os.environ.items(), reverse=True) if _holds_credential(name, text)}
    variables |= exported
    known = sorted(filter(_is_distinctive, {*exported, *_remembered, *_credentials(value)}), key=len, reverse=True)
    wandb_keys = _wandb_keys()

    def stand_in(secret: str) -> str:
        return f"${{oc.env:{variables[secret]}}}" if secret in variables else _HIDDEN

    def clean(item: Any, key: str) -> Any:
        if isinstance(item, Mapping):
            return {clean(name, ""): clean(inner, f"{key}.{name}") for name, inner in item.items()}
        if isinstance(item, list | tuple):
            # A list may hold overrides, whose values run to the end of the line.
            items = [clean(inner, key) for inner in item]
            items = [_OVERRIDE.sub(_hide_assigned, inner) if isinstance(inner, str) else inner for inner in items]
            return items if isinstance(item, list) else tuple(items)
        if not isinstance(item, str):
            return _HIDDEN if is_credential(key, item) else item
        if item in variables and is_credential(key, item):
            return stand_in(item)
        for secret in wandb_keys:
            item = item.replace(secret, _HIDDEN)
        item = _WANDB_SHAPES.sub(_HIDDEN, item)
        for secret in known:
            item = item.replace(secret, stand_in(secret))
        for assignment in _ASSIGNMENTS:
            item = assignment.sub(_hide_assigned, item)
        item = _TOKEN_SHAPES.sub(_HIDDEN, _URL_PASSWORD.sub(rf"\1{_HIDDEN}", item))
        return _HIDDEN if is_credential(key, item) else item

    return clean(value, "")


def remember(config: Mapping[str, Any]) -> None:
    """From now on, `redact` knows this config's credentials wherever they turn up, as in an error message."""
    _remembered.update(_credentials(config))


def is_credential(key: str, value: Any) -> bool:
    """Whether `value`, under the dotted `key`, is a credential. A reference to one, or its file's path, is not."""
    name = _snake_case(key)
    if not isinstance(value, str):
        return type(value) is int and name.endswith(("password", "passwd"))
    is_reference = "${" in value and not re.search(r",(?! ?null\b)", value)  # a default after a comma may be one
    if value.lower() in ("", "null", "none", "true", "false") or is_reference or _is_path(value):
        return False
    if _SURE_NAME.search(name):
        return True
    if _VOCABULARY.search(name) or value.startswith(("<", "[")):
        return False
    *sections, last = key.lower().split(".")
    if last == "token":
        return len(value) > 5  # not cls, mean or first
    return bool(_LIKELY_NAME.search(name) or {"secrets", "credentials"} & {*sections}) and _is_distinctive(value)


def read_again(key: str, stored: str) -> str:
    """`stored` with the credentials that it refers to, as far as they are in the environment."""

    def read(reference: re.Match[str]) -> str:
        text = os.environ.get(reference[1], "")
        return text if is_credential(key, text) or _holds_credential(reference[1], text) else reference[0]

    return _REFERENCE.sub(read, stored)


def what_is_withheld(stored: Any) -> str | None:
    """Says what a stored value still lacks after `read_again`, if anything."""
    if not isinstance(stored, str):
        return None
    for name in _REFERENCE.findall(stored):
        if not os.environ.get(name):
            return f"is read from the environment variable {name}, which is not set. Set that"
    if re.search(rf"(^|[\s:=/]){_HIDDEN}($|[@&\s])", stored):
        return "holds a credential, which is never saved. Give it again"
    return None


def differ(old: Any, new: Any) -> bool:
    """Whether two redacted values differ in more than a credential, which may be renewed, added or left out."""
    old, new = (_REFERENCE.sub(_HIDDEN, str(value)) if isinstance(value, str) else value for value in (old, new))
    return bool(old != new) and _HIDDEN not in (old, new)


def _hide_assigned(match: re.Match[str]) -> str:
    name, sign, value = match.groups()
    quote = value[0] if value[0] in "'\"" else ""
    return f"{name}{sign}{quote}{_HIDDEN}{quote}" if is_credential(name, value.strip("'\"")) else match[0]


def _credentials(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _credentials(inner, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _credentials(inner, key)
    elif isinstance(value, str) and is_credential(key, value):
        yield re.sub("^(Bearer|Basic|Token) ", "", value)


def _holds_credential(variable: str, text: str) -> bool:
    is_key = variable.upper().endswith("_KEY") and _is_distinctive(text) and not _is_path(text)
    return is_key or is_credential(variable, text)


def _is_distinctive(text: str) -> bool:
    """Whether `text` is unlikely to be part of anything else, unlike the password `postgres`."""
    return len(text) >= 12 or bool(len(text) >= 6 and re.search("[0-9]", text) and re.search("[A-Za-z]", text))


def _is_path(text: str) -> bool:
    return "/" in text and os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111  (these never raise)


@functools.lru_cache(maxsize=4096)
def _snake_case(key: str) -> str:
    return re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", key).lower()


def _wandb_keys() -> list[str]:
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
    return [key for key in keys if len(key) >= _SHORTEST_WANDB_KEY]
