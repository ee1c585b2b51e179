"""Save a ready W&B workspace for a project's runs. Needs the `dashboard` extra and `wandb login`."""

import argparse
import os
import sys
from typing import Any


def _workspace(entity: str, project: str, name: str, metric: str) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    optimizer = panels.Config("choices.optimizer")
    objective = panels.SummaryMetric(metric)

    def curve(title: str, y: str, x: str = "step", **options: Any) -> Any:
        return panels.LinePlot(title=title, x=x, y=[y], **options)

    def by_optimizer(title: str, y: str, x: str = "step") -> Any:
        return curve(title, y, x, groupby=optimizer, groupby_aggfunc="mean", groupby_rangefunc="minmax")

    axes = [
        panels.ParallelCoordinatesPlotColumn(optimizer, "optimizer"),
        panels.ParallelCoordinatesPlotColumn(panels.Config("choices.scheduler"), "scheduler"),
        panels.ParallelCoordinatesPlotColumn(panels.Config("lr"), "peak rate", log=True),
        panels.ParallelCoordinatesPlotColumn(panels.Config("effective_batch_size"), "batch", log=True),
        panels.ParallelCoordinatesPlotColumn(objective, metric),
    ]
    sections = {
        "Loss": [
            by_optimizer("Training loss by optimizer", "train/loss"),
            by_optimizer(f"{metric} by optimizer", metric),
            curve(f"{metric} against training time", metric, x="train_seconds"),
        ],
        "Optimization": [
            curve("Learning rate", "lr"),
            panels.LinePlot(title="Rate of each parameter group", x="step", metric_regex="^lr/"),
            curve("Gradient norm before clipping", "grad_norm", log_y=True),
        ],
        "Throughput": [curve("Samples per second", "samples_per_s"), curve("Memory in MB", "memory_mb")],
        "Sweep": [
            panels.ParallelCoordinatesPlot(title=f"Settings and last {metric}", columns=axes),
            panels.ScatterPlot(
                title=f"Last {metric} against the peak rate", x=panels.Config("lr"), y=objective, log_x=True
            ),
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[workspaces.Section(name=title, panels=row, is_open=True) for title, row in sections.items()],
        settings=workspaces.WorkspaceSettings(x_axis="step", max_runs=50),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entity", default=os.environ.get("WANDB_ENTITY"), help="default: your own")
    parser.add_argument("--project", default=os.environ.get("WANDB_PROJECT") or "hydra-trainer")
    parser.add_argument("--name", default="Training", help="the name of the saved view")
    parser.add_argument("--metric", default="val/loss", help="the metric that runs are compared by")
    args = parser.parse_args()

    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        if not wandb.login(prompt=False):
            parser.error("You are not logged in to W&B. Run `wandb login`, or set WANDB_API_KEY.")
        entity = args.entity or wandb.Api().default_entity
        if not entity:
            parser.error("Your W&B account has no default entity. Give one with --entity.")
        print(_workspace(entity, args.project, args.name, args.metric).save().url)
    except ImportError as error:
        parser.error(f"{error}. Install the extra: pip install '.[dashboard]'")
    except Exception as error:  # the client's errors share no base class
        sys.exit(f"The dashboard was not saved: {error}")


if __name__ == "__main__":
    main()
