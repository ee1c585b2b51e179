"""Replays an update of one micro-batch as one CUDA graph, which gives the plain update's result bit for bit."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.engine.attributes import Attributes
from trainer.engine.capturable import Watch, python_state, undeclared_part
from trainer.engine.context import Contexts
from trainer.engine.learner import Learner, Staged
from trainer.engine.metrics import as_pair
from trainer.engine.update import Update, Updater
from trainer.errors import RunError, UsageError
from trainer.loading.order import MicroBatch, Passes
from trainer.nested import layout_of, map_tensors
from trainer.torch_internals import has_step_hooks
from trainer.tracking import stopwatch

_PLAIN_UPDATES = 3  # before a capture. The first fills caches, and the others are watched
_MOST_LAYOUTS, _PATIENCE = 256, 100
_MOST_MEMORY = 0.4  # of the GPU's. A graph keeps its memory, so evaluations and plain updates need as much again

Inputs = tuple[Staged, Tensor | None]  # a micro-batch on the GPU, and the keys of its context's noise


@dataclass
class _Graph:
    graph: Any
    layout: Hashable
    inputs: list[Tensor]  # what a replay reads
    update: Update  # and what it writes, beside the weights
    gradients: list[Tensor | None]


@dataclass(eq=False)
class GraphUpdater(Updater):
    """Makes plain updates until one shape of batch has come a few times, and replays that one from then on.

    The graph holds the optimizer's step too, unless that needs the host. It is captured anew when anything that it has
    frozen is changed between two updates, as by a hook.
    """

    learner: Learner
    is_required: bool  # by `hardware.cuda_graph=true`: what cannot be captured is then an error
    step_needs_host: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._graph: _Graph | None = None
        self._state: Attributes | None = None
        self._conditions: Any = None
        self._settings: Any = None
        self._steady_updates = 0  # since the optimizer's settings have changed, other than its learning rates
        self._watches: dict[Hashable, list[Watch | None]] = {}  # of the plain updates, by their layout
        self._unknown_count = False  # whether the host must read the count to learn of an empty update
        self._has_given_up = self._has_noise = False
        self._changes_in_a_row = self._plain_in_a_row = 0

    def accumulate(self, passes: Passes, contexts: Contexts, stop_request: Callable[[], int] | None) -> Update:
        (own,) = passes
        assert own is not None
        has_targets = self.learner.has_targets(own.data)
        if self._has_given_up or has_targets is False or stopwatch.is_running():
            return super().accumulate(passes, contexts, stop_request)
        changed = self._forget_if_changed()
        restore_buffers = self.buffers.snapshot() if has_targets is None else None
        inputs = self.learner.stage(own.data), contexts.sample_keys(own.sample_ids) if self._has_noise else None
        update = self._replay_or_run(inputs, own.sample_ids, contexts)
        if has_targets is None:
            ((_, count),) = update.sums or [({}, 0)]
            self._unknown_count |= isinstance(count, Tensor)
            update.sums, update.restore_buffers = update.sums if count > 0 else [], restore_buffers
        self._plain_in_a_row = 0 if self._graph else self._plain_in_a_row + 1
        if self._changes_in_a_row > _PLAIN_UPDATES:
            update.note = (
                f"No CUDA graph is replayed while {changed} changes in every update. Keep it in a tensor and change "
                "that in place, as a ramp does by itself for a task that has capturable = True."
            )
        elif self.is_required and self._plain_in_a_row == _PATIENCE:
            update.note = "No CUDA graph is replayed yet, since the batches differ in shape or in Python values."
        return update

    def step(self, update: Update, stop_request: Callable[[], int]) -> None:
        if update.is_stepped:
            update.stop = stop_request()
        else:
            super().step(update, stop_request)

    def _forget_if_changed(self) -> str | None:
        """Drops the graph if it no longer stands for a plain update. Returns the name of what has changed."""
        settings = [{**group, "lr": None, "params": None} for group in self.optimizer.param_groups]
        self._settings, self._steady_updates = settings, self._steady_updates + 1 if settings == self._settings else 0
        conditions = [p.requires_grad for p in self.names], self.loss_scale and self.loss_scale.value
        changed = None if self._state is None else self._state.changed()
        self._changes_in_a_row = self._changes_in_a_row + 1 if changed else 0
        if changed or conditions != self._conditions:
            self._conditions, self._watches = conditions, {}
            self._graph, self._state = None, python_state(self.learner)
        if self._graph and self._graph.update.is_stepped != self._can_capture_step():
            self._graph = None
        return changed

    def _can_capture_step(self) -> bool:
        reasons = self.step_needs_host, self._unknown_count, self.loss_scale, self.spikes
        needs_host = any(reasons) or has_step_hooks(self.optimizer)
        return self.rates is not None and not needs_host and self._steady_updates >= _PLAIN_UPDATES

    def _replay_or_run(self, inputs: Inputs, sample_ids: np.ndarray, contexts: Contexts) -> Update:
        tensors, layout = layout_of(inputs)
        if self._graph is None and len(self._watches.get(layout, ())) == _PLAIN_UPDATES:
            self._graph = self._capture(inputs, sample_ids, contexts)
        if (graph := self._graph) is None or graph.layout != layout:
            return self._run(inputs, layout, sample_ids, contexts)
        torch._foreach_copy_(graph.inputs, tensors)
        if graph.update.is_stepped and self.rates is not None:
            self.rates.upload()
        contexts.seed_for(0)
        graph.graph.replay()
        for p, gradient in zip(self.names, graph.gradients, strict=True):
            p.grad = gradient  # a plain update has replaced them, perhaps
        return replace(graph.update)

    def _passes(self, inputs: Inputs, sample_ids: np.ndarray, contexts: Contexts) -> Update:
        return super().accumulate([MicroBatch(inputs[0], sample_ids)], replace(contexts, keys=inputs[1]), None)

    def _run(self, inputs: Inputs, layout: Hashable, sample_ids: np.ndarray, contexts: Contexts) -> Update:
        """A plain update, which is watched if a capture may follow it."""
        assert self._state is not None
        if len(self._watches) > _MOST_LAYOUTS:
            self._watches.clear()
        earlier = self._watches.setdefault(layout, []) if self._graph is None else []
        if not earlier:
            update, watch = self._passes(inputs, sample_ids, contexts), None
            if self._state.changed():
                self._graph, self._state = None, python_state(self.learner)
        else:
            with (watch := Watch(self.learner)).watching(contexts, self._state):
                update = self._passes(inputs, sample_ids, replace(contexts, seed_all=watch.seed))
            for sums, count in update.sums:
                values = [part for metric in sums.values() for part in as_pair(metric, count)]
                numbers = [repr(value) for value in values if not getattr(value, "is_cuda", False)]
                watch.calls.append(("", "the task's count or metrics", numbers))
            if earlier[-1] is not None:
                watch.compare(earlier[-1])
            update.note = watch.finding and self._give_up(watch.finding)
        earlier.append(watch)
        self._has_noise |= any(context.has_drawn for context in contexts.made)
        return update

    def _give_up(self, cause: str) -> str:
        if self.is_required:
            raise UsageError(
                f"hardware.cuda_graph=true cannot replay this update, since {cause}. A replay runs no Python, and "
                "would freeze that. Compute it on the GPU, from the batch, the context's noise or a ramp; or set "
                "hardware.cuda_graph=false."
            )
        self._has_given_up, self._watches = True, {}
        return f"The updates are not replayed as a CUDA graph, since {cause}."

    def _capture(self, inputs: Inputs, sample_ids: np.ndarray, contexts: Contexts) -> _Graph | None:
        device = self.learner.device.torch
        if not self.is_required:
            memory = torch.cuda.max_memory_allocated(device) / torch.cuda.get_device_properties(device).total_memory
            self._has_given_up = memory > _MOST_MEMORY or undeclared_part(self.learner) is not None
            if self._has_given_up:
                return None
        inputs, graph = map_tensors(inputs, torch.clone), torch.cuda.CUDAGraph()
        tensors, layout = layout_of(inputs)
        for p in self.names:
            p.grad = None
        try:
            # A loader's thread may pin memory meanwhile, which the default mode forbids.
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
                update = self._passes(inputs, sample_ids, replace(contexts, seed_all=lambda *_: None))
                if self._can_capture_step():
                    super().step(update, lambda: 0)
                    update.is_stepped = True
        except RuntimeError as error:
            cause = str(error.__context__ or error).strip().splitlines()[0].rstrip(".")
            raise RunError(f"Capturing a CUDA graph failed: {cause}. Set hardware.cuda_graph=false.") from error
        return _Graph(graph, layout, tensors, update, [p.grad for p in self.names])
