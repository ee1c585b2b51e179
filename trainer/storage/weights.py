"""Weights alone: read from a run, a checkpoint or a safetensors file, and put into a module."""

import collections
import contextlib
import json
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainer.errors import UsageError
from trainer.files import read_error
from trainer.storage import checkpoint, migrate
from trainer.storage.run_folder import RunFolder, is_run_folder, tested_step
from trainer.storage.shards import materialize
from trainer.storage.snapshot import on_host, revived
from trainer.torch_internals import copy_layer_versions

INPUTS = "hydra-trainer inputs"  # in the metadata of a safetensors file
_log = logging.getLogger(__name__)


def read_checkpoint(path: Path) -> tuple[Path, dict[str, Any]]:
    """The checkpoint `path` and its content. A run folder stands for the one that was tested, or else the newest."""
    if not path.exists():
        raise UsageError(f"{path} does not exist. Give a run folder or a checkpoint.")
    if not is_run_folder(path):
        return path, checkpoint.load_run_state(path)
    folder = RunFolder(path)
    if (step := tested_step(folder.summary())) is not None and folder.has_checkpoint():
        return _tested(folder, step)
    newest, state, damaged = checkpoint.newest_whole(folder)
    if newest is None or state is None:
        raise UsageError(f"{path} has no checkpoints. Give a run folder or a checkpoint.")
    for file in damaged:
        _log.warning("Passed over %s, which is damaged, for %s", file, newest.name)
    return newest, state


def _tested(folder: RunFolder, step: int) -> tuple[Path, dict[str, Any]]:
    of_step = [path for path in folder.step_checkpoints() if path.stem == folder.checkpoint_path(step, True).name]
    is_last = step == folder.summary()["step"]
    for path in filter(None, [*of_step, folder.best_checkpoint()] if is_last else [folder.best_checkpoint(), *of_step]):
        with contextlib.suppress(checkpoint.Damaged):
            if (state := checkpoint.load_run_state(path))["step"] == step:
                if not is_last:
                    _log.warning("Loading %s (step %d), the weights that were tested.", path, step)
                return path, state
    raise UsageError(
        f"The test score of {folder.path} is that of step {step}, whose checkpoint is damaged or missing. "
        "Restore it, or name another checkpoint of that folder."
    )


def read_weights(path: Path) -> tuple[Path, dict[str, Any]]:
    """As `read_checkpoint`, or a safetensors file or a saved `state_dict`. The dict has at least `model`."""
    if not path.is_file():
        return read_checkpoint(path)
    if path.suffix == ".safetensors":
        try:
            with safetensors.safe_open(path, "pt") as file:
                inputs = json.loads((file.metadata() or {}).get(INPUTS, "{}"))
            return path, {"model": safetensors.torch.load_file(path), "inference": inputs}
        except (safetensors.SafetensorError, ValueError) as error:
            raise UsageError(f"{path} is damaged or is no safetensors file ({error}).") from None
        except OSError as error:
            raise read_error(path, error) from None
    state = checkpoint.load(path)
    if {"format_version", "config", "progress"} <= state.keys():
        return path, migrate.checkpoint(state)
    return path, state if isinstance(state.get("model"), Mapping) else {"model": state}


def inputs_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """What the weights of a checkpoint take as inputs: a tokenizer, or classes, an image size and a normalisation."""
    return ({"class_names": state["class_names"]} if state.get("class_names") else {}) | state.get("inference", {})


def state_of(module: nn.Module) -> dict[str, Any]:
    """Its `state_dict` with the very parameters, so that tied ones can be told to be one."""
    state = module.state_dict(keep_vars=True)
    state.update({name: on_host(value) for name, value in state.items() if not isinstance(value, Tensor)})
    return state


def load_weights(
    module: nn.Module, weights: Mapping[str, Any], source: str, same_model: bool = True, absent: Collection[str] = ()
) -> None:
    """Loads strictly, except that tied weights may be there under one of their names only, and some are `absent`.

    A buffer takes the shape that training gave it. Unless the weights are of the `same_model`, only a placeholder does.
    """
    weights = migrate.uncompiled_names(weights)
    _shape_buffers(module, weights, same_model)
    own = module.state_dict(keep_vars=True)
    by_tensor = {id(own[name]): value for name, value in weights.items() if isinstance(own.get(name), Tensor)}
    tied = {name: by_tensor[id(value)] for name, value in own.items() if id(value) in by_tensor}
    state: Any = collections.OrderedDict()
    for name, value in (tied | dict(weights)).items():
        # torch copies a weight to its device, but hands extra state over as it is.
        device = _device_of(module) if name.endswith("_extra_state") else None
        state[name] = materialize(revived(value, own.get(name), device), own.get(name))
    copy_layer_versions(own, state)  # a file without them is taken to be of today's
    copy_layer_versions(weights, state)
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
        problems = [f"it lacks {name}" for name in missing if name not in absent]
        problems += [f"the model has no {name}" for name in unexpected]
    except RuntimeError as error:
        problems = [
            f"{name} has shape {tuple(state[name].shape)} there and {tuple(value.shape)} here"
            for name, value in own.items()
            if isinstance(state.get(name), Tensor) and not is_lazy(value) and value.shape != state[name].shape
        ] or [" ".join(str(error).split())]
    if problems:
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise UsageError(f"{source} does not fit the model: {problems[0]}{more}. Use the model that it was saved from.")


def widen(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """Makes the 16-bit tensors of these modules fp32, in place. Returns a function that undoes it."""
    own = (t for module in modules for t in (*module.parameters(recurse=False), *module.buffers(recurse=False)))
    before = {t: t.dtype for t in own if t.dtype in (torch.float16, torch.bfloat16)}

    def convert(dtypes: Mapping[Tensor, torch.dtype]) -> None:
        for tensor, dtype in dtypes.items():
            tensor.data = tensor.data.to(dtype)

    convert(dict.fromkeys(before, torch.float32))
    return lambda: convert(before)


def load_unrounded(module: nn.Module, weights: Mapping[str, Any], source: str, absent: Collection[str] = ()) -> None:
    """As `load_weights`, but a module in 16 bits becomes fp32 if it was trained so."""
    saved = (getattr(weights.get(name), "dtype", None) for name, p in module.named_parameters() if p.itemsize == 2)
    if torch.float32 in saved:
        widen(module.modules())
    load_weights(module, weights, source, absent=absent)


def _device_of(module: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in (*module.parameters(), *module.buffers())), None)


def _shape_buffers(module: nn.Module, weights: Mapping[str, Any], same_model: bool) -> None:
    device = _device_of(module)
    for name, saved in weights.items():
        with contextlib.suppress(AttributeError):  # not a buffer
            buffer: Tensor | None = module.get_buffer(name)
            owner, _, attribute = name.rpartition(".")
            layer = module.get_submodule(owner)
            if buffer is None:
                if getattr(layer, "track_running_stats", True):  # else a norm layer is meant to have none
                    setattr(layer, attribute, torch.empty_like(saved, device=device))
            elif not is_lazy(buffer) and buffer.shape != saved.shape and (same_model or buffer.numel() <= 1):
                setattr(layer, attribute, torch.empty_like(saved, device=buffer.device))
