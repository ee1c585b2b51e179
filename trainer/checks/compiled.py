"""Compares the compiled blocks with the plain ones, by the loss and the gradient of a real micro-batch."""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trainer.engine.auto_batch import AnotherRankRanOut, is_out_of_memory
from trainer.engine.context import Contexts
from trainer.engine.learner import Learner
from trainer.engine.no_trace import leaving_no_trace, unsaved_modules
from trainer.engine.phase import Phase, train_only
from trainer.engine.state import TrainState
from trainer.engine.update import Updater
from trainer.errors import UsageError
from trainer.loading.data import Data
from trainer.loading.order import MicroBatch
from trainer.optim.dtypes import DTYPES
from trainer.parallel.strategy import Strategy

_TOLERANCES = {"fp32": 1e-3, "tf32": 1e-2, "bf16": 5e-2, "fp16": 2e-2}  # on the relative error of any one tensor
_TF32_EPS = 2.0**-10
_TIMES_THE_ROUNDING = 4


class _Failed(Exception):
    """The passes have failed on some rank, and all ranks know it."""

    def __init__(self, errors: Sequence[tuple[bool, str]]) -> None:
        super().__init__(errors[0][1])
        self.is_out_of_memory = all(is_memory for is_memory, _ in errors)


def compile_if_right(state: TrainState) -> None:
    """Turns the learner's compiler on if the config asks for it. All ranks call this, and it leaves no trace."""
    if not state.config.hardware.compile or state.config.eval.only or (fault := _fault(state)) is None:
        return
    if state.progress.compile_chosen_on is None:
        raise UsageError(f"hardware.compile=true cannot be used, since {fault}. Set hardware.compile=false.")
    state.notes.append(f"the model runs uncompiled, since {fault}")
    state.config = state.config.with_values({"hardware.compile": False})


def _fault(state: TrainState) -> str | None:
    learner, phases, strategy, step, seed = (
        state.learner,
        state.phases,
        state.strategy,
        state.progress.step,
        state.config.seed,
    )
    compiler, trained = learner.compiler, [p for phase in phases for p in phase.parameters]
    samples, fault = phases[0].plan.batch.micro, None
    with leaving_no_trace(learner, unsaved_modules(learner)):
        for phase in phases:
            train_only(phase.parameters_at(max(step, phase.start_step)), trained)
            contexts = Contexts(step, phases[0].plan.max_steps, True, phase.name, seed, 0, learner.device)
            while fault is None:
                try:
                    fault = _Trial(learner, phase, strategy, contexts).compare(state.data, samples)
                    break
                except _Failed as failure:
                    if failure.is_out_of_memory and samples > 1:
                        samples //= 2
                    else:
                        fault = f"{'compiling' if compiler.is_on else 'a trial pass'} failed with {failure}"
    train_only(trained, trained)
    compiler.is_on = compiler.forgives_errors = fault is None
    return fault


class _Trial:
    def __init__(self, learner: Learner, phase: Phase, strategy: Strategy, contexts: Contexts) -> None:
        self._learner, self._phase, self._strategy, self._contexts = learner, phase, strategy, contexts
        device = learner.device
        has_tf32 = device.torch.type == "cuda" and strategy.hardware.precision != "fp32"
        self._precision = "tf32" if device.precision == "fp32" and has_tf32 else device.precision

    def compare(self, data: Data, samples: int) -> str | None:
        """Returns how the compiled results differ, if they do."""
        compiler = self._learner.compiler
        batch, other = (data.trial_batch(range(n * samples, (n + 1) * samples), samples, 0) for n in (0, 1))
        compiler.is_on = False
        with compiler.recording_shapes() as other_shapes:
            self._results(other)
        with compiler.recording_shapes() as shapes:
            plain = {name: tensor.clone() for name, tensor in self._results(batch).items()}
        compiler.usual_shapes |= shapes & other_shapes
        compiler.is_on = True
        error, name = self._largest_error(self._results(batch), plain)
        if error <= _TOLERANCES[self._precision]:
            return None
        # Some models, such as a new ResNet, magnify any rounding. So see what that alone does to this one.
        compiler.is_on = False
        with self._rounded_otherwise():
            by_rounding, _ = self._largest_error(self._results(batch), plain)
        if error <= _TIMES_THE_ROUNDING * by_rounding:
            return None
        return f"compiled, {name} differs from the plain one by {error:.2g} of its size"

    def _results(self, batch: MicroBatch) -> dict[str, Tensor]:
        """The loss, and this rank's part of each gradient."""
        updater, strategy, failure = self._phase.updater, self._strategy, None
        with leaving_no_trace(self._learner, set(self._learner.modules())):
            try:
                sums = Updater.accumulate(updater, [copy.deepcopy(batch)], self._contexts, None).sums  # no CUDA graph
            except Exception as error:
                is_memory = is_out_of_memory(error) or isinstance(error, AnotherRankRanOut)
                first_line = str(error).strip().partition("\n")[0]
                failure = is_memory, f"{type(error).__name__}: {first_line:.200}".rstrip(".: ")
                is_agreed = isinstance(error, AnotherRankRanOut)
            has_failed = (failure and is_agreed) or strategy.any_rank_failed(failed_here=failure is not None)
        gradients = {f"the gradient of {name}": p.grad for p, name in updater.names.items() if p.grad is not None}
        if has_failed:
            raise _Failed(sorted(filter(None, strategy.ranks.all_gather(failure))))
        results = dict(zip(gradients, strategy.local_shards(list(gradients.values())), strict=True))
        return results | ({"the loss": sums[0][0]["loss"]} if sums else {})

    def _largest_error(self, found: dict[str, Tensor], plain: dict[str, Tensor]) -> tuple[float, str]:
        """Over all ranks. A gradient that is tiny beside the others is measured against those."""
        sizes = {name: float(tensor.norm()) for name, tensor in plain.items()}
        sizes = {name: size for name, size in sizes.items() if math.isfinite(size)}  # fp16 may overflow at first
        floor = 1e-2 * max((size for name, size in sizes.items() if name != "the loss"), default=0) + 1e-30
        errors = [(0.0, "")]
        for name, size in sizes.items():
            error = float((plain[name] - found.get(name, 0)).norm()) / (size + floor)
            errors.append((math.inf if math.isnan(error) else error, name))
        return max(self._strategy.ranks.all_gather(max(errors)))

    @contextlib.contextmanager
    def _rounded_otherwise(self) -> Iterator[None]:
        """Meanwhile each weight is off by about one rounding of the run's precision."""
        eps = _TF32_EPS if self._precision == "tf32" else torch.finfo(DTYPES[self._precision]).eps
        shards = self._strategy.local_shards([p for p in self._learner.parameters() if p.is_floating_point()])
        weights = [shard.detach() for shard in shards]
        kept = [weight.to("cpu", copy=True) for weight in weights]
        for weight in weights:
            weight.mul_(torch.empty_like(weight).uniform_(1 - eps, 1 + eps))
        try:
            yield
        finally:
            for weight, value in zip(weights, kept, strict=True):
                weight.copy_(value)
