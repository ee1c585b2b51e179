"""Builds a data option, as a run's data or as an extra set, so that the two agree and share no file."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.config.instantiate import instantiate, locate, parameters
from trainer.errors import UsageError
from trainer.loading import inspect
from trainer.loading.datasets import Splits

# What gives the numbers in a sample their meaning.
_MUST_AGREE = ("alphabet", "class_names", "in_channels")


def build_option(node: Mapping[str, Any], key: str, **offers: Any) -> Any:
    """Calls the node's target, with those of the `offers` that it has a parameter for and the node does not state."""
    target = locate(node, key)
    taken = {name: value for name, value in offers.items() if name in parameters(target)}
    return instantiate({"_recursive_": getattr(target, "_recursive_", True), **taken, **node}, key)


def paths_of(nodes: Sequence[Any]) -> list[str]:
    """The files, folders and globs that the nodes of extra sets name."""
    named = (node for node in nodes if isinstance(node, Mapping) and "like" not in node)
    return [node["path"] for node in named if isinstance(node.get("path"), str)]


def further_set(node: Mapping[str, Any], key: str, run: Splits) -> Any:
    """The data set that `node` stands for. Of a data option that is its test set, or else its held-out part."""
    built = build_option(node, key, like=run.inference)
    if not isinstance(built, Splits):
        check_classes(built, key, run)
        return built
    if built.test is None and built.val is None:
        raise UsageError(f"{key} is a data option with no held-out part. Give a data set.")
    if "like" in node:  # it is set to null, for the option's own held-out part
        return built.test if built.val is None else built.val
    return agreeing(built, key, run)


def agreeing(built: Splits, key: str, run: Splits) -> Any:
    """The test set of an option, or else its held-out part, if its numbers mean what the run's do."""
    own, trained = built.inference, run.inference
    names = [name for name in _MUST_AGREE if name in own and name in trained]
    for name in names + (["mean", "std"] if "in_channels" in names else []):
        if own.get(name) != trained.get(name):
            raise UsageError(
                f"{key} differs from the training data in {name}: {own.get(name)!r:.60} and {trained.get(name)!r:.60}. "
                "Prepare it as the training data is."
            )
    # A run may pad its vocabulary beyond its tokenizer's.
    is_known = "tokenizer" in trained and own.get("tokenizer") == trained["tokenizer"]
    if not is_known and len({facts["vocab_size"] for facts in (own, trained) if "vocab_size" in facts}) > 1:
        raise UsageError(
            f"{key} has a vocabulary of {own['vocab_size']}, and the training data of {trained['vocab_size']}. "
            "Give both the same tokenizer."
        )
    run.summary |= {f"{name}/{key.removeprefix('data.')}": value for name, value in built.summary.items()}
    return built.val if built.test is None else built.test


def check_classes(dataset: Any, key: str, run: Splits) -> None:
    """torchvision numbers the folders that it finds, so a set that lacks a class shifts all later ones."""
    trained = run.class_names or []
    numbers = {name: number for number, name in enumerate(trained)}
    for number, name in enumerate(inspect.class_names(dataset) or ()):
        if name in numbers and trained[number : number + 1] != [name]:
            raise UsageError(
                f"The class {name!r} is number {number} in {key}, and {numbers[name]} in training. Number them alike."
            )
