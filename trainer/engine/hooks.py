"""Users' hooks: their two events, and the small view of the run that they are given."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.engine.learner import Learner
from trainer.engine.metrics import flat_numbers
from trainer.engine.requires_grad import RequiresGrad
from trainer.errors import UsageError
from trainer.loading.seeding import derive, seed_all
from trainer.parallel.ema_model import EmaModel
from trainer.parallel.failures import Failures
from trainer.parallel.strategy import Strategy
from trainer.storage.snapshot import on_host, revived
from trainer.tracking.tracker import EVALUATION_PREFIXES
from trainer.tracking.trackers import Trackers

EVENTS = ("after_update", "after_evaluation")
_ENGINE_NAMES = ("step", "train_seconds", "train/loss")


class RunView:
    """What a hook is given as `run`.

    `step` is the number of updates done, `folder` the run folder, and `metrics` has the latest value of each `train/*`
    and `val/*` metric. Only what rank 0 logs is recorded.
    """

    def __init__(
        self,
        step: int,
        metrics: Mapping[str, float],
        learner: Learner,
        ema_source: EmaModel | None,
        rank: int,
        trackers: Trackers,
    ) -> None:
        self.step, self.metrics, self.folder = step, dict(metrics), trackers.folder.path
        self.device, self.is_first_rank = learner.device.torch, rank == 0
        self._learner, self._ema_source, self._trackers = learner, ema_source, trackers
        self._ema_model: nn.Module | None = None
        self._is_in_eval = self._wants_stop = False
        self.logged: dict[str, float] = {}

    @property
    def model(self) -> nn.Module:
        """The model itself, in eval mode, so that calling it moves no statistics."""
        return self._in_eval().model

    @property
    def task(self) -> Any:
        """The task itself, in eval mode."""
        return self._in_eval().task

    @property
    def ema_model(self) -> nn.Module | None:
        """A second model with the averaged weights, or None without `train.ema_decay`."""
        if self._ema_source and self._ema_model is None:
            self._learner.train()  # which drops what a model caches in eval mode, or the copy would get that
            self._ema_model = self._ema_source.acquire()
            self._learner.train(not self._is_in_eval)
        return self._ema_model

    def log(self, values: Mapping[str, Any]) -> None:
        """Logs numbers under the names given."""
        numbers = flat_numbers(values)
        for name in numbers:
            if name in _ENGINE_NAMES or name.startswith(EVALUATION_PREFIXES):
                raise UsageError(
                    f"run.log cannot write {name}, which is the engine's. "
                    "Choose another name, or return the value from after_evaluation."
                )
        self.logged |= numbers
        self._trackers.log(self.step, numbers)

    def log_image(self, name: str, tensor: Tensor) -> None:
        """Logs an image (H, W) or (C, H, W), or a batch (N, C, H, W) as a grid. Floats are clamped to [0, 1]."""
        self._trackers.log_image(self.step, name, _pixels(torch.as_tensor(tensor).detach().cpu()))

    def log_text(self, name: str, text: str) -> None:
        """Logs a text."""
        self._trackers.log_text(self.step, name, str(text))

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Logs a table, whose cells are numbers, texts, or uint8 arrays (H, W, C)."""
        self._trackers.log_table(self.step, name, columns, rows)

    def stop(self) -> None:
        """Finishes the run early, on all ranks: it is evaluated, saved and tested as at its last update."""
        self._wants_stop = True

    def _in_eval(self) -> Learner:
        """Only on request: most updates have no use for it, and a large model takes a while to switch."""
        if not self._is_in_eval:
            self._learner.eval()
            self._is_in_eval = True
        return self._learner

    def _restore(self) -> None:
        """Frees the EMA model, and returns to train mode."""
        if self._ema_source and self._ema_model is not None and self._ema_source.release():
            self._ema_model = None
        if self._is_in_eval:
            self._learner.train()
            self._is_in_eval = False


class Hooks:
    """Calls the hooks in order, on every rank, without gradients and with random generators seeded for each call."""

    def __init__(self, hooks: Mapping[str, Any], seed: int, strategy: Strategy, flags: RequiresGrad) -> None:
        self.by_name, self._seed, self._strategy, self._ranks = hooks, seed, strategy, strategy.ranks
        self._flags = flags
        self._listeners = {e: [name for name, hook in self.by_name.items() if hasattr(hook, e)] for e in EVENTS}
        # For each event and hook, the step of its last call and what it returned. A resumed run repeats no call.
        self._done: dict[str, tuple[int, dict[str, float]]] = {}
        self.stopped_by: str | None = None

    def listens_to(self, event: str) -> bool:
        return bool(self._listeners[event])

    def call(self, event: str, run: RunView) -> dict[str, float]:
        """Returns the `val/*` metrics that rank 0's hooks have returned."""
        results: dict[str, float] = {}
        for name in self._listeners[event]:
            if self._done.get(key := f"{event}/{name}", (-1,))[0] != run.step:
                self._done[key] = run.step, self._call(event, name, run)
            results |= self._done[key][1]
            run.metrics |= results
        return results

    def _call(self, event: str, name: str, run: RunView) -> dict[str, float]:
        failures, results = Failures(self._ranks), {}
        seed_all(derive("hook", self._seed, name, event, run.step), run.device)
        guard = self._strategy.forbid_partial_reads()
        with failures.catching(f"hooks.{name}.{event}"), self._strategy.inference(), torch.no_grad(), guard:
            returned = getattr(self.by_name[name], event)(run)
            if event == "after_evaluation" and returned is not None:
                if not isinstance(returned, Mapping):
                    raise UsageError(f"it returned a {type(returned).__name__}. Return a dict of numbers, or nothing.")
                results = flat_numbers(returned, "val/")
        run._restore()
        if not failures:
            with failures.catching(f"hooks.{name}.{event}"):
                self._flags.check()
        has_failed, wants_stop = self._ranks.all_reduce_max([bool(failures), run._wants_stop])
        if has_failed:
            failures.raise_on_all_ranks()
        if wants_stop:
            self.stopped_by = self.stopped_by or f"hooks.{name}"
        return self._ranks.broadcast(results) if event == "after_evaluation" else results

    def own_states(self) -> dict[str, Any]:
        return {name: hook.state_dict() for name, hook in self.by_name.items() if hasattr(hook, "load_state_dict")}

    def state_dict(self) -> dict[str, Any]:
        """All ranks call this, and rank 0's result has every rank's states."""
        return {
            "names": list(self.by_name),
            "done": self._done,
            "ranks": self._ranks.gather(on_host(self.own_states())),
        }

    def load_state_dict(self, state: Mapping[str, Any], step: int, repeats_calls: bool) -> None:
        """On another number of ranks, each gets rank 0's states. A new hook is first called after the next update."""
        if not repeats_calls:
            self._done = {f"after_update/{name}": (step, {}) for name in self.by_name.keys() - state["names"]}
            self._done |= state["done"]
        states = state["ranks"][self._ranks.rank if len(state["ranks"]) == self._ranks.world_size else 0]
        for name in states.keys() & self.by_name.keys():
            hook = self.by_name[name]
            hook.load_state_dict(revived(states[name], hook.state_dict(), self._strategy.device.torch))


def _pixels(images: Tensor) -> np.ndarray:
    from torchvision.utils import make_grid

    batch = images[(None,) * (4 - images.ndim)]  # (N, C, H, W)
    if not 2 <= images.ndim <= 4 or batch.shape[1] not in (1, 3, 4) or not batch.numel():
        raise UsageError(
            f"run.log_image got shape {tuple(images.shape)}. "
            "Give (H, W), (C, H, W) or (N, C, H, W), with 1, 3 or 4 channels."
        )
    if batch.dtype != torch.uint8:
        batch = (batch.float().nan_to_num().clamp(0, 1) * 255).round().byte()
    grid = make_grid(batch)[: batch.shape[1]]  # it turns one channel into three
    return grid.permute(1, 2, 0).contiguous().numpy()  # (H, W, C)
