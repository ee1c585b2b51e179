"""Weights travel with their inputs: the data must mean to a model what it meant when that was trained."""

from collections.abc import Mapping
from typing import Any

from trainer.build.trial import misfit
from trainer.config.instantiate import locate, required
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.data import DATA_SIZES
from trainer.storage.weights import inputs_of


def check_model_takes_data(state: TrainState) -> None:
    if "_target_" not in (node := state.config.model):
        return
    for name in required(target := locate(node, "model")):
        if name in DATA_SIZES and node.get(name) is None and "_args_" not in node:
            raise misfit(state.config, f"it needs model.{name}, which this data does not give")
    if hasattr(target, "check_data"):
        target.check_data(node, state.data.splits.inference)


def check_data_sees_the_weights(state: TrainState) -> None:
    """A loader's worker has a copy of the model, which is never updated."""
    has_workers = state.config.hardware.workers not in ("auto", 0)
    for parameter, names in state.learner.parameter_names().items() if has_workers else ():
        if parameter.requires_grad and state.data.use.has_taken(parameter):
            raise UsageError(
                f"The training data is made with {names[0]}, of which a loader's worker would have the first value "
                "for ever. Make such samples in the task's rollout, or set hardware.workers=0."
            )


def check_same_meaning(state: TrainState, parent: Mapping[str, Any], is_branch: bool) -> None:
    """Refuses data whose numbers mean something else than they did to the weights of the checkpoint `parent`."""
    splits, source = state.data.splits, "the checkpoint" if is_branch else "train.init_from"
    saved, now = inputs_of(parent), {"class_names": splits.class_names, **splits.inference}
    names = ["alphabet", *(["class_names", "tokenizer"] if is_branch else [])]
    names += ["class_names", "mean", "std"] if state.config.eval.only else []
    old, new = (facts.get("class_names") or [] for facts in (saved, now))
    if len(old) == len(new) and any(name in old and old[number] != name for number, name in enumerate(new)):
        names.append("class_names")  # the head would serve, with the same class under another number
    for name in names:
        if saved.get(name) and now.get(name) and saved[name] != now[name]:
            raise UsageError(
                f"The weights of {source} were trained with {name}={saved[name]!r:.60}, but the data has "
                f"{now[name]!r:.60}. Use data with the same {name}. To score the weights on other data, use "
                "resume=RUN eval.only=true data.test_path=PATH."
            )
