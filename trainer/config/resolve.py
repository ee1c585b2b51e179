"""From a request to one checked config."""

import os
import sys
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.layers import Merged, Request, Typed, merge
from trainer.config.objective import direction
from trainer.config.schema import Config, switched_on, validate
from trainer.errors import UsageError


def resolve(request: Request) -> tuple[Config, list[str]]:
    """The config of a new run, and notes for its plan."""
    return finish(merge(request), request.typed)


def finish(merged: Merged, typed: list[Typed]) -> tuple[Config, list[str]]:
    """Resolves the interpolations of the merged layers, and checks the result."""
    try:
        values: Any = OmegaConf.to_container(OmegaConf.create(merged.values), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}. Set or correct it.") from None
    needs_mode = isinstance(values["eval"], dict) and values["eval"]["mode"] is None
    if needs_mode:
        values["eval"]["mode"] = "min"
    config = validate(values)
    if needs_mode:
        if os.fspath(Path.cwd()) not in sys.path:  # a metric may be the user's own code
            sys.path.append(os.fspath(Path.cwd()))
        config.eval.mode = direction(config.eval.metric, config.eval.metrics) or "min"
    try:
        config.data["val_sets"] = switched_on(config.data.get("val_sets"))
    except ValueError as error:
        raise UsageError(f"data.val_sets {error}.") from None
    for key in ("test", "val_sets"):
        if not config.data.get(key):
            config.data.pop(key, None)
    _check_together(config, {t.key for t in typed if t.value is not None})

    # A run may be resumed from another directory.
    if config.data.get("path") is not None and str(config.data.get("_target_")).startswith("trainer."):
        config.data["path"] = _absolute(config.data["path"])
    if config.train.init_from is not None:
        config.train.init_from = _absolute(config.train.init_from)
    return config, merged.notes


def _absolute(path: Any) -> Any:
    if isinstance(path, list):
        return [_absolute(item) for item in path]
    return os.path.abspath(os.path.expanduser(str(path)))  # noqa: PTH100, PTH111  (symlinks stay as typed)


def _check_together(config: Config, typed: set[str]) -> None:
    train, optimizer = config.train, config.optimizer
    if not optimizer.lr and optimizer.blr is None:
        raise UsageError("The optimizer has no learning rate. Set optimizer.lr or optimizer.blr above 0.")
    for name, phase in config.phases.items():
        if name == "main":
            raise UsageError("phases.main: main is the phase of `optimizer` and `scheduler`. Choose another name.")
        if not phase.optimizer.lr and phase.optimizer.blr is None:
            raise UsageError(f"The phase {name} has no learning rate. Set phases.{name}.optimizer.lr or blr above 0.")
    if train.max_steps is None and train.max_epochs is None:
        raise UsageError("The run has no length. Set train.max_steps or train.max_epochs.")
    if train.effective_batch_size is None and train.batch_size is None:
        raise UsageError("The run has no batch size. Set train.effective_batch_size.")
    if optimizer.lr and (keys := sorted(key for key in typed if key.startswith("lr_scaling."))):
        raise UsageError(
            f"{keys[0]} has no effect: optimizer.lr={optimizer.lr:g} is used as given. "
            "Set optimizer.blr in its place to have the rate scaled."
        )
    if "hardware.loss_scale" in typed and config.hardware.precision != "fp16":
        raise UsageError(
            f"hardware.loss_scale has no effect with hardware.precision={config.hardware.precision}. "
            "Add hardware.precision=fp16, or leave it out."
        )
    if config.eval.only and train.init_from is None and config.resume is None:
        raise UsageError("eval.only=true needs weights. Add train.init_from=PATH or resume=PATH.")
