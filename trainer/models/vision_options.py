"""Checks of the vision models' keys."""

from collections.abc import Mapping
from typing import TypeVar

from trainer.errors import UsageError, suggest

_T = TypeVar("_T")


def check_sizes(**sizes: object) -> None:
    """For the arguments that image data fills in."""
    for key, value in sizes.items():
        if value is None:
            raise UsageError(
                f"model.{key} is null, and the data does not give it. Choose image data, such as "
                f"data=fashion_mnist, or with a data set of your own, set model.{key}."
            )
    check_counts(**sizes)


def check_counts(**counts: object) -> None:
    for key, value in counts.items():
        if type(value) is not int or value < 1:
            raise UsageError(f"model.{key}={value!r} must be a whole number above 0.")


def check_count_lists(**lists: object) -> None:
    for key, value in lists.items():
        if not (isinstance(value, list | tuple) and value and all(type(n) is int and n > 0 for n in value)):
            raise UsageError(f"model.{key}={value!r} must be a list of whole numbers above 0, such as [2,4].")


def check_probabilities(**probabilities: object) -> None:
    for key, value in probabilities.items():
        if not isinstance(value, int | float) or not 0 <= value < 1:
            raise UsageError(f"model.{key}={value!r} must be at least 0 and below 1.")


def check_pretrained(pretrained: object) -> None:
    if not isinstance(pretrained, bool):
        raise UsageError(
            f"model.pretrained={pretrained!r} must be true or false. For weights in a file, use train.init_from."
        )


def choose(key: str, value: object, options: Mapping[str, _T]) -> _T:
    if str(value) not in options:
        raise UsageError(f"model.{key}={value} must be one of {', '.join(options)}.{suggest(str(value), options)}")
    return options[str(value)]
