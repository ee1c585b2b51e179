"""Weights travel with their inputs: the data must mean to a model what it meant when that was trained."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.build.trial import misfit
from trainer.config.instantiate import locate, required
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.data import DATA_SIZES


def check_model_takes_data(state: TrainState) -> None:
    if "_target_" not in (node := state.config.model):
        return
    for name in required(target := locate(node, "model")):
        if name in DATA_SIZES and node.get(name) is None and "_args_" not in node:
            raise misfit(state.config, f"it needs model.{name}, which this data does not give")
    if hasattr(target, "check_data"):
        target.check_data(node, state.data.splits.inference)


def check_same_meaning(saved: Mapping[str, Any], now: Mapping[str, Any], source: str, names: Sequence[str]) -> None:
    """Refuses data whose numbers mean something else than they did to the weights of `source`."""
    for name in names:
        if name in saved and name in now and saved[name] != now[name]:
            raise UsageError(
                f"The weights of {source} were trained with another {name}: {saved[name]!r:.60}, and the data "
                f"has {now[name]!r:.60}. Use data that agrees; to score them, use resume=RUN eval.only=true "
                "data.test_path=PATH."
            )
