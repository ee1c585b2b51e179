"""The model and the task as one module: everything that is trained and saved."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainer.config.instantiate import own_method, parameters
from trainer.engine.context import Context
from trainer.errors import UsageError
from trainer.loading.datasets import Deferred, PaddedRows
from trainer.parallel.batchnorm import NormSync
from trainer.parallel.buffers import Buffers
from trainer.parallel.compiling import Compiler
from trainer.parallel.device import Device
from trainer.parallel.running_statistics import has_statistics
from trainer.torch_internals import BatchNorm

_LENGTH_MULTIPLE = 64  # cuDNN's attention plans anew for each length
Scores = tuple[Tensor, Any, dict[str, Any]]  # the sum of the loss, what it counts, and the sums of other metrics


class Staged(NamedTuple):
    """A micro-batch on the device, with what the task's `on_host` has made of it."""

    batch: Any
    from_host: Any


class Learner(nn.Module):
    """Holds the model and the task, and its `forward` calls the task.

    DDP wraps this module, so a task may call the model any number of times or by any method. `task` is the user's
    object, and `task_module` holds its parameters.
    """

    task: Any

    def __init__(
        self, model: nn.Module, task: Any, device: Device, sync_batchnorm: bool, block_size: int | None
    ) -> None:
        """`block_size` is the length up to which rows of tokens may be padded."""
        super().__init__()
        self.model, self.device, self.block_size = model, device, block_size
        self.compiler, self.packs_rows = Compiler({}), False
        self.task_module = as_module(task)
        vars(self)["task"] = task  # not registered a second time
        self.norm_sync = NormSync(self, sync_batchnorm)
        self.is_whole_batch = bool(getattr(task, "is_whole_batch", False))
        self.saved_buffers = Buffers(self)
        self.micro_batch_stage = "encode" if self.is_whole_batch else ""
        self._context_keyword = _context_parameter(task)
        self._has_targets, self._on_host = own_method(task, "has_targets"), own_method(task, "on_host")
        self._check_targets = own_method(task, "check_targets")
        # If the whole model is in eval mode, as a pretrained one is, that does not make its submodules frozen.
        roots = [root for root in (model, self.task_module) if root.training]
        self._kept_in_eval: list[nn.Module] = []
        self.given_in_eval = {module for root in roots for module in root.modules() if not module.training}
        self.run_without_gradients: set[nn.Module] = set()  # of those, the ones seen to run only under no_grad
        self.gradient_probes: list[Tensor] = []  # a few trained parameters, which stand for all
        self.changing_parameters: list[Tensor] = []  # frozen ones that a pass changes, seen likewise

    def unregistered_parameters(self) -> list[Tensor]:
        """The bare parameters of a task that is not an `nn.Module`."""
        return [] if self.task is self.task_module else list(self.task_module.parameters(recurse=False))

    def rebind_task_buffers(self) -> None:
        """`.to()` replaces buffers, so point a task that is not an `nn.Module` at the new ones."""
        if self.task is not self.task_module:
            for name, buffer in self.task_module.named_buffers(recurse=False):
                task_attributes(self.task)[name] = buffer

    def forward(self, batch: Any, context: Context, stage: str = "") -> Any:
        """Returns `Scores`. A task over the whole batch also has the stages `encode` and, with its rows, `loss`."""
        if stage == "encode":  # a strategy takes a loss first
            return torch.zeros((), device=self.device.torch), self.task.encode(self.model, batch, context)
        gradients = [p.grad for p in self.gradient_probes]
        if stage == "loss":
            result = self.task.loss(self.model, batch, context)
        elif self._context_keyword is None:
            result = self.task(self.model, batch)
        elif self._context_keyword == "":
            result = self.task(self.model, batch, context)
        else:
            result = self.task(self.model, batch, **{self._context_keyword: context})
        if context.training and any(
            p.grad is not grad for p, grad in zip(self.gradient_probes, gradients, strict=True)
        ):
            raise UsageError(
                "The task changes the weights' gradients, by backward() or zero_grad(), and the trainer is adding "
                "those up. Take a gradient of your own with torch.autograd.grad, which leaves them alone."
            )
        if not (isinstance(result, tuple | list) and len(result) == 3 and isinstance(result[2], Mapping)):
            raise UsageError("A task must return (loss_sum, count, {metric: sum}). Correct yours.")
        loss, count, metrics = result
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UsageError("A task's loss_sum must be a tensor of one element: the sum over the batch.")
        if count is None or getattr(count, "numel", lambda: 1)() != 1:
            raise UsageError("A task's count must be one number: that of the terms in its loss_sum.")
        loss = loss.float() if loss.dtype in (torch.float16, torch.bfloat16) else loss  # 16 bits would round its weight
        # Detached, or DDP would wait for the gradients of whatever a metric depends on.
        return _scalar(loss), _scalar(_detached(count)), {name: _detached(value) for name, value in metrics.items()}

    def stage(self, batch: Any, training: bool = True) -> Staged:
        """Does all that the host has to do for a micro-batch, and puts it on the device."""
        if self._check_targets is not None:
            self._check_targets(batch)
        if isinstance(batch, PaddedRows) and self.packs_rows and training:
            batch = batch.joined(self.block_size)
        elif isinstance(batch, PaddedRows) and self.block_size and self.device.torch.type == "cuda":
            batch = batch.widened(_LENGTH_MULTIPLE, self.block_size)
        from_host = None if self._on_host is None else self.device.put(self._on_host(Deferred.finished(batch)))
        return Staged(Deferred.finished(self.device.put(batch)), from_host)

    def score(self, batch: Any, context: Context, stage: str = "", forward: Callable[..., Any] | None = None) -> Any:
        """Calls the task on a batch from the host or a staged one, directly or through a strategy's `forward`."""
        if stage != "loss":
            batch, context.from_host = batch if isinstance(batch, Staged) else self.stage(batch, context.training)
        with self.device.autocast():
            scores = (forward or self)(batch, context, stage)
        context.is_closed = True
        if stage != "encode" and isinstance(count := scores[1], Tensor) and count.device != scores[0].device:
            return scores[0], count.item(), scores[2]  # a GPU's kernels take a number, but not always a host's tensor
        return scores

    def roll_out(self, batch: Any, context: Context) -> tuple[list[Any], dict[str, Any]]:
        """Calls the task's `rollout` on a batch from the host. Returns its samples and its metrics."""
        with torch.no_grad(), self.device.autocast():
            result = self.task.rollout(self.model, Deferred.finished(self.device.put(batch)), context)
        context.is_closed = True
        match result:
            case list() as samples, Mapping() as metrics:
                for name in (name for name, value in metrics.items() if _may_be_a_mean(value)):
                    raise UsageError(f"The rollout's metric {name} has no count. Return a pair (sum, count) for it.")
                return samples, dict(metrics)
        raise UsageError("A task's rollout must return (a list of samples, {metric: (sum, count)}). Correct yours.")

    def has_targets(self, batch: Any) -> bool | None:
        """Whether this CPU batch has targets, if the task can say. None if only its count can tell."""
        if isinstance(batch, Staged):  # whoever has staged it has asked already
            return True
        return None if self._has_targets is None else bool(self._has_targets(batch))

    def train(self, mode: bool = True) -> "Learner":
        super().train(mode)
        for module in self._kept_in_eval:
            module.eval()
        return self

    def train_as_given(self) -> None:
        self.train()
        for module in self.given_in_eval:
            module.eval()

    def keep_frozen_parts(self, trained: Collection[Tensor]) -> list[str]:
        """From now on, frozen parts keep their statistics. Returns the names of the layers whose statistics stay.

        A part is frozen if none of its parameters is `trained`. It stays in eval mode if it was passed in eval mode.
        So does one that runs without gradients, and a norm layer whose parent was not passed in eval mode.
        """
        kept = set(self.run_without_gradients)
        for module in self.modules():
            if {p in trained for p in module.parameters()} == {False}:
                kept |= {module} if module in self.given_in_eval else set(filter(has_statistics, module.modules()))
            if module not in self.given_in_eval:
                kept |= set(filter(has_statistics, module.children())) & self.given_in_eval
        self._kept_in_eval = list(kept)
        self.train()
        return [name for name, module in self.named_parts() if has_statistics(module) and not module.training]

    def batchnorms(self) -> list[nn.Module]:
        """Those that normalise by their batch now."""
        return [module for module in self.modules() if isinstance(module, BatchNorm) and module.training]

    def named_parts(self) -> Iterator[tuple[str, nn.Module]]:
        yield from self.model.named_modules()
        yield from self.task_module.named_modules(prefix="task")

    def parameter_names(self) -> dict[Tensor, list[str]]:
        """Every parameter, with all the names that a config can match it by."""
        names: dict[Tensor, list[str]] = {}
        for module, prefix in ((self.model, ""), (self.task_module, "task")):
            for name, p in module.named_parameters(prefix, remove_duplicate=False):
                names.setdefault(p, []).append(name)
        return names


def _detached(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_detached, value))
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _may_be_a_mean(metric: Any) -> bool:
    """A rollout draws at random, so no repeated call could tell a mean from a sum. A whole number counts something."""
    return isinstance(metric, float | np.floating) or (isinstance(metric, Tensor) and metric.is_floating_point())


def _scalar(value: Any) -> Any:
    return value.reshape(()) if isinstance(value, Tensor) and value.ndim else value


def _context_parameter(task: Any) -> str | None:
    """The keyword under which the task takes a context, "" if by position, or None if it takes none.

    A third parameter with a default is a setting of the task, unless it is named `context`.
    """
    third = list(parameters(task.forward if isinstance(task, nn.Module) else task).values())[2:]
    for index, parameter in enumerate(third):
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            continue
        if parameter.default is Parameter.empty or (parameter.name == "context" and parameter.default is None):
            return parameter.name if index or parameter.kind is Parameter.KEYWORD_ONLY else ""
    return None


def as_module(task: Any) -> nn.Module:
    """The task, or if it is no module itself, one that holds its parameters and modules."""
    if isinstance(task, nn.Module):
        return task
    owned = nn.Module()
    for name, value in task_attributes(task).items():
        if isinstance(value, nn.Module | nn.Parameter):
            setattr(owned, name, value)
        elif isinstance(value, Tensor) and not value.requires_grad:
            owned.register_buffer(name, value, persistent=False)
    return owned


def task_attributes(task: Any) -> dict[str, Any]:
    """An object's attributes, or the keyword arguments that the config has bound to a function."""
    return task.keywords if isinstance(task, functools.partial) else getattr(task, "__dict__", {})
