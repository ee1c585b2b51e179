"""Picks a module's weights out of a checkpoint, and writes them as safetensors."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from trainer.config.secrets import redact
from trainer.errors import UsageError, suggest
from trainer.files import write_atomically
from trainer.storage.shards import materialize_all
from trainer.storage.weights import INPUTS, inputs_of, read_weights


def export(source: Path, out: Path, ema: bool, module: str | None = None) -> str:
    """Writes the weights as safetensors, and returns a line that says so."""
    if out.suffix != ".safetensors":
        raise UsageError(f"{out} must end in .safetensors, so that no checkpoint is overwritten by mistake.")
    path, state = read_weights(source)
    part, inner = module_path(module)
    prefix, named = f"{inner}." if inner else "", model_weights(state, path, ema, part).items()
    for frozen in state.get("frozen_parts", {}) if part == "task" else ():
        if f"{frozen}.".startswith(prefix) or prefix.startswith(f"{frozen}."):
            raise UsageError(
                f"{path} leaves out task.{frozen}, which is as it was pretrained. Take it from its source."
            )
    if not (weights := {name.removeprefix(prefix): value for name, value in named if name.startswith(prefix)}):
        raise no_such_module(module, state, path)
    # Tied weights are written under each name, so that a strict load finds them all.
    tensors = {name: value.contiguous().clone() for name, value in weights.items() if isinstance(value, Tensor)}
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(out) as file:
            file.write(
                safetensors.torch.save(
                    tensors, {"format": "pt", INPUTS: json.dumps(redact(inputs_of(state)), default=str)}
                )
            )
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}.") from None
    return f"Wrote {len(tensors)} tensors{' (EMA)' if ema else ''} from {path} to {out}"


def model_weights(state: Mapping[str, Any], path: Path, ema: bool, part: str = "model") -> Mapping[str, Any]:
    """The `state_dict` of the model or the task in a checkpoint, as trained or averaged."""
    if (weights := state.get({"model": "ema", "task": "task_ema"}[part] if ema else part)) is None:
        cause = "EMA weights: the run had no train.ema_decay. Leave ema out" if ema else f"state of the {part}"
        raise UsageError(f"{path} has no {cause}.")
    return materialize_all(weights)


def module_path(module: str | None) -> tuple[str, str]:
    """Whether a module's name, as rules would match it, is in the model or the task; and its name there."""
    first, _, rest = (module or "").partition(".")
    return ("task", rest) if first == "task" else ("model", module or "")


def no_such_module(module: str | None, state: Mapping[str, Any], path: Path) -> UsageError:
    names = [*state["model"], *(f"task.{name}" for name in state.get("task") or ())]
    modules = dict.fromkeys(".".join(name.split(".")[: 1 + name.startswith("task.")]) for name in names)
    return UsageError(
        f"{path} has no module {module}.{suggest(str(module), modules)} It has {', '.join(list(modules)[:20])}."
    )
