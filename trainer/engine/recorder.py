"""Everything that a run leaves behind. All ranks call it; rank 0 alone writes."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trainer.checkpoint import store
from trainer.engine import samples
from trainer.engine.build import Run
from trainer.engine.diagnostics import flops_per_sample, group_names, peak_memory_mb
from trainer.engine.evaluate import add_up
from trainer.engine.state import capture
from trainer.engine.update import Result
from trainer.errors import RunError
from trainer.hardware.launcher import submitit_job
from trainer.launch.job import Job
from trainer.tracking.console import Console, show_metrics
from trainer.tracking.folder import RunFolder, strict
from trainer.tracking.provenance import provenance
from trainer.tracking.wandb_run import WandbRun


class Recorder:
    def __init__(self, run: Run, job: Job, folder: RunFolder | None) -> None:
        self._run, self._job, self._folder = run, job, folder
        self._samples: Any = 0
        self._is_best = self._wandb_started = False
        self._warned: set[str] = set()
        self._flops = None
        if peak := run.device.peak_flops():
            self._flops = flops_per_sample(run.learner, run.data.probe, run.data.probe_samples) / (
                peak * run.ranks.size
            )
        if folder is not None:
            self._open(folder)
        self._logged_at = self._timed_at = time.perf_counter()

    def _open(self, folder: RunFolder) -> None:
        run, job, config = self._run, self._job, self._run.config
        self._provenance = provenance()
        folder.write("overrides.yaml", job.start.overrides)
        folder.write("config.yaml", config.model_dump())
        folder.write("summary.json", self.summary("running"))
        folder.open_metrics(*((run.progress.step, run.progress.evaluated_step) if job.start.in_place else (-1, -1)))
        self._writer = store.Writer(folder.path, config.checkpoint.keep)
        parallel = job.sweep is not None and job.sweep.parallel
        label = f"job {job.sweep.number}" if job.sweep and parallel else ""
        self._console = Console(run.progress.step, run.plan.max_steps, label, allow_bar=not parallel)
        self._wandb = WandbRun(
            config.wandb.model_dump(),
            folder=folder.path,
            config=config.model_dump(),
            columns=self._headline(),
            default_name=job.sweep.name if job.sweep else f"{folder.path.parent.name}/{folder.path.name}",
            default_group=job.sweep.group if job.sweep else None,
            resumed=job.start.owns_folder,
            say=self._console.say,
        )

    def rates(self) -> dict[str, Any]:
        """Of the next update."""
        optimizer = self._run.optimizer
        groups = zip(group_names(optimizer), optimizer.param_groups, strict=True)
        return {
            "lr": self._run.schedule.rate(),
            **{f"lr/{name}": float(group["lr"]) for name, group in groups},
        }

    def updated(self, result: Result) -> None:
        progress = self._run.progress
        progress.loss_sum = progress.loss_sum + result.loss_sum
        progress.count = progress.count + result.count
        for name, value in result.metrics.items():
            progress.metrics[name] = progress.metrics.get(name, 0.0) + value
        self._samples = self._samples + result.samples
        if self._folder is not None:
            self._console.advance(progress.step)
            if not self._wandb_started:
                self._wandb_started = True
                self._wandb.start()

    def log(self, rates: Mapping[str, Any], result: Result) -> None:
        run, progress = self._run, self._run.progress
        run.updater.check_finite()
        own = add_up(run.ranks.gather({name: float(value) for name, value in progress.metrics.items()}))
        count = float(progress.count)
        means = {f"train/{name}": value / count for name, value in {**own, "loss": float(progress.loss_sum)}.items()}
        now = self._tick()
        speed = float(self._samples) / (now - self._logged_at)
        line = {
            "step": progress.step,
            **means,
            **rates,
            "grad_norm": float(result.grad_norm),
            "samples_per_s": speed,
        }
        if tokens := run.data.splits.sizes.get("block_size"):
            line["tokens_per_s"] = speed * tokens
        if self._flops:
            line["mfu"] = speed * self._flops
        if run.updater.loss_scale:
            line["loss_scale"] = run.updater.loss_scale.value
        if progress.skipped:
            line["skipped_updates"] = progress.skipped
        per_epoch = run.plan.steps_per_epoch
        line["epoch"] = progress.position / per_epoch if per_epoch else run.batches.epoch
        progress.last |= means
        progress.loss_sum, progress.count, progress.metrics = 0.0, 0.0, {}
        self._samples, self._logged_at = 0, now
        if self._folder is not None:
            self._console.training(line)
            self._write_line(self._folder, line, memory_mb=peak_memory_mb(run.device.torch))

    def evaluated(self, metrics: dict[str, float]) -> None:
        run, progress, goal = self._run, self._run.progress, self._run.config.eval
        progress.last |= metrics
        progress.evaluated_step = progress.step
        objective, sign = progress.last.get(goal.metric, math.nan), 1 if goal.mode == "min" else -1
        run.schedule.after_evaluation(objective)
        self._is_best = sign * objective < sign * (progress.best or {}).get(goal.metric, sign * math.inf)
        if self._is_best:
            progress.best = {"step": progress.step, **metrics, goal.metric: objective}
        self._tick()
        if self._folder is not None:
            self._write_line(self._folder, {"step": progress.step, **metrics})
            self._console.say(f"step {progress.step}  {show_metrics(metrics)}{'  (best)' * self._is_best}")
            self._folder.write("summary.json", self.summary("running"))

    def _write_line(self, folder: RunFolder, line: Mapping[str, Any], **for_wandb: Any) -> None:
        record = strict({**line, "train_seconds": round(self._run.progress.train_seconds, 4)})
        folder.append(record)
        self._wandb.log(record | for_wandb)

    def save(self, regular: bool) -> None:
        """Saves the step's checkpoint if `regular`, and best.pt if the last evaluation was the best."""
        if not (regular or self._is_best):
            return
        run = self._run
        best = self._is_best
        self._is_best = False
        run.updater.check_finite()
        if not torch.stack([p.isfinite().all() for p in run.learner.modules.parameters()]).all():
            raise RunError("The run diverged: the weights are not finite. Lower the learning rate.")
        with self.paused():
            self._tick()
            state, warnings = capture(run, self._job.start.overrides)
            if self._folder is not None and state is not None:
                for warning in set(warnings) - self._warned:
                    self._console.say(f"Warning: {warning}.")
                self._warned.update(warnings)
                self._folder.sync_metrics()  # a checkpoint must not be ahead of its lines
                self._writer.save(state, regular, best)
                self._folder.write("summary.json", self.summary("running"))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time that does not count towards the throughput."""
        started = time.perf_counter()
        yield
        self._logged_at += time.perf_counter() - started

    def _tick(self) -> float:
        now = time.perf_counter()
        self._run.progress.train_seconds += now - self._timed_at
        self._timed_at = now
        return now

    def _headline(self) -> dict[str, Any]:
        run = self._run
        return {
            "lr": run.plan.peak_lr,
            "effective_batch_size": run.plan.batch.effective,
            "world_size": run.ranks.size,
            "parameters": run.parameter_count,
        }

    def summary(self, status: str, error: str | None = None) -> dict[str, Any]:
        run, progress = self._run, self._run.progress
        summary = {
            "status": status,
            "step": progress.step,
            "max_steps": run.plan.max_steps,
            **self._headline(),
            "precision": run.device.precision,
            "train_seconds": progress.train_seconds,
            "skipped_updates": progress.skipped,
            **progress.last,
            "best": progress.best,
            "data_fingerprint": run.data.fingerprint,
        }
        if self._folder is not None:
            summary |= {"folder": str(self._folder.path), **self._provenance}
        optional = {
            "class_names": run.data.splits.class_names,
            "submitit_job": submitit_job(),
            "error": error,
        }
        return dict(strict(summary | {key: value for key, value in optional.items() if value}))

    def finish(self, status: str) -> dict[str, Any]:
        if self._folder is None:
            return self.summary(status)
        self._writer.wait()
        self._console.close()
        summary = self.summary(status)
        self._folder.write("summary.json", summary)
        if status == "finished":
            self._show_samples()
        self._close(summary)
        return summary

    def fail(self, error: str) -> dict[str, Any]:
        summary = self.summary("failed", error)
        if self._folder is not None:
            with contextlib.suppress(RunError):  # the disk may be what failed
                self._folder.write("summary.json", summary)
            self._close(summary)
        return summary

    def _close(self, summary: Mapping[str, Any]) -> None:
        assert self._folder is not None
        self._console.close()
        self._writer.close()
        best = self._folder.path / "checkpoints" / "best.pt"
        self._wandb.finish(summary, best if best.exists() else None)

    def _show_samples(self) -> None:
        run, step = self._run, self._run.progress.step
        run.learner.set_training(False)
        try:
            if generated := samples.generate_text(run):
                self._wandb.log_text(step, generated)
                if self._job.sweep is None:
                    self._console.say("\nSample\n" + "\n".join(f"  │ {line}" for line in generated.split("\n")) + "\n")
            elif run.config.wandb.mode != "disabled" and (rows := samples.predictions(run)):
                self._wandb.log_predictions(step, ["input", "label", "prediction", "confidence"], rows)
        except Exception as error:  # the run is finished and saved; a sample is an extra
            self._console.say(f"Warning: no samples could be made: {error}")
        run.learner.set_training(True)
