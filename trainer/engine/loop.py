"""The training loop. It makes every decision, and is the same for one rank or many, a new run or a resumed one."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainer.engine.auto_batch import fit_into_memory
from trainer.engine.context import Contexts
from trainer.engine.diagnostics import DataWait, Speedometer, measure_update
from trainer.engine.hooks import RunView
from trainer.engine.metrics import Means, flat_numbers, means_of, merged, unknown_metric
from trainer.engine.phase import Phase, train_only
from trainer.engine.state import TrainState
from trainer.engine.update import Update
from trainer.errors import RunError
from trainer.loading.data import HeldOut
from trainer.loading.seeding import derive, seed_all
from trainer.parallel.failures import ErrorOnAllRanks
from trainer.parallel.stop import Stop
from trainer.storage.run_folder import RunFolder
from trainer.storage.writer import CheckpointWriter
from trainer.tracking.profile import Profile
from trainer.tracking.tracker import EVALUATION_PREFIXES
from trainer.tracking.trackers import Trackers

_DEBUG_UPDATES = 2
_MEANS = ("train/", "rollout/")


class Loop:
    """Trains one run. All ranks take the same steps in the same order; only rank 0's `trackers` keep anything.

    Each of `train` and `evaluate_only` returns the stop code, or 0 if the run has finished.
    """

    def __init__(
        self, state: TrainState, trackers: Trackers, writer: CheckpointWriter, overrides: list[str], stop: Stop
    ) -> None:
        self._state, self._config, self._progress = state, state.config, state.progress
        self._strategy, self._ranks, self._device = state.strategy, state.ranks, state.strategy.device
        self._trackers, self._writer, self._overrides, self._stop_request = trackers, writer, overrides, stop
        self._trained = [p for phase in state.phases for p in phase.parameters]
        self._step_keys = {phase.name: derive("step", state.config.seed, phase.name) for phase in state.phases}
        self._starts = {step for phase in state.phases for step in phase.starts.values()}
        mfu_per_sample = state.trial.flops_per_sample / (
            (self._device.peak_flops() or math.inf) * self._ranks.world_size
        )
        self._speed = Speedometer(state.progress.train_seconds, state.data.fixed_tokens, mfu_per_sample)
        self._data_wait = DataWait(state.data.may_want_workers, self._device.torch, trackers.say)
        self._stop_code = 0  # on which all ranks have agreed
        self._has_unsaved_best = False
        objective = state.config.eval.metric  # train/loss stands in where there is nothing to evaluate
        self._judges_by_training = objective != "train/loss" and not objective.startswith(EVALUATION_PREFIXES)

    def train(self, check_again: Callable[[], None]) -> int:
        config, progress, state = self._config, self._progress, self._state
        to_profile = state.plan.max_steps - progress.step if config.profile else 0
        profile = Profile(to_profile, self._device.torch, self._ranks, self._trained, self._trackers)
        first_step = progress.step + 1
        self._follow_step()
        try:
            if progress.step:  # a run that was stopped here may have left these undone
                self._call_hooks_and_evaluate()
                self._save(step_checkpoint=False)
            elif state.evaluates_at_start:
                self._evaluate_at_start()
            while not (self._is_finished() or self._stop_code):
                # The start of this update's line of metrics, or None if it logs none.
                line = self._scheduled_values() if self._logs(progress.step + 1) else None
                update = profile.around(self._update, line)
                if update.skipped:
                    continue
                progress.step += 1
                if state.ema is not None:
                    state.ema.update()
                self._follow_step()
                self._trackers.advance(progress.step)
                if line is not None:
                    self._log(line | {"grad_norm": update.grad_norm()})
                elif progress.step == first_step:  # it has compiled, tuned kernels and started the workers
                    self._speed.restart()
                self._call_hooks_and_evaluate()
                if not (self._is_finished() or self._stop_code):
                    periods = config.checkpoint.every, config.checkpoint.keep_every
                    self._save(step_checkpoint=any(self._is_due(every, progress.step) for every in periods))
                    if progress.step.bit_count() == 1:  # 1, 2, 4, 8, ...
                        with self._speed.paused():
                            check_again()
        except ErrorOnAllRanks:
            self._save(step_checkpoint=True)
            self._writer.wait()
            raise
        finally:
            profile.close()
        if not self._stop_code and progress.step not in progress.finished_at:
            progress.finished_at.append(progress.step)
        self._save(step_checkpoint=True)
        self._writer.wait()
        if config.train.debug == "fast":
            self._load_again()
        if not self._stop_code:
            best_is_earlier = progress.best and progress.best["step"] != progress.step
            self._test(self._trackers.folder if best_is_earlier else None)
        return self._stop_code

    def evaluate_only(self, source: RunFolder | None) -> int:
        """`source` is the run folder that the weights came from, or None if they came from one file."""
        self._progress.last = {}
        self._follow_step()
        if self._state.data.validations:
            self._evaluate()
        if not self._stop_code:
            self._test(source)
        return self._stop_code

    def _is_finished(self) -> bool:
        return self._progress.step >= self._state.plan.max_steps or self._progress.ended_by is not None

    def _is_due(self, every: int | str | None, step: int) -> bool:
        plan = self._state.plan
        if every == "epoch":
            return step == plan.max_steps or plan.ends_an_epoch(step)
        return step == plan.max_steps or (isinstance(every, int) and step % every == 0)

    def _logs(self, step: int) -> bool:
        """An objective that training logs has to be fresh at each evaluation."""
        is_judged = self._judges_by_training and self._is_due(self._config.eval.every, step)
        return is_judged or self._is_due(self._config.log.every, step)

    # Updating

    def _follow_step(self) -> None:
        """Sets what is a function of the updates that are done."""
        state, step = self._state, self._progress.step
        for ramp in state.ramps:
            ramp.write(ramp.value(step))
        if step in self._starts or any(step == phase.start_step > 0 for phase in state.phases):
            for spikes in filter(None, (phase.updater.spikes for phase in state.phases)):
                spikes.window.clear()  # the loss and the gradient norm have another level from now on
        if step in self._starts:
            state.learner.keep_frozen_parts({p for phase in state.phases for p in phase.moving_parameters(step)})

    def _update(self, line: dict[str, Any] | None) -> Update:
        """Runs `main` and then each phase that is due, on one batch. If `main` is skipped, all are."""
        state, progress = self._state, self._progress
        with self._data_wait.measuring():
            state.passes = next(state.rollouts or state.source)
        progress.position += 1
        main, *others = state.phases
        update = self._update_phase(main, line)
        if not update.skipped:
            self._speed.samples += sum(len(micro_batch.sample_ids) for micro_batch in filter(None, state.passes))
            for phase in others:
                if phase.is_due(progress.step) and not (own := self._update_phase(phase, line)).skipped:
                    share = 1 / self._ranks.world_size  # every rank adds it, so weight it by 1 / world size
                    state.log_sums.add({phase.label("grad_norm"): own.grad_norm() * share}, share)
        if others or self._starts:
            train_only(self._trained, self._trained)
        if self._ranks.world_size > 1:
            self._ranks.broadcast_tensors(state.learner.saved_buffers.tensors(), coalesce=True)
            self._strategy.sync_replicas(state.learner.changing_parameters)
        return update

    def _update_phase(self, phase: Phase, line: dict[str, Any] | None) -> Update:
        """One optimizer step, and one of its schedule."""
        state = self._state
        if len(state.phases) > 1 or self._starts:
            train_only(phase.parameters_at(self._progress.step), self._trained)
        if self._config.train.batch_size == "auto":
            update = self._accumulate_within_memory(phase)
        else:
            update = self._accumulate(phase, self._stop_request)
        seed_all(self._step_keys[phase.name] + self._progress.position, self._device.torch)  # an optimizer may draw too
        diagnoses = self._config.log.diagnostics
        with (
            measure_update(phase, line, self._strategy) if diagnoses and line is not None else contextlib.nullcontext(),
            phase.only_started_groups(self._progress.step) if phase.starts else contextlib.nullcontext(),
        ):
            phase.updater.step(update, self._stop_request)
        self._stop_code = self._stop_code or update.stop
        if phase.counts.updates == 0:  # a layer may have initialised itself from each rank's own first samples
            self._strategy.sync_replicas(state.learner.parameters())
        phase.count_update(update)
        if update.note:
            self._trackers.say_once(update.note)
        if update.is_spike:
            self._trackers.say(f"Skipped a batch of {phase.name} after step {self._progress.step}: {update.skipped}.")
        if not update.skipped:
            phase.schedule.after_update(phase.counts.updates)
            for sums, count in (*update.sums, *phase.updater.objective.without_targets):
                state.log_sums.add(sums, count, prefix=phase.label("train", ""))
        return update

    def _accumulate(self, phase: Phase, stop_request: Stop | None) -> Update:
        """The forward and backward passes of a phase over this update's micro-batches."""
        state, progress = self._state, self._progress
        facts = (progress.step, state.plan.max_steps, True, phase.name, self._config.seed, progress.position - 1)
        return phase.updater.accumulate(state.passes, Contexts(*facts, self._device), stop_request)

    def _accumulate_within_memory(self, phase: Phase) -> Update:
        state, before = self._state, self._state.plan.batch
        passes = functools.partial(self._accumulate, phase, None)
        update = fit_into_memory(passes, before, state.resplit, self._strategy, state.learner.saved_buffers)
        if (batch := state.plan.batch) != before:
            self._trackers.say(
                f"Out of memory with micro-batches of {before.micro}: "
                f"from update {self._progress.step + 1} on, {batch.grad_accum} micro-batches of at most {batch.micro}."
            )
        return update

    # Logging

    def _scheduled_values(self) -> dict[str, Any]:
        """The learning rates and the ramps' values of the next update."""
        state, step = self._state, self._progress.step
        started = (phase for phase in state.phases if step >= phase.start_step)
        rates = {name: lr for phase in started for name, lr in phase.learning_rates().items()}
        return rates | {f"ramp/{ramp.name}": ramp.value(step) for ramp in state.ramps}

    def _log(self, line: dict[str, Any]) -> None:
        """Logs the means since the last log point, with `line`. This is where the host waits for the device."""
        state, progress = self._state, self._progress
        self._check_finite()
        windows, samples = zip(*self._ranks.all_gather((state.log_sums.state_dict(), self._speed.samples)), strict=True)
        counted = {name: pair for name, pair in merged(windows).items() if pair[1]}
        means, state.log_sums = flat_numbers(means_of(counted)), Means()
        if not means:
            return
        line, objective = means | flat_numbers(line), self._config.eval.metric
        progress.last |= {name: line[name] for name in line if name.startswith(_MEANS) or name == objective}
        line |= self._speed.read(sum(samples))
        for phase in state.phases:
            if phase.updater.loss_scale:
                line[phase.label("loss_scale")] = phase.updater.loss_scale.value
            if phase.counts.skipped:
                line[phase.label("skipped_updates")] = phase.counts.skipped
        per_epoch = state.plan.steps_per_epoch
        line["epoch"] = (
            state.plan.origin.epochs_at(progress.position, per_epoch)
            if per_epoch
            else getattr(state.source, "epoch", 0)
        )
        self._write(line)

    def _write(self, metrics: dict[str, float]) -> None:
        self._progress.train_seconds = self._speed.seconds
        self._trackers.log(self._progress.step, metrics | {"train_seconds": round(self._progress.train_seconds, 4)})

    def _update_summary(self) -> None:
        self._progress.train_seconds = self._speed.seconds
        self._trackers.update_summary({"status": "running", **self._state.summary()})

    # Evaluating

    def _call_hooks_and_evaluate(self) -> None:
        """Hooks come first, so that what is scored is what is saved. After a stop, the resumed run evaluates."""
        state, progress, settings = self._state, self._progress, self._config.eval
        patience = settings.patience
        if state.hooks.listens_to("after_update"):
            with self._speed.paused(), state.optimizer_averages.swapped_in(keep_edits=True):
                state.hooks.call("after_update", view := self.view())
            if self._judges_by_training:
                progress.last |= self._ranks.broadcast({n: v for n, v in view.logged.items() if n == settings.metric})
        if self._is_due(settings.every, progress.step) and not self._ensure_evaluated():
            return
        if not self._is_finished():
            is_out_of_patience = patience is not None and progress.evaluations_since_best >= patience
            progress.ended_by = "eval.patience" if is_out_of_patience else state.hooks.stopped_by
            if self._config.train.debug == "fast" and progress.step >= _DEBUG_UPDATES:
                progress.ended_by = "train.debug"
        if progress.ended_by is not None:  # it ends early: do the final log and evaluation now
            self._log({})
            self._ensure_evaluated()

    def _ensure_evaluated(self) -> bool:
        """Returns whether this step has had its evaluation."""
        state, progress = self._state, self._progress
        if progress.evaluated_step == progress.step:
            return True
        if not (state.data.validations or state.hooks.listens_to("after_evaluation") or self._judges_by_training):
            return True
        if not self._stop_code:
            self._evaluate()
        return not self._stop_code

    def _evaluate_at_start(self) -> None:
        """It shows where the model began, and is no candidate for the best."""
        with self._speed.paused():
            if (metrics := self._validate()) is not None:
                self._progress.at_start = metrics
                self._write(metrics)

    def _evaluate(self) -> None:
        state, progress, metric = self._state, self._progress, self._config.eval.metric
        self._check_finite()
        with self._speed.paused():
            if (metrics := self._validate()) is None:
                return
            if math.isnan(metrics.get(metric, 0)):
                raise ErrorOnAllRanks(
                    f"eval.metric={metric} is NaN, so no checkpoint can be the best. Fix the metric, or choose another."
                )
            self._has_unsaved_best = progress.record_evaluation(metrics, metric, self._config.eval.mode)
            for phase in state.phases:
                if phase.counts.updates:
                    phase.schedule.after_evaluation(progress.last.get(metric, math.nan))
            self._update_summary()
            if metrics:
                self._write(metrics)

    def _validate(self) -> dict[str, float] | None:
        """The scores on the validation sets, with those of the hooks. None if the run was asked to stop meanwhile."""
        state, metric = self._state, self._config.eval.metric
        with state.optimizer_averages.swapped_in():
            metrics = self._score(state.data.validations)
        if metrics is not None and state.hooks.listens_to("after_evaluation"):
            view = self.view()
            view.metrics |= metrics
            with state.optimizer_averages.swapped_in(keep_edits=True):
                before = state.weights_checksum()
                of_hooks = state.hooks.call("after_evaluation", view)
                if name := min(of_hooks.keys() & metrics.keys(), default=None):
                    raise ErrorOnAllRanks(f"A hook has returned {name}, which the evaluation gives too. Rename it.")
                if self._ranks.all_reduce_max([not torch.equal(before, state.weights_checksum())])[0]:
                    metrics = self._score(state.data.validations)  # of the weights that will be saved
            metrics = None if metrics is None else metrics | of_hooks
        # Some names show only now, as those of hooks do.
        is_due = metric not in state.known_objectives and (self._progress.step or not self._judges_by_training)
        if is_due and metrics is not None and metric not in {*metrics, *self._progress.last}:
            raise ErrorOnAllRanks(unknown_metric(metric, [*metrics, *self._progress.last]))
        return metrics

    def _test(self, folder: RunFolder | None) -> None:
        """Evaluates `data.test` with the weights of the best checkpoint in `folder`, or else the present ones."""
        state = self._state
        if not state.data.tests:
            return
        best = self._ranks.broadcast(folder and folder.best_checkpoint())
        with state.optimizer_averages.swapped_in(), contextlib.ExitStack() as weights:
            if best is not None:
                step = weights.enter_context(state.with_weights_of(best))
                self._trackers.say(f"Testing with the best weights, those of step {step}.")
            metrics = self._score(state.data.tests)
        if metrics is not None:
            self._progress.last |= metrics
            self._write(metrics)

    def _score(self, sets: Sequence[HeldOut]) -> dict[str, float] | None:
        """Returns None if the run was asked to stop meanwhile."""
        evaluation = self._state.evaluator(sets, self._state.ema, self._progress.step, self._stop_request)
        if evaluation is None:
            self._stop_code = self._ranks.all_reduce_max([self._stop_request()])[0]
            return None
        for name, tensors in evaluation.predictions.items():
            self._trackers.write_predictions(name, tensors)
        return evaluation.metrics

    def view(self) -> RunView:
        """The run as users' code sees it."""
        state, progress = self._state, self._progress
        return RunView(progress.step, progress.last, state.learner, state.ema_model, self._ranks.rank, self._trackers)

    # Saving

    def _save(self, step_checkpoint: bool) -> None:
        """Saves this step's checkpoint if asked, and the best one if the last evaluation was the best."""
        best, self._has_unsaved_best = self._has_unsaved_best, False
        if not (step_checkpoint or best):
            return
        self._check_finite()
        if not self._strategy.norm([p.detach() for p in self._trained]).isfinite():
            raise RunError("The run diverged: the weights are not finite. Lower the learning rate.")
        with self._speed.paused():
            self._update_summary()
            self._trackers.flush()
            checkpoint = self._state.state_dict() | {"overrides": self._overrides}
            if left_out := self._writer.save(checkpoint, step_checkpoint, best):
                self._trackers.say_once(
                    f"Warning: a checkpoint cannot hold {left_out[0]}. All else is saved, and a resume starts that "
                    "anew."
                )
            self._ranks.barrier()  # the others wait here, where a slow disk is not taken for a collective that hangs

    def _load_again(self) -> None:
        self._ranks.barrier()  # every rank has written its shards
        path = self._ranks.broadcast(self._ranks.rank == 0 and self._trackers.folder.step_checkpoints()[-1])
        with self._state.optimizer_averages.swapped_in(), self._state.with_weights_of(path):
            self._trackers.say(f"The checkpoint {path.name} loads.")

    def _check_finite(self) -> None:
        for phase in self._state.phases:
            phase.updater.check_finite()
