"""Your own tracker: MLflow, against its local store. In this folder:

pip install mlflow-skinny sqlalchemy alembic
trainer-train --config-dir conf tracker=mlflow
"""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.tracking import RunInfo, Tracker

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read when mlflow is imported

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

STATUS = {"finished": "FINISHED", "failed": "FAILED"}


class MLflow(Tracker):
    def __init__(self, uri: str, experiment: str) -> None:
        self.uri, self.experiment = uri, experiment

    def start(self, run: RunInfo) -> None:
        self.client = MlflowClient(self.uri)
        id_file = run.folder / "mlflow_run_id"
        if run.resumed and id_file.exists():
            self.id = id_file.read_text()
            self.client.update_run(self.id, status="RUNNING")
        else:
            found = self.client.get_experiment_by_name(self.experiment)
            experiment_id = found.experiment_id if found else self.client.create_experiment(self.experiment)
            self.id = self.client.create_run(experiment_id, run_name=run.name).info.run_id
            id_file.write_text(self.id)
            settings = {**run.config.get("choices", {}), **run.headline}
            self.client.log_batch(self.id, params=[Param(name, str(value)) for name, value in settings.items()])
        self.client.log_dict(self.id, dict(run.config), "config.yaml")
        # MLflow cannot delete a point. So the steps that a resumed run does again keep their first values.
        names = self.client.get_run(self.id).data.metrics
        self.last_step = {name: max(m.step for m in self.client.get_metric_history(self.id, name)) for name in names}

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        new = {name: value for name, value in metrics.items() if step > self.last_step.get(name, -1)}
        self.last_step |= dict.fromkeys(new, step)
        now = int(time.time() * 1000)
        self.client.log_batch(self.id, metrics=[Metric(name, value, now, step) for name, value in new.items()])

    def log_text(self, step: int, name: str, text: str) -> None:
        self.client.log_text(self.id, text, f"{name}/{step:08d}.txt")

    def log_image(self, step: int, name: str, image: np.ndarray) -> None:
        self.client.log_image(self.id, image, artifact_file=f"{name}/{step:08d}.png")

    def finish(self, summary: Mapping[str, Any], best_checkpoint: Path | None, hurry: bool) -> None:
        self.client.log_dict(self.id, dict(summary), "summary.json")
        self.client.set_terminated(self.id, STATUS.get(summary["status"], "KILLED"))
