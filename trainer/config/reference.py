"""Each key with its default and its meaning, read from a YAML file and its comments."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(r"( *)(\w+):(?: (.*?))??(?:  # (.*))?")


class KeyHelp(NamedTuple):
    key: str
    default: str
    meaning: str


def described_keys(file: Path, prefix: str = "") -> Iterator[KeyHelp]:
    """The keys that have a comment, or that lie at most one section deep. Hydra's own are left out."""
    path: list[str] = []
    for match in filter(None, map(_LINE.fullmatch, file.read_text(encoding="utf-8-sig").splitlines())):
        indent, name, default, meaning = match.groups("")
        path[len(indent) // 2 :] = [name]
        is_shown = (len(path) <= 2 or meaning) and path[0] not in ("hydra", "defaults")
        if default and is_shown and not name.startswith("_"):
            yield KeyHelp(prefix + ".".join(path), default, meaning)
