"""The training loop. It makes every decision, and is the same for one rank or many, a new run or a resumed one."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.checkpoint import store
from trainer.checkpoint.state import snapshot
from trainer.data.seeding import derive, generator_states, seed_all
from trainer.engine.auto_batch import fitted
from trainer.engine.checks import GLOBAL_NOISE, unknown_objective
from trainer.engine.context import Context
from trainer.engine.data import HeldOut
from trainer.engine.diagnostics import Speedometer, measure_update
from trainer.engine.failure import AgreedError
from trainer.engine.hooks import RunView
from trainer.engine.learner import has_dropout
from trainer.engine.means import Means, by_parts, means_of, merged
from trainer.engine.phase import MAIN, Phase, train_only
from trainer.engine.profile import Profile
from trainer.engine.run import Run
from trainer.engine.update import Update
from trainer.errors import RunError
from trainer.stop import Stop
from trainer.tracking.record import Record


class Loop:
    """Trains one run. All ranks take the same steps in the same order; only rank 0's `record` keeps anything.

    Each of `train` and `evaluate_only` returns the code of the request that stopped it, or 0 if it finished.
    """

    def __init__(self, run: Run, record: Record, writer: store.Writer, overrides: list[str], stop: Stop) -> None:
        self._run, self._config, self._progress = run, run.config, run.progress
        self._record, self._writer, self._overrides, self._stop = record, writer, overrides, stop
        key = ("noise", run.config.seed, run.ranks.rank)
        self._noise_keys = {MAIN: derive(*key)} | {name: derive(*key, name) for name in run.config.phases}
        self._trained = [p for phase in run.phases for p in phase.parameters]
        peak_share = run.probe.flops_per_sample / ((run.learner.device.peak_flops() or math.inf) * run.ranks.size)
        self._speed = Speedometer(run.progress.train_seconds, run.data.splits.sizes.get("block_size"), peak_share)
        self._stopping = 0
        self._has_unsaved_best = False

    def train(self) -> int:
        config, progress, run = self._config, self._progress, self._run
        profile = Profile(run, self._record)
        try:
            if progress.step:  # a run that was stopped here may have left these undone
                self._evaluate_and_call_hooks()
                self._save(regular=False)
            while not (self._is_finished() or self._stopping):
                will_log = self._is_due(config.log.every, progress.step + 1)
                line = self._learning_rates() if will_log else None
                if (update := profile.around(self._update, line)).skipped:
                    continue
                progress.step += 1
                if run.ema is not None:
                    run.ema.update()
                self._record.advance(progress.step)
                if line is not None:
                    self._log(line | {"grad_norm": update.grad_norm()})
                self._evaluate_and_call_hooks()
                if not (self._is_finished() or self._stopping):
                    self._save(regular=self._is_due(config.checkpoint.every, progress.step))
        except AgreedError:
            self._save(regular=True)
            self._writer.wait()
            raise
        finally:
            profile.close()
        self._save(regular=True)
        self._writer.wait()
        if not self._stopping:
            with run.averaging.swapped_in():
                self._test(self._record.folder if progress.best and progress.best["step"] != progress.step else None)
        return self._stopping

    def evaluate_only(self, source: Path) -> int:
        """`source` is the run folder or the file that the weights came from."""
        self._progress.last = {}
        if self._run.data.validations:
            self._evaluate()
        if not self._stopping:
            with self._run.averaging.swapped_in():
                self._test(source if store.is_run_folder(source) else None)
        return self._stopping

    def _is_finished(self) -> bool:
        return self._progress.step >= self._run.plan.max_steps or self._progress.ended_by is not None

    def _is_due(self, every: int | None, step: int) -> bool:
        return step == self._run.plan.max_steps or (every is not None and step % every == 0)

    def _update(self, line: dict[str, Any] | None) -> Update:
        """Runs `main` and then each phase that is due, on one batch. If `main` is skipped, all are."""
        run, progress = self._run, self._progress
        run.micro_batches = next(run.batches)
        progress.position += 1
        main, *others = run.phases
        update = self._run_phase(main, line)
        if not update.skipped:
            self._speed.samples += sum(len(micro_batch.places) for micro_batch in run.micro_batches)
            for phase in others:
                if phase.is_due(progress.step) and not (own := self._run_phase(phase, line)).skipped:
                    share = 1 / run.ranks.size  # so that an update counts once, also after a resume on other ranks
                    run.window.add({phase.label("grad_norm"): own.grad_norm() * share}, share)
        if others:
            train_only(self._trained, self._trained)
        if run.ranks.size > 1:
            run.ranks.copy_from_first(run.learner.saved_buffers.tensors(), together=True)
        return update

    def _run_phase(self, phase: Phase, line: dict[str, Any] | None) -> Update:
        """One optimizer step, and one of its schedule."""
        run, learner = self._run, self._run.learner
        if len(run.phases) > 1:
            train_only(phase.parameters, self._trained)
        if self._config.train.batch_size == "auto":
            update = self._fitted_passes(phase)
        else:
            update = self._passes(phase, self._stop)
        if line is not None and self._config.log.diagnostics:
            with measure_update(phase, line, learner.layout):
                phase.updater.step(update, self._stop)
        else:
            phase.updater.step(update, self._stop)
        self._stopping = self._stopping or update.stop
        if phase.tally.updates == 0:  # a layer may have set itself up from each rank's own first samples
            learner.layout.align_replicas(learner.parameters())
        phase.count(update)
        if not update.skipped:
            phase.schedule.after_update(phase.tally.updates)
            for sums, count in update.scores:
                run.window.add(sums, count, prefix=phase.label("train", ""))
        return update

    def _passes(self, phase: Phase, stop_request: Stop | None) -> Update:
        """The forward and backward passes of a phase over this update's micro-batches."""
        run, progress, device = self._run, self._progress, self._run.learner.device
        # Dropout's noise follows from the position, so there is no random state to save.
        seed_all(self._noise_keys[phase.name] + progress.position - 1, device.torch)
        unused = generator_states(device.torch) if progress.position == 1 else None
        where = (progress.step, run.plan.max_steps, True, phase.name, self._config.seed)
        update = phase.updater.accumulate(run.micro_batches, lambda at: Context(*where, at, device), stop_request)
        has_drawn = unused is not None and unused != generator_states(device.torch)
        if has_drawn and not (run.probe.draws_globally or has_dropout(run.learner)):
            self._record.say_once(f"Note: {GLOBAL_NOISE}.")
        return update

    def _fitted_passes(self, phase: Phase) -> Update:
        run, before = self._run, self._run.plan.batch
        passes = functools.partial(self._passes, phase, None)
        update = fitted(passes, before, run.recut, phase.updater.parallel, run.learner.saved_buffers)
        if (batch := run.plan.batch) != before:
            self._record.say(
                f"Out of memory with {before.micro} samples a pass: "
                f"from update {self._progress.step + 1} on, {batch.passes} passes of at most {batch.micro}."
            )
        return update

    def _learning_rates(self) -> dict[str, Any]:
        started = (phase for phase in self._run.phases if self._progress.step >= phase.start_step)
        return {name: rate for phase in started for name, rate in phase.learning_rates().items()}

    def _log(self, line: dict[str, Any]) -> None:
        """Logs the means since the last log point, with `line`. This is where the host waits for the device."""
        run, progress = self._run, self._progress
        self._check_finite()
        windows, samples = zip(*run.ranks.gather((run.window.state_dict(), self._speed.samples)), strict=True)
        means, run.window = by_parts(means_of(merged(windows))), Means()
        if not means:
            return
        progress.last |= {name: value for name, value in means.items() if name.startswith("train/")}
        line = means | by_parts(line) | self._speed.read(sum(samples))
        for phase in run.phases:
            if phase.updater.loss_scale:
                line[phase.label("loss_scale")] = phase.updater.loss_scale.value
            if phase.tally.skipped:
                line[phase.label("skipped_updates")] = phase.tally.skipped
        per_epoch = run.plan.steps_per_epoch
        line["epoch"] = progress.position / per_epoch if per_epoch else run.batches.epoch
        self._write(line)

    def _evaluate_and_call_hooks(self) -> None:
        """A request to stop leaves an evaluation that is due to the resumed run, and the hooks that follow it."""
        run, progress, goal = self._run, self._progress, self._config.eval
        if self._is_due(goal.every, progress.step) and not self._evaluate_once():
            return
        if run.hooks.listen_to("after_update"):
            with self._speed.paused(), run.averaging.swapped_in(keep_edits=True):
                run.hooks.call("after_update", self._view())
        if not self._is_finished():
            is_out_of_patience = goal.patience is not None and progress.evaluations_since_best >= goal.patience
            progress.ended_by = "eval.patience" if is_out_of_patience else run.hooks.stopped_by
        if progress.ended_by is not None:  # what the last update would have been followed by
            self._log({})
            self._evaluate_once()

    def _evaluate_once(self) -> bool:
        """Returns whether this step has had its evaluation."""
        run, progress = self._run, self._progress
        if progress.evaluated_step == progress.step:
            return True
        if not (run.data.validations or run.hooks.listen_to("after_evaluation")):
            return True
        if not self._stopping:
            self._evaluate()
        return not self._stopping

    def _evaluate(self) -> None:
        run, progress, goal = self._run, self._progress, self._config.eval
        self._check_finite()
        with self._speed.paused():
            with run.averaging.swapped_in():
                metrics = self._score(run.data.validations)
            if metrics is None:
                return
            view = self._view()
            view.metrics |= metrics
            with run.averaging.swapped_in(keep_edits=True):
                metrics |= run.hooks.call("after_evaluation", view)
            if goal.metric not in {*metrics, "train/loss"}:
                raise AgreedError(unknown_objective(goal.metric, list(metrics)))
            self._has_unsaved_best = progress.judge(metrics, goal.metric, goal.mode)
            for phase in run.phases:
                if phase.tally.updates:
                    phase.schedule.after_evaluation(progress.last.get(goal.metric, math.nan))
            self._update_summary()
            if metrics:
                self._write(metrics)

    def _test(self, folder: Path | None) -> None:
        """Evaluates `data.test` with the weights of the best checkpoint in `folder`, or else the present ones."""
        run = self._run
        if not run.data.tests:
            return
        path = run.ranks.from_first(folder and store.best_checkpoint(folder))
        last = snapshot(run.weights())[0] if path else {}
        try:
            if path:
                best = store.load_ours(path) if run.ranks.rank == 0 else {}
                run.load_weights(run.ranks.from_first({key: best.get(key) for key in last}), str(path))
                self._record.say(f"Testing with the best weights, those of step {best.get('step')}.")
            metrics = self._score(run.data.tests)
        finally:
            if path:
                run.load_weights(last, "the last weights")
        if metrics is not None:
            self._progress.last |= metrics
            self._write(metrics)

    def _score(self, sets: Sequence[HeldOut]) -> dict[str, float] | None:
        run = self._run
        if (evaluation := run.evaluator(sets, run.ema, self._progress.step, self._stop)) is None:
            self._stopping = run.ranks.maximum([self._stop()])[0]
            return None
        for name, tensors in evaluation.predictions.items():
            self._record.write_predictions(name, tensors)
        return evaluation.metrics

    def _save(self, regular: bool) -> None:
        """Saves the step's checkpoint if `regular`, and the best one if the last evaluation was the best."""
        run, best, self._has_unsaved_best = self._run, self._has_unsaved_best, False
        if not (regular or best):
            return
        self._check_finite()
        if not run.learner.layout.norm([p.detach() for p in self._trained]).isfinite():
            raise RunError("The run diverged: the weights are not finite. Lower the learning rate.")
        with self._speed.paused():
            self._update_summary()
            state = run.state_dict() | {"overrides": self._overrides}
            if run.ranks.rank == 0 or run.learner.layout.shards > 1:
                self._writer.wait()  # one copy at a time
                state, warnings = snapshot(state)
                for warning in warnings:
                    self._record.say_once(f"Warning: {warning}.")
                self._record.flush()
                self._writer.save(state, regular, best)

    def _check_finite(self) -> None:
        for phase in self._run.phases:
            phase.updater.check_finite()

    def _view(self) -> RunView:
        run, progress = self._run, self._progress
        return RunView(progress.step, progress.last, run.learner, run.twin, run.ranks.rank, self._record)

    def _write(self, metrics: dict[str, float]) -> None:
        self._progress.train_seconds = self._speed.seconds
        self._record.log(self._progress.step, metrics | {"train_seconds": round(self._progress.train_seconds, 4)})

    def _update_summary(self) -> None:
        self._progress.train_seconds = self._speed.seconds
        self._record.update_summary({"status": "running", **self._run.summary()})
