"""Weights alone: read from a run, a checkpoint or a safetensors file, and exported."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from trainer.checkpoint import store
from trainer.errors import UsageError
from trainer.files import write_atomically


def read_weights(path: Path) -> tuple[Path, dict[str, Any]]:
    """The file that was read, and a dict with at least `model`."""
    if not path.exists():
        raise UsageError(f"{path} does not exist. Give a run folder, a checkpoint or a safetensors file.")
    if path.is_dir():
        newest, state, _ = store.newest_whole(path)
        if newest is None or state is None:
            raise UsageError(f"{path} has no checkpoints. Give a run folder, a checkpoint or a safetensors file.")
        return newest, state
    if path.suffix == ".safetensors":
        try:
            return path, {"model": safetensors.torch.load_file(path)}
        except safetensors.SafetensorError as error:
            raise UsageError(f"{path} is damaged or is no safetensors file ({error}).") from None
    state = store.load(path)
    return path, state if isinstance(state.get("model"), Mapping) else {"model": state}


def load_weights(module: nn.Module, weights: Mapping[str, Any], source: str) -> None:
    """Strictly, except that tied weights may be there under one of their names only."""
    own = module.state_dict(keep_vars=True)
    by_tensor = {id(own[name]): value for name, value in weights.items() if name in own}
    problems = [f"it lacks {name}" for name, value in own.items() if id(value) not in by_tensor]
    problems += [f"the model has no {name}" for name in weights if name not in own]
    problems += [
        f"{name} has shape {tuple(value.shape)} there and {tuple(own[name].shape)} here"
        for name, value in weights.items()
        if isinstance(value, Tensor) and isinstance(own.get(name), Tensor) and value.shape != own[name].shape
    ]
    if problems:
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise UsageError(f"{source} does not fit the model: {problems[0]}{more}. Use the model that it was saved from.")
    module.load_state_dict({name: weights.get(name, by_tensor[id(value)]) for name, value in own.items()})


def export(source: Path, out: Path, ema: bool) -> str:
    if out.suffix != ".safetensors":
        raise UsageError(f"{out} must end in .safetensors, so that no checkpoint is written over by a slip.")
    path, state = read_weights(source)
    if (weights := state.get("ema" if ema else "model")) is None:
        raise UsageError(f"{path} has no EMA weights: the run had no train.ema_decay. Leave out --ema.")
    # Tied weights are written under each name, so that a strict load finds them all.
    tensors = {name: value.contiguous().clone() for name, value in weights.items() if isinstance(value, Tensor)}
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(out) as file:
            file.write(safetensors.torch.save(tensors, {"format": "pt"}))
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}.") from None
    return f"Wrote {len(tensors)} tensors{' (EMA)' * ema} from {path} to {out}"
