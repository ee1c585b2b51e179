"""From a command's words to one checked config: overrides, compose, layers, resolve."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# The shipped YAML files: inside the installed package, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
DEFAULTS = "trainer_defaults"  # the config that a primary one starts with
