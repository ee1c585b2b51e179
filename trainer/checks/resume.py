"""A resume is the same run: it has the same data, has updates left to make, and all of its state can be saved."""

from torch import nn

from trainer.config.changes import START_ANEW
from trainer.config.schema import Role
from trainer.engine.attributes import Attributes
from trainer.engine.hooks import EVENTS
from trainer.engine.learner import task_attributes
from trainer.engine.phase import config_key
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.fingerprint import hashes_of_stream
from trainer.loading.stream import Stream
from trainer.start.resume import Resume
from trainer.storage.snapshot import SAVED_TYPES, unsaveable


def check_same_data(state: TrainState, resume: Resume) -> None:
    data, saved = state.data, resume.state
    if not data.has_fingerprint(saved["data_fingerprint"]):
        raise UsageError(
            f"Cannot resume: the data set (data={state.config.choices['data']}) has changed. Its fingerprint was "
            f"'{saved['data_fingerprint']}' and is '{data.fingerprint}'. Restore it, or {START_ANEW}"
        )
    replaced = resume.changes.of(Role.TRAINING)  # as one of `data.val_sets` may be
    for key in [] if state.config.eval.only else data.changed_sets(saved["fingerprints"]):
        if not any(change.startswith(f"{key}.") for change in replaced):
            raise UsageError(f"Cannot resume: the samples of {key} have changed. Restore them, or {START_ANEW}")


def note_unrepeatable_stream(state: TrainState) -> None:
    """Now, and not when the job is pre-empted."""
    stream, again = state.data.train, state.data.sample_hashes.get("data.train")
    is_exact = state.config.checkpoint.exact_stream
    if isinstance(stream, Stream) and is_exact and again not in (None, hashes_of_stream(stream.first)):
        state.notes.append("the stream differs at each reading, so a resume needs checkpoint.exact_stream=false")


def check_updates_are_left(state: TrainState, resume: Resume) -> None:
    """Only a new test set needs none."""
    step, max_steps, changes = state.progress.step, state.plan.max_steps, resume.changes
    if state.config.eval.only or step < max_steps:
        return
    if step > max_steps or not resume.in_place:
        raise UsageError(
            f"{resume.path} is at step {step}, and the run ends at {max_steps}. Raise train.max_steps to go on."
        )
    keys = [*changes.of(Role.SCHEDULE, Role.TRAINING), *{"eval.predictions"} & changes.values.keys()]
    has_new_test = any(key.startswith("data.test") for key in keys)
    served = ("train.max_", "data.test", "eval.metrics.", "eval.predictions") if has_new_test else "train.max_"
    for key in (key for key in keys if not key.startswith(served)):
        hint = ", or add eval.only=true" if key.startswith(("eval.", "data.", "hooks.")) else ""
        raise UsageError(f"{key} has no effect: the run has done its {step} updates. Raise train.max_steps too{hint}.")


def check_task_state(state: TrainState) -> None:
    learner = state.learner
    if learner.task is not learner.task_module and hasattr(learner.task, "load_state_dict"):
        raise UsageError(
            "The task has load_state_dict(), but is no torch.nn.Module, so a resume would not restore its state. "
            "Make it one, with its state in buffers or in get_extra_state()."
        )


class TaskState:
    """Watches a task's plain attributes, which no checkpoint holds."""

    def __init__(self, state: TrainState) -> None:
        task, module = state.learner.task, state.learner.task_module
        has_own_way = type(module).get_extra_state is not nn.Module.get_extra_state
        ramped = {ramp.key for ramp in state.ramps}
        self._names = [
            name
            for name, value in ({} if has_own_way else task_attributes(task)).items()
            if not (
                name.startswith("_") or name == "training" or f"task.{name}" in ramped or isinstance(value, nn.Module)
            )
        ]
        self._own = task_attributes(task)
        self._before = Attributes({"task": (values := {name: self._own[name] for name in self._names})}, longest=1000)
        self._values = values

    def unsaved(self) -> str | None:
        """A warning, the first time that one of them has changed. It may be only a record, so it is no error."""
        self._values.update({name: self._own.get(name) for name in self._names})
        if not (self._names and (name := self._before.changed())):
            return None
        self._names = []
        return (
            f"Warning: {name} changes during training, but is not saved, so a resume would start it anew. If the loss "
            "depends on it, make the task an nn.Module that keeps it in a buffer or in get_extra_state()."
        )


def check_hooks(state: TrainState) -> None:
    for name, hook in state.hooks.by_name.items():
        if not any(hasattr(hook, event) for event in EVENTS):
            raise UsageError(
                f"hooks.{name} is a {type(hook).__name__}, which has neither after_update(run) nor "
                "after_evaluation(run). Give it one of the two."
            )
        if hasattr(hook, "load_state_dict") and not hasattr(hook, "state_dict"):
            raise UsageError(f"hooks.{name} has load_state_dict(), but no state_dict() to save. Give it both.")


def check_can_be_saved(state: TrainState) -> None:
    """Before the first update, so that no run ends with a checkpoint that lacks a part."""
    parts = {
        "model": state.learner.model.state_dict(),
        "task": state.learner.task_module.state_dict(),
        "hooks": state.hooks.own_states(),
        **{config_key(phase.name, "optimizer"): phase.optimizer.state_dict() for phase in state.phases},
    }
    for value in unsaveable(parts):
        raise UsageError(
            f"A checkpoint cannot hold {value}. Have state_dict() or get_extra_state() return {SAVED_TYPES}."
        )
