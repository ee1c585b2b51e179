"""The checks of numbers, flags and choices that optimizers, schedules, data, models and tasks share.

They stand here because `trainer.optim` may import nothing else of ours.
"""

import difflib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


@dataclass(frozen=True)
class Checks:
    """Each method returns a good value in plain form, and for a bad one raises `error`.

    The message starts with `subject`, such as "model.{key}={value!r}", and says what the value must be.
    """

    subject: str
    error: type[Exception] = ValueError

    def require(self, key: str, value: Any, is_good: bool, wanted: str, advice: str = "") -> Any:
        if not is_good:
            raise self.error(f"{self.subject.format(key=key, value=value)} must be {wanted}.{advice}")
        return value

    def number(self, key: str, value: Any) -> float:
        return float(self.require(key, value, is_number(value) and value >= 0, "a number, 0 or more"))

    def fraction(self, key: str, value: Any) -> float:
        is_good = is_number(value) and 0 <= value < 1
        return float(self.require(key, value, is_good, "a number of at least 0 and below 1, such as 0.1"))

    def whole(self, key: str, value: Any, low: int = 1, high: float = math.inf) -> int:
        wanted = f"a whole number, {low} or more" if high == math.inf else f"a whole number from {low} to {high}"
        return int(self.require(key, value, is_whole(value) and low <= value <= high, wanted))

    def counts(self, **values: Any) -> None:
        """Checks that each keyword argument is a whole number above 0."""
        for key, value in values.items():
            self.whole(key, value)

    def count_list(self, key: str, value: Any) -> list[int]:
        is_good = is_list(value) and len(value) > 0 and all(is_whole(count) and count > 0 for count in value)
        return list(self.require(key, value, is_good, "a list of whole numbers above 0, such as [2,4]"))

    def flag(self, key: str, value: Any, advice: str = "") -> bool:
        return self.require(key, value, isinstance(value, bool), "true or false", advice)

    def choice(self, key: str, value: Any, options: Iterable[Any]) -> Any:
        options = list(options)
        names = [
            json.dumps(option) if option is None or isinstance(option, bool) else str(option) for option in options
        ]
        advice = "" if value in options else did_you_mean(str(value), names)
        return self.require(key, value, value in options, f"one of: {', '.join(names)}", advice)
