"""The errors that are shown as one message, without a traceback."""

import difflib
import importlib
import sys
from collections.abc import Iterable
from traceback import walk_tb
from typing import Any

_LIBRARIES = ("trainer", "torch", "torchvision", "timm", "transformers", "peft")
_LONGEST_MESSAGE = 3000
_LONGEST_NAME = 200


class UsageError(Exception):
    """A user's mistake. The message names the key or file, the bad value and the fix."""

    def __str__(self) -> str:
        """The bad value may be a whole file. The cause stands before it, and the fix after it."""
        text, half = super().__str__(), _LONGEST_MESSAGE // 2
        return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} … {text[-half:]}"


class RunError(Exception):
    """A run that cannot go on, such as one that diverged or filled its disk."""


def suggest(word: str, known: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, [name for name in known if len(name) <= _LONGEST_NAME], n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def import_extra(module: str, extra: str, user: str) -> Any:
    """Imports a module of the optional dependency group `extra`, which `user` (a key or a file) needs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise UsageError(
            f'{user} needs the {package} package: run `pip install {package}`, or `pip install ".[{extra}]"` '
            "in the checkout."
        ) from None


def passed_through_users_code(error: BaseException) -> bool:
    """Whether the traceback has a line of the user's to show. If not, the mistake is in the settings."""
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in walk_tb(error.__traceback__)}
    return not packages <= {*_LIBRARIES, *sys.stdlib_module_names}
