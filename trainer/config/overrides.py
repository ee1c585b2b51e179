"""The words of a command: Hydra's flags, and overrides in Hydra's grammar."""

import argparse
import ast
import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from trainer.config.hydra_bridge import flags_parser
from trainer.config.yaml_files import MAX_DEPTH
from trainer.errors import UsageError

# The value of such a key may have accents, brackets or '=' without a second pair of quotes.
_TEXT_KEYS = ("path", "dir", "root", "resume", "init_from", "name", "group", "project")


def parse_words(words: Sequence[str]) -> argparse.Namespace:
    """The flags of a Hydra application, and `overrides`."""

    def refuse(message: str) -> NoReturn:
        raise UsageError(f"{message}. Overrides are written key=value, without dashes; see --help.")

    parser: Any = flags_parser()
    parser.error, parser.allow_abbrev = refuse, False
    flags: argparse.Namespace = parser.parse_intermixed_args(
        [_from_agent(word) for word in words] if "WANDB_SWEEP_ID" in os.environ else words
    )
    if flags.experimental_rerun:
        raise UsageError("--experimental-rerun is not supported. Use resume=RUN_FOLDER, or repeat overrides.yaml.")
    return flags


def parse_lines(lines: Sequence[str], loader: ConfigLoader) -> list[Override]:
    """Parses overrides. `loader` lists the options for `glob(*)`."""
    parser = OverridesParser.create(loader)
    return [_parse_line(parser, line) for line in lines]


def _parse_line(parser: OverridesParser, line: str) -> Override:
    key, equals, value = line.partition("=")
    depths = itertools.accumulate((mark in "[{(") - (mark in "]})") for mark in value)
    if key.count(".") + max(depths, default=0) > MAX_DEPTH:
        raise UsageError(
            f"The override {line[:40]}... is nested more than {MAX_DEPTH} levels deep, which is the limit."
        )
    try:
        return parser.parse_overrides([line])[0]
    except HydraException as error:
        if equals and key.endswith(_TEXT_KEYS):
            with contextlib.suppress(HydraException):
                return parser.parse_overrides([f"{key}={quote(value)}"])[0]
        raise UsageError(
            f"Cannot read the override {line!r}: {str(error).splitlines()[0]}. Write key=value, "
            "and quote a value that has special characters: \"key='a (b)'\"."
        ) from None


def quote(text: str) -> str:
    """`text` as a literal string in Hydra's grammar."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text.replace("${", "\\${")) + "'"


def spell(value: Any) -> str:
    """A Python value in Hydra's grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(spell, value)) + "]"
    if isinstance(value, str):
        return quote(value)
    return "null" if value is None else str(value).lower()


def _from_agent(word: str) -> str:
    """`wandb agent` writes --key=value, with the value as Python prints it."""
    key, equals, value = word.partition("=")
    if not equals or key.startswith("--config-") or key in ("--cfg", "--package", "--info"):
        return word
    try:
        literal = ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError):
        literal = value
    if literal is None or isinstance(literal, dict | list | tuple):
        value = spell(literal)
    return f"{key.removeprefix('--')}={value}"
