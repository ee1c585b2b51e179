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
    """Those of the file's top level and of its sections, less Hydra's own."""
    section = ""
    for match in filter(None, map(_LINE.fullmatch, file.read_text(encoding="utf-8-sig").splitlines())):
        indent, name, default, meaning = match.groups("")
        section = section if indent else "" if default else f"{name}."
        if default and len(indent) <= 2 and section not in ("hydra.", "defaults.") and not name.startswith("_"):
            yield KeyHelp(f"{prefix}{section}{name}", default, meaning)
