"""The check before a run: a few small forward passes that find mistakes, start lazy modules, and leave no trace."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from trainer.build import sums
from trainer.build.costs import count_activations, count_flops
from trainer.build.no_trace import leaving_no_trace, unsaved_modules
from trainer.config.instantiate import own_method
from trainer.config.schema import Config
from trainer.engine.auto_batch import is_out_of_memory
from trainer.engine.context import Context
from trainer.engine.learner import Learner
from trainer.engine.metrics import finalizes_rows
from trainer.engine.whole_batch import checked_rows
from trainer.errors import UsageError, passed_through_users_code
from trainer.loading.data import Data
from trainer.loading.seeding import derive, generator_states, seed_all
from trainer.parallel.device import using_tf32
from trainer.parallel.running_statistics import has_statistics
from trainer.torch_internals import BatchNorm, persistent_buffer_names


@dataclass(frozen=True)
class Preflight:
    """What the pass has shown. The defaults stand for a model that has not been tried."""

    count_per_sample: float = 1.0
    metrics: dict[str, Any] = field(default_factory=dict)
    collected: dict[str, Tensor] | None = None
    draws_globally: bool = False  # noise from a global generator, although dropout is off
    changing: list[str] = field(default_factory=list)  # the buffers and frozen parameters that a training pass changes
    couples_samples: bool = False  # found by the check, or declared by the task
    flops_per_sample: float = 0.0  # of a training pass; 0 if they cannot be counted
    activations_per_sample: float = 0.0  # in bytes; counted in a dry run only


def run_preflight(
    config: Config, learner: Learner, data: Data, inference: contextlib.AbstractContextManager[Any]
) -> Preflight:
    """`inference` is the strategy's context for calling the model."""
    (batch, ids), device, sizes = data.example, learner.device, data.splits.sizes
    new_context = functools.partial(Context, 0, config.train.max_steps or 1, False, "main", config.seed, ids, device)
    context, grad_modes = new_context(), set()
    context.collecting = bool(config.eval.metrics) or config.eval.predictions or finalizes_rows(learner.task)
    classes = sizes.get("num_classes") or sizes.get("vocab_size")
    is_discarded = config.dry_run and config.choices["model"] != "given"  # so its weights need no copy
    unsaved = unsaved_modules(learner)
    constant = set(learner.modules()) if is_discarded else unsaved
    learner.eval()
    with inference, contextlib.ExitStack() as cleanup:
        seed_all(derive("probe", config.seed), device.torch)
        try:
            if check_model := own_method(learner.task, "check_model"):  # the task may keep what it learns
                with leaving_no_trace(learner.model, constant), torch.no_grad():  # a graph would keep weights whole
                    check_model(learner.model, device.put(copy.deepcopy(batch)), classes)
            was_lazy = any(map(is_lazy, learner.modules()))
            cleanup.enter_context(leaving_no_trace(learner, constant))
            for layer in learner.given_in_eval:
                note = layer.register_forward_pre_hook(lambda m, _: grad_modes.add((m, torch.is_grad_enabled())))
                cleanup.enter_context(note)
            before = generator_states(device.torch)
            if learner.is_whole_batch:
                checked_rows(learner.score(copy.deepcopy(batch), new_context(), "encode")[1], len(ids))
            _, count, metrics = learner.score(copy.deepcopy(batch), context)
            _check_numbers(metrics)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            if passed_through_users_code(error) or is_out_of_memory(error):
                raise
            raise misfit(config, str(error).partition("\n")[0]) from None
        draws = not was_lazy and generator_states(device.torch) != before
        flops = count_flops(lambda: learner.score(copy.deepcopy(batch), new_context()))
        activations = count_activations(learner, data, device) if config.dry_run else 0.0
        couples = _couples_samples(config, learner, data)
        changing = _changing_state(learner, batch, new_context(), unsaved)
    per_sample = float(count) / len(ids) if 0 < float(count) < math.inf else 1.0
    learner.run_without_gradients = {layer for layer, _ in grad_modes if (layer, True) not in grad_modes}
    learner.changing_parameters = [p for p, names in learner.parameter_names().items() if {*names} & {*changing}]
    return Preflight(per_sample, metrics, context.collected, draws, changing, couples, flops / len(ids), activations)


def _check_numbers(metrics: Mapping[str, Any]) -> None:
    for name, value in metrics.items():
        try:
            torch.as_tensor(value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(
                f"The task's metric {name} is {value!r:.40}. Return a number or a tensor, or leave the metric out."
            ) from None


def is_batchnorm_without_statistics(module: nn.Module) -> bool:
    """Such a layer normalises by the batch in evaluation too."""
    return isinstance(module, BatchNorm) and module.running_mean is None


def _digest(tensor: Tensor) -> bytes:
    # Of a copy: NumPy's view would keep FSDP from freeing a gathered weight.
    flat = tensor.detach().flatten().to("cpu", copy=True)
    return hashlib.blake2b(flat.view(torch.uint8).numpy().data).digest()


def _changing_state(learner: Learner, batch: Any, context: Context, constant: Collection[nn.Module]) -> list[str]:
    """The buffers and frozen parameters that a pass in train mode changes. A model without any is not tried."""

    def state() -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, part in learner.named_parts():
            keys = [] if has_statistics(part) else persistent_buffer_names(part)
            keys += [
                key for key, p in part.named_parameters(recurse=False) if not p.requires_grad and part not in constant
            ]
            found |= {f"{name}.{key}".lstrip("."): getattr(part, key) for key in keys}
        return {name: tensor for name, tensor in found.items() if type(tensor) in (Tensor, nn.Parameter)}

    def checksums() -> dict[str, bytes]:
        return {name: _digest(tensor) for name, tensor in state().items()}

    if not (before := checksums()):
        return []
    learner.train_as_given()
    context.training = True
    with contextlib.suppress(Exception), torch.no_grad():  # two samples may be too few to train on
        learner.score(copy.deepcopy(batch), context, learner.micro_batch_stage)
    learner.eval()
    return [name for name, now in checksums().items() if before.get(name) != now]


def _couples_samples(config: Config, learner: Learner, data: Data) -> bool:
    is_declared, device = (
        learner.is_whole_batch or bool(getattr(learner.task, "per_micro_batch", False)),
        learner.device,
    )
    has_16_bits = any(p.dtype in (torch.float16, torch.bfloat16) for p in learner.parameters())

    def measure(phase: str, precision: str, rows: Sequence[int], data_key: int, noise_key: int) -> sums.Totals:
        seed_all(derive("sums", noise_key))  # for a stream's collate function
        batch, ids = data.trial_batch(rows, sums.SAMPLES, data_key)
        tensors = _tensors_of_samples(batch, len(rows))
        shapes = None if tensors is None else [tensor.shape[1:] for tensor in tensors]
        samples = [b"".join(_digest(tensor[row]) for tensor in tensors or ()) for row in range(len(rows))]
        seed_all(derive("sums", noise_key), device.torch)
        context = Context(0, config.train.max_steps or 1, False, phase, config.seed, ids, device)
        with dataclasses.replace(device, precision=precision).autocast():
            loss, count, metrics = learner(device.put(batch), context)
        totals = {name: torch.as_tensor(value).sum().item() for name, value in metrics.items()}
        per_sample = [name for name, value in metrics.items() if torch.as_tensor(value).shape[:1] == (len(rows),)]
        loss, totals = (float(loss), totals) if count else (0.0, {})
        return sums.Totals(loss, float(count), totals, shapes, samples, per_sample)

    def check(phase: str) -> bool:
        for precision in dict.fromkeys(["fp32", device.precision]):  # some models only run under autocast
            tolerance = 3e-2 if has_16_bits or precision != "fp32" else 1e-3
            trial = functools.partial(_or_no_verdict, functools.partial(measure, phase, precision))
            with contextlib.suppress(sums.NoVerdict):
                return sums.SumCheck(trial, tolerance).couples_samples(is_declared)
        return False

    with torch.no_grad(), using_tf32(False), contextlib.ExitStack() as hooks:
        for layer in filter(
            is_batchnorm_without_statistics, learner.modules()
        ):  # that is BatchNorm's coupling, not the task's
            hooks.enter_context(layer.register_forward_hook(lambda _, inputs, output: inputs[0].to(output.dtype)))
        return any([check(phase) for phase in ("main", *config.phases)]) or is_declared  # noqa: C419


def _tensors_of_samples(batch: Any, samples: int) -> list[Tensor] | None:
    """None if a part is no dense tensor with a row a sample, and so may yet be padded."""
    if isinstance(batch, Tensor):
        return [batch] if batch.shape[:1] == (samples,) and batch.layout == torch.strided else None
    if not isinstance(batch, Mapping | list | tuple):
        return None
    parts = [_tensors_of_samples(part, samples) for part in (batch.values() if isinstance(batch, Mapping) else batch)]
    return None if None in parts else [tensor for part in parts for tensor in part or ()]


def _or_no_verdict(measure: sums.Measure, *arguments: Any) -> sums.Totals:
    try:
        return measure(*arguments)
    except Exception as error:
        raise sums.NoVerdict from error


def misfit(config: Config, cause: str) -> UsageError:
    return UsageError(
        f"model={config.choices['model']} does not fit data={config.choices['data']}: {cause.rstrip('.')}. "
        "Choose a model for this kind of data, such as gpt for text, convnet for images or mlp for either."
    )


def is_lazy(module: Any) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()  # type: ignore[misc]
