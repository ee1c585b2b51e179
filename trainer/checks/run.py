"""The checks in their order. All ranks call them."""

from collections.abc import Callable

from trainer.build.restore import Initial
from trainer.checks import evaluation, held_out, inputs, resume, split, weights
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.parallel.failures import ErrorOnAllRanks
from trainer.start.decide import Start


class LateFinding(ErrorOnAllRanks, UsageError):
    """A mistake that shows only in mid-run. The loop saves before it passes this on."""


def check_data(state: TrainState, start: Start, initial: Initial | None) -> None:
    """Before the model is built."""
    config, data, batch = state.config, state.data, state.plan.batch
    parent = start.resume.state if start.resume else initial.state if initial else None
    if start.resume and not start.resume.changed_data_keys():
        resume.check_same_data(state, start.resume)
    elif parent:
        inputs.check_same_meaning(state, parent, is_branch=start.resume is not None)
    if start.resume:
        resume.check_updates_are_left(state, start.resume)
    resume.note_unrepeatable_stream(state)
    held_out.check_held_out(state, parent, is_same_run=bool(start.resume and start.resume.in_place))
    if getattr(data.train, "is_split_by_rank", False) and batch.effective < batch.ranks:
        raise UsageError(f"train.effective_batch_size={batch.effective} leaves a rank's stream unread. Raise it.")
    if config.train.batch_size == "auto":
        state.strategy.check_can_retry()
    inputs.check_model_takes_data(state)


def check_parts(state: TrainState, start: Start) -> None:
    """Of the built run, without calling its model."""
    weights.check_gradients_are_dense(state)
    resume.check_hooks(state)
    if not state.config.eval.only:
        if start.is_open("task."):
            resume.check_task_state(state)
        weights.check_learning_rates(state, start)
        inputs.check_data_sees_the_weights(state)
        split.check_micro_batches(state)
        resume.check_can_be_saved(state)


def check_passes(state: TrainState, start: Start) -> None:
    """Of what its model and its task do with real samples."""
    split.check_sums(state, start.resume)
    weights.check_leaves(state)
    evaluation.check_evaluation(state)


def repeated_checks(state: TrainState, say: Callable[[str], None]) -> Callable[[], None]:
    """Returns what to call after updates 1, 2, 4, 8 and so on, since training may bring out what its start has not."""
    task_state = resume.TaskState(state)

    def check_again() -> None:
        step = state.progress.step
        for note in filter(None, (weights.without_gradients(state) if step == 1 else None, task_state.unsaved())):
            say(note)
        weights.watch_leaves(state)
        try:
            weights.check_replicas_agree(state)
            if split.is_split(state):
                split.check_training(state, range(8 * step, 8 * step + 1))
        except UsageError as error:
            raise LateFinding(f"{error} The run is saved.") from None

    return check_again
