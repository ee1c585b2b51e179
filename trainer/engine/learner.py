"""The model and the task together: everything that is trained and saved."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.instantiate import filled, instantiate, is_ours, locate, required
from trainer.config.schema import Config
from trainer.data.base import BatchedDataset
from trainer.data.seeding import derive, seed_all
from trainer.engine.data import Data
from trainer.errors import UsageError
from trainer.hardware.batchnorm import synchronise_batchnorm
from trainer.hardware.device import Device
from trainer.hardware.ranks import Ranks

_DATA_SIZES = (
    "vocab_size",
    "block_size",
    "num_classes",
    "in_channels",
    "image_size",
    "in_features",
    "out_features",
)


class Learner:
    def __init__(self, config: Config, given: nn.Module | None, data: Data, ranks: Ranks, device: Device) -> None:
        self.device = device
        seed_all(config.seed)  # as torch.manual_seed(seed) would, just before the model is made
        with ranks.first_goes_first():
            self.model = _model(config, data) if given is None else getattr(given, "_orig_mod", given)
            self.task = _task(config.task, data)
        if not isinstance(self.model, nn.Module):
            raise UsageError(f"The model is a {type(self.model).__name__}; it must be a torch.nn.Module.")
        self.task_module = self.task if isinstance(self.task, nn.Module) else _owned_by(self.task)
        self.modules = nn.ModuleDict({"model": self.model, "task": self.task_module}).to(device.torch)
        if not isinstance(self.task, nn.Module):  # moving a module replaces its buffers
            for name, buffer in self.task_module.named_buffers(recurse=False):
                setattr(self.task, name, buffer)
        for name, module in self.modules.named_modules():
            if getattr(module, "sparse", False) is True:
                raise UsageError(f"{name} has sparse gradients, which cannot be clipped or summed. Use sparse=False.")

        if config.hardware.sync_batchnorm and ranks.size > 1:
            synchronise_batchnorm(self.modules, device.torch)
        # A part that the user froze and put in eval mode, such as a backbone with BatchNorm, stays in it.
        self._kept_in_eval = [
            module
            for module in self.modules.modules()
            if self.model.training and not module.training and {p.requires_grad for p in module.parameters()} == {False}
        ]
        self.forward: nn.Module = self.model
        self.count_per_sample, self.metric_names = self._probe(config, data, is_ours(config.model))
        if config.hardware.compile:
            # Shapes that turn dynamic along the way would give a resumed run other kernels.
            static = isinstance(data.splits.train, BatchedDataset)
            self.forward = torch.compile(self.model, dynamic=False if static else None)  # type: ignore[assignment]
        self.set_training(True)

    def set_training(self, training: bool) -> None:
        self.forward.train(training)
        self.task_module.train(training)
        for module in self._kept_in_eval:
            module.eval()

    def __call__(self, batch: Any, compiled: bool = True) -> tuple[Tensor, Any, Mapping[str, Any]]:
        with self.device.autocast():
            result = self.task(self.forward if compiled else self.model, self.device.put(batch))
        if not (isinstance(result, tuple | list) and len(result) == 3 and isinstance(result[2], Mapping)):
            raise UsageError("A task must return (loss_sum, count, {metric: sum}). Correct yours.")
        return result[0], result[1], result[2]

    def finalize(self, means: dict[str, float]) -> dict[str, float]:
        derived = self.task.finalize(dict(means)) if hasattr(self.task, "finalize") else None
        return means | {name: float(value) for name, value in (derived or {}).items()}

    def saved_buffers(self) -> list[tuple[nn.Module, str]]:
        """Where they are, since a forward pass may put a new tensor there."""
        return [
            (module, name)
            for module in self.modules.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]

    def _probe(self, config: Config, data: Data, model_is_ours: bool) -> tuple[float, list[str]]:
        """One small forward pass: finds a misfit before there is a run folder, and starts lazy modules."""
        self.set_training(False)
        seed_all(derive("probe", config.seed), self.device.torch)
        try:
            if is_ours(config.task):
                classes = data.splits.sizes.get("num_classes") or data.splits.sizes.get("vocab_size")
                self.task.check(self.model, self.device.put(copy.deepcopy(data.probe)), classes)
            loss, count, metrics = self(copy.deepcopy(data.probe))
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            if not (model_is_ours and is_ours(config.task)) or isinstance(error, torch.OutOfMemoryError):
                raise
            raise _misfit(config, str(error).splitlines()[0]) from None
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UsageError("A task's loss_sum must be a tensor of one element: the sum over the batch.")
        names = list(self.finalize(dict.fromkeys(["loss", *metrics], 0.5)))
        return (float(count) / data.probe_samples if 0 < float(count) < math.inf else 1.0), names


def _misfit(config: Config, cause: str) -> UsageError:
    return UsageError(
        f"model={config.choices['model']} does not fit data={config.choices['data']}: {cause.rstrip('.')}. "
        "Choose a model for this kind of data, such as gpt for text, convnet for images or mlp for either."
    )


def _model(config: Config, data: Data) -> Any:
    # The sizes are written back, so that the saved config builds this model with no data at hand.
    config.model = filled(config.model, "model", lambda name: data.size(name) if name in _DATA_SIZES else None)
    if is_ours(config.model):
        for name in required(locate(config.model, "model")):
            if name in _DATA_SIZES and config.model.get(name) is None:
                raise _misfit(config, f"it needs model.{name}, which this data does not give")
    try:
        return instantiate(config.model, "model")
    except (ValueError, TypeError) as error:
        if not is_ours(config.model):
            raise
        raise UsageError(f"model={config.choices['model']}: {error}") from None


def _task(node: Mapping[str, Any], data: Data) -> Any:
    target = locate(node, "task")
    node = filled(node, "task", lambda name: data.size(name) if name in _DATA_SIZES else None)
    is_the_task = not isinstance(target, type) and len([name for name in required(target) if name not in node]) == 2
    task = instantiate({"_partial_": is_the_task, **node}, "task")
    if not callable(task):
        raise UsageError(f"task._target_={node['_target_']} must give something callable as task(model, batch).")
    return task


def _owned_by(task: Any) -> nn.Module:
    """The parameters and modules of a task that is not itself a module."""
    owned = nn.Module()
    for name, value in getattr(task, "__dict__", {}).items():
        if isinstance(value, nn.Module | nn.Parameter):
            setattr(owned, name, value)
        elif isinstance(value, Tensor) and not value.requires_grad:
            owned.register_buffer(name, value, persistent=False)
    return owned
