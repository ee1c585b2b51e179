"""Compiling changes nothing: the compiled blocks give the loss and the gradient of the plain ones."""

import copy

from trainer.checks.passes import Failed, Values, gradients, largest_error, on_all_ranks, rounded_otherwise
from trainer.engine.context import Contexts
from trainer.engine.no_trace import leaving_no_trace, unsaved_modules
from trainer.engine.phase import Phase, train_only
from trainer.engine.state import TrainState
from trainer.engine.update import Updater
from trainer.errors import UsageError
from trainer.loading.order import MicroBatch

# For each precision, the relative error that any one tensor may have, and one rounding.
_LIMITS = {"fp32": (1e-3, 2**-23), "tf32": (1e-2, 2**-10), "bf16": (5e-2, 2**-7), "fp16": (2e-2, 2**-10)}
_TIMES_THE_ROUNDING = 4


def compile_if_right(state: TrainState) -> None:
    """Turns the learner's compiler on if the config asks for it. All ranks call this, and it leaves no trace."""
    if not state.config.hardware.compile or state.config.eval.only or (fault := _fault(state)) is None:
        return
    if state.progress.compile_chosen_on is None:
        raise UsageError(f"hardware.compile=true cannot be used, since {fault}. Set hardware.compile=false.")
    state.notes.append(f"the model runs uncompiled, since {fault}")
    state.config = state.config.with_values({"hardware.compile": False})


def _fault(state: TrainState) -> str | None:
    compiler, trained = state.learner.compiler, [p for phase in state.phases for p in phase.parameters]
    samples, fault = state.plan.batch.micro, None
    with leaving_no_trace(state.learner, unsaved_modules(state.learner)):
        for phase in state.phases:
            train_only(phase.parameters_at(max(state.progress.step, phase.start_step)), trained)
            while fault is None:
                try:
                    fault = _difference(state, phase, samples)
                    break
                except Failed as failure:
                    if failure.is_out_of_memory and samples > 1:
                        samples //= 2
                    else:
                        fault = f"{'compiling' if compiler.is_on else 'a trial pass'} failed with {failure}"
    train_only(trained, trained)
    compiler.is_on = compiler.forgives_errors = fault is None
    return fault


def _difference(state: TrainState, phase: Phase, samples: int) -> str | None:
    compiler, device = state.learner.compiler, state.learner.device
    contexts = Contexts(state.progress.step, state.plan.max_steps, True, phase.name, state.config.seed, 0, device)
    has_tf32 = device.torch.type == "cuda" and state.config.hardware.precision != "fp32"
    tolerance, eps = _LIMITS["tf32" if device.precision == "fp32" and has_tf32 else device.precision]

    def results(batch: MicroBatch) -> Values:
        with leaving_no_trace(state.learner, set(state.learner.modules())):  # Updater's own method makes no CUDA graph
            sums = on_all_ranks(
                state, lambda: Updater.accumulate(phase.updater, [copy.deepcopy(batch)], contexts, None)
            ).sums
        return gradients(state, phase) | ({"the loss": sums[0][0]["loss"]} if sums else {})

    batch, other = (state.data.trial_batch(range(n * samples, (n + 1) * samples), samples, 0) for n in (0, 1))
    compiler.is_on = False
    with compiler.recording_shapes() as other_shapes:
        results(other)
    with compiler.recording_shapes() as shapes:
        plain = {name: tensor.clone() for name, tensor in results(batch).items()}
    compiler.usual_shapes |= shapes & other_shapes
    compiler.is_on = True
    error, name = largest_error(state, results(batch), plain)
    if error <= tolerance:
        return None
    compiler.is_on = False
    with rounded_otherwise(state, eps):
        by_rounding, _ = largest_error(state, results(batch), plain)
    if error <= _TIMES_THE_ROUNDING * by_rounding:
        return None
    return f"compiled, {name} differs from the plain one by {error:.2g} of its size"
