"""The training loop: the same for one rank or many, a new run or a resumed one."""

import contextlib

from trainer.data.seeding import derive, seed_all
from trainer.engine.build import Run
from trainer.engine.diagnostics import measure_update
from trainer.engine.evaluate import evaluate
from trainer.engine.recorder import Recorder
from trainer.errors import RunError
from trainer.stop import Stop

_MAX_SKIPPED_IN_A_ROW = 50


def train(run: Run, recorder: Recorder, stop: Stop) -> int:
    """Trains to the end, or until the ranks agree to stop. Returns the stop's code, or 0."""
    config, progress, max_steps = run.config, run.progress, run.plan.max_steps
    noise_key = derive("noise", config.seed, run.ranks.rank)
    buffers = run.learner.saved_buffers() if run.ranks.size > 1 else []

    def is_due(every: int | None, step: int) -> bool:
        return step == max_steps or (every is not None and step % every == 0)

    def evaluate_if_due() -> int:
        if run.data.val is None or progress.evaluated_step == progress.step:
            return 0
        if not is_due(config.eval.every, progress.step):
            return 0
        run.updater.check_finite()
        with recorder.paused():
            metrics = evaluate(run, stop)
            if metrics is None:
                return run.ranks.maximum([stop()])[0]
            recorder.evaluated(metrics)
        return 0

    stopping = evaluate_if_due()  # a run that was stopped at this step left it undone
    recorder.save(regular=False)
    while progress.step < max_steps and not stopping:
        passes, samples = next(run.batches)
        # Dropout's noise follows from the position, so there is no random state to save.
        seed_all(noise_key + progress.position, run.device.torch)
        progress.position += 1

        will_log = is_due(config.log.every, progress.step + 1)
        line = recorder.rates() if will_log else {}
        with measure_update(run.optimizer, line) if will_log and config.log.diagnostics else contextlib.nullcontext():
            result = run.updater(passes, samples, stop)
        run.ranks.copy_from_first((getattr(*place) for place in buffers), together=True)
        stopping = result.stop

        if result.skipped:
            progress.skipped += 1
            progress.skipped_in_a_row += 1
            if progress.skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
                raise RunError(
                    f"{_MAX_SKIPPED_IN_A_ROW} updates in a row were skipped, the last because {result.skipped}. "
                    "Check the targets; in fp16, lower the rate or hardware.loss_scale, or use bf16."
                )
            continue
        progress.step += 1
        progress.skipped_in_a_row = 0
        run.schedule.after_update(progress.step)
        if run.ema is not None:
            run.ema.update()

        recorder.updated(result)
        if will_log:
            recorder.log(line, result)
        stopping = stopping or evaluate_if_due()
        if progress.step < max_steps and not stopping:
            recorder.save(regular=is_due(config.checkpoint.every, progress.step))

    recorder.save(regular=True)
    return stopping
