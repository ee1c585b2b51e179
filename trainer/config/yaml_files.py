"""Reads a config file as editors save it, and refuses one that would never finish loading."""

import copy
import functools
import io
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.errors import UsageError

MAX_DEPTH = 32
MAX_VALUES = 100_000
_PREAMBLE = re.compile(r"(?:[ \t]*(?:---[ \t]*)?(?:[#%].*)?\n)*")
_PACKAGE = re.compile(r"#[ \t]*@package[ \t]+(\S+)")


def read_yaml(path: Path, content: bytes) -> tuple[Any, str | None]:
    """Returns a new OmegaConf config of the file's content, and the package that its header names."""
    try:
        config, package = _parse(content)
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise UsageError(f"{path}{line} is not valid YAML: {cause}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, OSError) as error:
        raise UsageError(f"Cannot read {path}: {str(error).splitlines()[0]}.") from None
    return copy.deepcopy(config), package


@functools.lru_cache(maxsize=256)
def _parse(content: bytes) -> tuple[Any, str | None]:
    text = re.sub("\r\n?", "\n", content.decode("utf-8-sig"))
    if "\0" in text:  # UTF-16 without a byte-order mark
        raise UnicodeError
    _check_size(text)
    preamble = _PREAMBLE.match(text + "\n")
    header = _PACKAGE.search(preamble[0] if preamble else "")
    return OmegaConf.load(io.StringIO(text)), header[1] if header else None


def _check_size(text: str) -> None:
    """Counts with the aliases written out, as OmegaConf will write them."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the values in each, and its depth
    unclosed: list[list[Any]] = [[None, 0, 0]]  # anchor, values, depth
    for event in yaml.parse(text, yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader):
        size, depth = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append([event.anchor, 0, 0])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size, depth = unclosed.pop()
            anchors[anchor] = size, (depth := depth + 1)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, *_ in unclosed):
                raise ValueError(f"the anchor &{event.anchor} contains itself. Remove *{event.anchor} from it")
            size, depth = anchors.get(event.anchor, (1, 0))
        inner = unclosed[-1]
        inner[1:] = inner[1] + size, max(inner[2], depth)
        if len(unclosed) - 1 + depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep, which is the limit")
        if inner[1] > MAX_VALUES:
            raise ValueError(
                f"it has more than {MAX_VALUES:,} values, which is the limit. Keep data in a file of its own"
            )
