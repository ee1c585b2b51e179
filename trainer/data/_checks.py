"""Checks of the data options' keys."""

from trainer.errors import UsageError
from trainer.optim.checks import Checks

check = Checks("data.{key}={value!r}", UsageError)
