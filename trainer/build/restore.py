"""Puts saved state into a built run: a checkpoint's, or the weights of `train.init_from`."""

import copy
import math
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainer.engine.metrics import Means, merged
from trainer.engine.rollout import Rollouts
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.stream import StreamBatches
from trainer.parallel.ranks import Ranks
from trainer.plan.run import plan_rollouts
from trainer.start.decide import Start
from trainer.start.resume import Resume, best_is_reset
from trainer.storage.download import local_copy
from trainer.storage.snapshot import lacks_anything, revived
from trainer.storage.weights import load_weights, read_weights


class Initial(NamedTuple):
    """What `train.init_from` names."""

    path: Path
    state: dict[str, Any]

    def load_into(self, model: nn.Module) -> list[str]:
        """A head for another number of classes stays as the model has built it. Returns the names of its tensors."""
        saved, own, classes = self.state["model"], model.state_dict(), len(self.state.get("class_names") or ())
        shapes = {
            name: (getattr(saved[name], "shape", ()), own[name].shape) for name in saved if _has_shape(own.get(name))
        }
        head = [name for name, (old, new) in shapes.items() if old[:1] == (classes,) != new[:1] and old[1:] == new[1:]]
        kept = copy.copy(saved)
        for name in head:
            del kept[name]
        load_weights(model, kept, f"train.init_from={self.path}", same_model=False, absent=head)
        return head


def _has_shape(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value)


def read_initial(start: Start, ranks: Ranks) -> Initial | None:
    if start.resume or (source := start.config.train.init_from) is None:
        return None
    try:
        with ranks.rank_zero_first():  # it may be a download
            return Initial(*read_weights(local_copy(source)))
    except UsageError as error:
        raise UsageError(f"train.init_from: {error}") from None


def load_raw_weights(state: TrainState, resume: Resume | None, initial: Initial | None) -> None:
    """Before there are optimizers and an EMA, which start from them."""
    learner, frozen_parts = state.learner, state.frozen_parts
    if resume:
        saved, source = resume.state, str(resume.path)
        load_weights(learner.model, saved["model"], source)
        load_weights(learner.task_module, saved["task"], source, absent=frozen_parts.left_out_of(saved, source))
    elif initial:
        head = initial.load_into(learner.model)
        state.notes.append(f"weights from {initial.path}")
        state.notes += [f"the number of classes has changed, so these start anew: {', '.join(head)}"] * bool(head)
        own, task = learner.task_module.state_dict(), initial.state.get("task") or {}
        absent = frozen_parts.keys_of(frozen_parts.unchanged()) - task.keys()  # a new run may have another teacher
        if own and task.keys() != own.keys() - absent:
            state.notes.append("the task's own weights are not in that file, and stay as the task has built them")
            initial.state["ema"] = None
        else:
            load_weights(learner.task_module, task if own else {}, f"train.init_from={initial.path}", False, absent)
            state.pretrained |= set(learner.task_module.parameters())


def restore(state: TrainState, resume: Resume | None, initial: Initial | None) -> None:
    """Opens the data at the run's position, and puts back all but the raw weights, which the run was built with."""
    _open_data(state, resume)
    if initial and state.config.eval.only:
        state.load_ema(initial.state)
    if resume is None:
        return
    saved, progress, is_trained = resume.state, state.progress, not state.config.eval.only
    state.load_ema(saved)
    if "training_weights" in saved:
        state.load_weights(saved["training_weights"] | {"frozen_parts": saved["frozen_parts"]}, str(resume.path))
    has_other_batches = progress.origin != saved["progress"].get("origin", progress.origin) or state.has_other_data
    for phase in state.phases:
        own = saved["phases"].get(phase.name, saved)
        phase.load_state_dict(own | {"spikes": []} if has_other_batches else own, resume.changed_settings)
        old, new = phase.schedule.lr_of(own["optimizer"]["param_groups"]), phase.schedule.lr()
        if is_trained and not math.isclose(old, new, rel_tol=1e-6):
            state.notes.append(f"the learning rate ({phase.label('lr')}) jumps from {old:.3g} to {new:.3g}")
    windows = saved["window"]
    if len(windows) != state.ranks.world_size:
        windows = [merged(windows), *({} for _ in range(state.ranks.world_size))]
    state.log_sums = Means(windows[state.ranks.rank])
    state.hooks.load_state_dict(saved["hooks"], progress.step, repeats_calls=not is_trained)
    if isinstance(state.source, StreamBatches) and "stream" in saved and is_trained and not state.has_other_data:
        is_complete, is_exact = not lacks_anything(saved["stream"]), state.config.checkpoint.exact_stream
        state.source.resume(revived(saved["stream"]), is_complete, is_exact)
    if progress.best and resume.best.group_size != state.evaluator.group_size:
        progress.best = None
        state.notes.append(best_is_reset("the loss is now evaluated in groups of another size", resume.best.step))
    if progress.best is None:
        progress.evaluations_since_best = 0


def _open_data(state: TrainState, resume: Resume | None) -> None:
    plan, position, rollout = state.plan, state.progress.position, state.config.train.rollout
    if rollout.samples:
        plan, position = plan_rollouts(plan, rollout), math.ceil(position / rollout.updates)
        state.rollouts = Rollouts(state, resume.state["rollout"] if resume and state.data.made else None)
    state.source = state.data.training_batches(plan, position)
