"""Keeps credentials out of what a run writes, shows or uploads.

A value from the environment is replaced by its reference, `${oc.env:NAME}`, which a resume reads again. Other
credentials are known by their name, by a published prefix or by their place in a URL, and are hidden.
"""

import functools
import itertools
import netrc
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

_HIDDEN = "REDACTED"
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")

# Names are matched by their last words, in snake case: model.hfToken is model_hf_token.
_SURE_NAME = re.compile(
    r"(^|_)(passwords?|passwd|pwd|passphrase|db_pass|secret|authorization|webhook(_url)?"
    r"|(api|access|secret|private|account|license|subscription|encryption|signing|auth|app|client|service)_?keys?"
    r"|(wandb|openai|anthropic|hf|comet|neptune|azure|aws)_?keys?|(hf|hub|api|auth|access|bearer|refresh)_?token)$"
)
# Under these, only a value that is no ordinary word is a credential.
_LIKELY_NAME = re.compile(r"(^|_)(token|auth|cookie|credentials?|pass)$")
_VOCABULARY = re.compile(r"(^|_)(bos|eos|pad|padding|unk|sep|cls|class|mask|start|end|stop|special|image)_token$")

_NAME = r"(?<![\w.-])([\w.-]*(?:token|key|secret|pwd|pass\w*|auth\w*|cookie|credentials?))"
_VALUE = r"""('[^']*'|"[^"]*"|\$\{[^}]*\}|[^\s,&'"})\]]+)"""
_OVERRIDE = re.compile(r"^([+~]*[\w.-]+)(=)(.+)", re.DOTALL)
_ASSIGNMENTS = (
    re.compile(rf"{_NAME}(=){_VALUE}", re.IGNORECASE),
    re.compile(rf"""(?:(?<=[{{,'"])|(?<=, )){_NAME}(['"]?: ?){_VALUE}""", re.IGNORECASE),  # in a dictionary
)
# The first form takes a password with / or @ in it, but no port. The second takes any other, as one with a quote.
_URL_PASSWORD = re.compile(r"""(://[^/\s:@$]*:)(?:(?!\d+[/?]|[/:])[^\s{}'"]+|[^/\s@{}]+)(?=@)""")
_URL = re.compile(r"""(\b[A-Za-z][\w+.-]{0,30}://)([^/\s?#'"]*@)?([^/\s?#'"]*)([^\s'"]*)""")  # scheme, user, host, rest
_SIGNATURE = re.compile(
    r"([?&;](?:[\w-]*signature|sig|key|code|x-[\w-]+-credential)=)[^&;$\s'\"][^&;\s'\"]*", re.IGNORECASE
)
_LONG_QUERY_VALUE = re.compile(r"([?&][\w.-]+=)[^&$#]{16,}")
# Hugging Face's, GitHub's, OpenAI's and Anthropic's, Slack's, GitLab's, Google's, AWS's, and a JSON Web Token.
_TOKEN_SHAPES = re.compile(
    r"\b((hf|gh[pousr])_[A-Za-z0-9]{30,}|github_pat_\w{30,}|(sk|xox[abp]|glpat)-[\w-]{20,}|AIza[\w-]{35}"
    r"|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{10,}\.[\w-]+\.[\w-]+)"
)
# An old-style W&B key is 40 hex digits, like a git commit, so it is known only by its name or value.
_WANDB_SHAPES = re.compile(r"wandb_v\d+_\w{30,}|\blocal-[0-9a-f]{40}\b")
_SHORTEST_KEY = 16
_SHORTEST_WANDB_KEY = 40  # A placeholder such as WANDB_API_KEY=x must not blank out every x.

_remembered: set[str] = set()


def redact(value: Any) -> Any:
    """A copy of a string or of nested plain data, with every credential replaced."""
    distinctive, exported = _variables_by_value(tuple(os.environ.items()))
    referred = _referred_keys(value)
    variables = distinctive | exported | {os.environ[name]: name for names in referred.values() for name in names}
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
            for index, (flag, inner) in enumerate(itertools.pairwise(item), 1):
                if isinstance(flag, str) and flag.startswith("--") and is_credential(flag, inner):
                    items[index] = _HIDDEN
            return items if isinstance(item, list) else tuple(items)
        if not isinstance(item, str):
            return _HIDDEN if is_credential(key, item) else item
        for name in referred.get(key.removeprefix("."), ()):
            item = with_reference(item, name)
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
        item = _SIGNATURE.sub(rf"\1{_HIDDEN}", _URL.sub(_without_capabilities, item))
        return _HIDDEN if is_credential(key, item) else item

    return clean(value, "")


def for_upload(value: Any) -> Any:
    """As `redact`, and with every URL cut to its host: any part of the rest may be what grants access."""

    def cut(url: re.Match[str]) -> str:
        return url[1] + url[3] + (f"/{_HIDDEN}" if url[4].strip("/") else url[4])

    return map_texts(lambda _, text: _URL.sub(cut, text), redact(value))


def with_reference(text: str, variable: str) -> str:
    """`text` with the variable's reference in place of its value."""
    value = os.environ[variable]
    pattern = re.escape(value) if len(value) >= 6 else rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])"
    return re.sub(rf"(\$\{{oc\.env:\w+\}})|{pattern}", lambda match: match[1] or f"${{oc.env:{variable}}}", text)


def keyed_texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each text in nested data, with its dotted key. A list's items have the key of the list."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from keyed_texts(inner, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from keyed_texts(inner, key)
    elif isinstance(value, str):
        yield key.removeprefix("."), value


def map_texts(change: Callable[[str, str], Any], value: Any, key: str = "") -> Any:
    """A copy of `value` with `change(key, text)` for each text in it."""
    if isinstance(value, Mapping):
        return {name: map_texts(change, item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [map_texts(change, item, key) for item in value]
    return change(key, value) if isinstance(value, str) else value


def remember(config: Mapping[str, Any]) -> None:
    """From now on, `redact` knows this config's credentials wherever they turn up, as in an error message."""
    _remembered.update(_credentials(config))
    values = (os.environ.get(name, "") for name in config.get("from_env", ()))
    _remembered.update(value for value in values if len(value) >= _SHORTEST_KEY)


def is_credential(key: str, value: Any) -> bool:
    """Whether `value`, under the dotted `key`, is a credential. A reference to one, or its file's path, is not."""
    name = _snake_case(key)
    if not isinstance(value, str):
        return type(value) is int and name.endswith(("password", "passwd"))
    is_reference = "${" in value and not re.search(r",(?! ?null\b)", value)  # a default after a comma may be one
    if value.lower() in ("", "null", "none", "true", "false") or is_reference or _exists(value):
        return False
    if _SURE_NAME.search(name) or (name.endswith("key") and value.startswith("sk-")):
        return True
    if _VOCABULARY.search(name) or value.startswith(("<", "[")):
        return False
    *sections, last = key.lower().split(".")
    if last == "token":
        return len(value) > 5  # not cls, mean or first
    return bool(_LIKELY_NAME.search(name) or {"secrets", "credentials"} & {*sections}) and _is_distinctive(value)


def is_path(text: str) -> bool:
    """Whether `text` names a file or a folder, which need not exist yet. A key in base64 may start with a slash."""
    looks_like_one = text.startswith(("/", "~/", "./", "../")) and not re.search(r"[?&+!#%^]|=$", text)
    looks_like_one &= not re.fullmatch("[A-Za-z0-9/]{32,}", text) or Path(*Path(text).parts[:2]).exists()
    return looks_like_one or os.path.exists(text)  # noqa: PTH110  (it never raises)


def read_again(key: str, stored: str, variables: Collection[str]) -> str:
    """`stored` with the credentials and the `variables` that it refers to, as far as they are in the environment."""

    def read(reference: re.Match[str]) -> str:
        text = os.environ.get(reference[1], "")
        is_meant = reference[1] in variables or is_credential(key, text) or _holds_credential(reference[1], text)
        return text if text and is_meant else reference[0]

    return _REFERENCE.sub(read, stored)


def what_is_withheld(stored: Any) -> str | None:
    """Says what a stored value still lacks after `read_again`, if anything."""
    if not isinstance(stored, str):
        return None
    for name in _REFERENCE.findall(stored):
        if not os.environ.get(name):
            return f"is read from the environment variable {name}, which is not set. Set that"
    if re.search(rf"(^|[\s:=/]){_HIDDEN}($|[@&;/?\s])", stored):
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


def _without_capabilities(url: re.Match[str]) -> str:
    """Hides what makes a URL grant access: a token in place of a user, a webhook's path, a long value in its query."""
    scheme, user, host, rest = url.groups("")
    if "${" not in rest and rest.strip("/") and (host.startswith("hooks.") or "webhook" in (host + rest).lower()):
        rest = f"/{_HIDDEN}"
    is_token = "http" in scheme and len(user.partition(":")[0]) > _SHORTEST_KEY and "${" not in user
    return scheme + (f"{_HIDDEN}@" if is_token else user) + host + _LONG_QUERY_VALUE.sub(rf"\1{_HIDDEN}", rest)


def _referred_keys(config: Any) -> dict[str, list[str]]:
    """If this is a run's config: by key, the variables that it has taken from the environment."""
    referred: dict[str, list[str]] = {}
    for name, entry in config.get("from_env", {}).items() if isinstance(config, Mapping) else ():
        for key in entry["keys"] if os.environ.get(name) else ():
            referred.setdefault(key, []).append(name)
    return referred


def _credentials(value: Any) -> Iterator[str]:
    return (re.sub("^(Bearer|Basic|Token) ", "", text) for key, text in keyed_texts(value) if is_credential(key, text))


@functools.lru_cache(maxsize=1)
def _variables_by_value(environment: tuple[tuple[str, str], ...]) -> tuple[dict[str, str], dict[str, str]]:
    """The names of the variables with a distinctive value, and of those that hold a credential."""
    items = sorted(environment, reverse=True)
    distinctive = {text: name for name, text in items if _is_distinctive(text)}
    return distinctive, {text: name for name, text in items if _holds_credential(name, text)}


def _holds_credential(variable: str, text: str) -> bool:
    is_key = variable.upper().endswith("_KEY") and _is_distinctive(text) and not _exists(text)
    return is_key or (variable != "PWD" and is_credential(variable, text))


def _is_distinctive(text: str) -> bool:
    """Whether `text` is unlikely to be part of anything else, unlike the password `postgres`."""
    return len(text) >= 12 or bool(len(text) >= 6 and re.search("[0-9]", text) and re.search("[A-Za-z]", text))


def _exists(text: str) -> bool:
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
