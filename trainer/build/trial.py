"""Tries the model and the task on a small batch, to learn what the rest is built from. It leaves no trace."""

import contextlib
import copy
import functools
import hashlib
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from trainer.build.costs import count_flops
from trainer.build.rollout import try_rollout
from trainer.config.instantiate import own_method
from trainer.config.schema import Config
from trainer.engine.auto_batch import is_out_of_memory
from trainer.engine.context import Context
from trainer.engine.learner import Learner
from trainer.engine.metrics import check_numbers, finalizes_rows
from trainer.engine.no_trace import leaving_no_trace, unsaved_modules
from trainer.engine.state import TrainState, TrialPass
from trainer.engine.whole_batch import checked_rows
from trainer.errors import UsageError, passed_through_users_code
from trainer.loading.seeding import derive, generator_states, seed_all
from trainer.parallel.running_statistics import has_statistics
from trainer.torch_internals import BatchNorm, persistent_buffer_names


def try_learner(state: TrainState, inference: contextlib.AbstractContextManager[Any] | None = None) -> TrialPass:
    """`inference` replaces the strategy's context for calling the model, before that has the model."""
    try_rollout(state, is_distributed=inference is None, is_last_try=True)
    config, learner, data = state.config, state.learner, state.data
    (batch, ids), device, sizes = data.example, learner.device, data.splits.sizes
    new_context = functools.partial(Context, 0, config.train.max_steps or 1, False, "main", config.seed, ids, device)
    context, grad_modes = new_context(), set()
    context.collecting = bool(config.eval.metrics) or config.eval.predictions or finalizes_rows(learner.task)
    classes = sizes.get("num_classes") or sizes.get("vocab_size")
    constant = unsaved_modules(learner)
    learner.eval()
    with inference or state.strategy.inference(), contextlib.ExitStack() as cleanup:
        seed_all(derive("probe", config.seed), device.torch)
        try:
            if check_model := own_method(learner.task, "check_model"):  # the task may keep what it learns
                with leaving_no_trace(learner.model, constant), torch.no_grad():  # a graph would keep weights whole
                    check_model(learner.model, device.put(copy.deepcopy(batch)), classes)
            cleanup.enter_context(leaving_no_trace(learner, constant))
            for layer in learner.given_in_eval:
                note = layer.register_forward_pre_hook(lambda m, _: grad_modes.add((m, torch.is_grad_enabled())))
                cleanup.enter_context(note)
            before = generator_states(device.torch)
            if learner.is_whole_batch:
                checked_rows(learner.score(copy.deepcopy(batch), new_context(), "encode")[1], len(ids))
            loss, count, metrics = learner.score(copy.deepcopy(batch), context)
            has_graph, loss = loss.requires_grad, None
            check_numbers(metrics)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            if passed_through_users_code(error) or is_out_of_memory(error):
                raise
            raise misfit(config, str(error).partition("\n")[0]) from None
        draws = generator_states(device.torch) != before
        flops = count_flops(lambda: learner.score(copy.deepcopy(batch), new_context()))
        changing = _changing_state(learner, batch, new_context(), constant)
    is_repeatable = data.made is None  # a resumed run must find the same number, and a rollout has other weights then
    per_sample = float(count) / len(ids) if is_repeatable and 0 < float(count) < math.inf else 1.0
    learner.run_without_gradients = {layer for layer, _ in grad_modes if (layer, True) not in grad_modes}
    learner.changing_parameters = [p for p, names in learner.parameter_names().items() if {*names} & {*changing}]
    per_sample, flops = state.ranks.broadcast((per_sample, flops / len(ids)))
    return TrialPass(per_sample, metrics, context.collected, draws, changing, has_graph, flops)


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


def misfit(config: Config, cause: str) -> UsageError:
    return UsageError(
        f"model={config.choices['model']} does not fit data={config.choices['data']}: {cause.rstrip('.')}. "
        "Choose a model for this kind of data, such as gpt for text, convnet for images or mlp for either."
    )


def is_lazy(module: Any) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()  # type: ignore[misc]
