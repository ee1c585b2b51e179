"""Weights travel with their inputs: the data gets the tokenizer, the size and the normalisation that they know."""

from collections.abc import Callable, Mapping
from typing import Any

from trainer.build.restore import Initial
from trainer.config.instantiate import locate, parameters
from trainer.start.decide import Start
from trainer.storage import migrate
from trainer.storage.weights import inputs_of

_FOLLOW = ("tokenizer", "image_size", "mean", "std")
Ask = Callable[[Mapping[str, Any]], Mapping[str, Any]]  # from a data option's arguments to those that the weights want


def data_for_the_weights(start: Start, given_model: Any, initial: Initial | None) -> dict[str, Any]:
    """The config's `data`. What the user or an earlier part of the run has decided on stays."""
    model, data = start.config.model, start.config.data
    ask = getattr(locate(model, "model"), "data_defaults", None) if "_target_" in model else None
    known = getattr(given_model, "trained_inputs", None) or _of_timm(getattr(given_model, "pretrained_cfg", None))
    parent = initial.state if initial else start.resume.state if start.resume else {}
    known = {**known, **inputs_of(parent)}
    parents_data = parent.get("config", {}).get("data", {}) if "progress" in parent else {}

    def wanted(values: Mapping[str, Any]) -> dict[str, Any]:
        own = {name: known[name] for name in _FOLLOW if name in known and name in values and "dtype" not in values}
        if "val_transform" in parents_data and parents_data.get("image_size") == values.get("image_size"):
            own["val_transform"] = parents_data["val_transform"]
        return {**(ask(model, values) if ask else {}), **own}

    for _ in range(2):  # a crop follows from the size
        data = _changed(start, data, "data", wanted)
    return migrate.with_old_split(data, parents_data) if initial else data


def _of_timm(settings: Any) -> dict[str, Any]:
    if not (isinstance(settings, Mapping) and settings.keys() >= {"mean", "std", "input_size"}):
        return {}
    return {"mean": list(settings["mean"]), "std": list(settings["std"]), "image_size": settings["input_size"][-1]}


def _changed(start: Start, node: Any, key: str, ask: Ask) -> Any:
    if not isinstance(node, Mapping) or not any(
        section.startswith(key) or key.startswith(section) for section in start.new_sections
    ):
        return node
    node = {name: _changed(start, value, f"{key}.{name}", ask) for name, value in node.items()}
    takes = parameters(locate(node, key)) if "_target_" in node else {}
    if "like" not in takes:  # a transform may have a `mean` too
        return node
    values = {name: node.get(name, parameter.default) for name, parameter in takes.items()}
    own = {
        name: value
        for name, value in ask(values).items()
        if start.is_open(f"{key}.{name}")
        or (values.get(name, 0) is None is takes[name].default and start.is_open(f"{key}."))
    }
    for name in ("train_transform", "val_transform") if "image_size" in own else ():  # they have interpolated it
        if isinstance(steps := node.get(name), list):
            node[name] = [
                step | {"size": own["image_size"]}
                if isinstance(step, dict) and step.get("size") == values["image_size"]
                else step
                for step in steps
            ]
    return node | own
