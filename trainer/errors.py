"""The errors that are shown as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """A user's mistake. The message names the key or file, the bad value and the fix."""


class RunError(Exception):
    """A run that cannot go on, such as one that diverged or filled its disk."""


def suggest(word: str, known: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""
