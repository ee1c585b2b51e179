"""Draws docs/schedules.png from the rates that real runs log."""

from pathlib import Path

import matplotlib.pyplot as plt
from _bench import fit_quietly

STEPS = 100
PANELS = {
    "after the warm-up": [f"scheduler={name}" for name in ("constant", "linear", "cosine", "polynomial", "myle")],
    "scheduler=wsd": [
        f"scheduler=wsd scheduler.stage_ratio=[0.1,0.4,0.5] scheduler.final_lr_ratio=0.01 scheduler.decay={decay}"
        for decay in ("linear", "cosine", "sqrt", "exponential")
    ],
    "from torch": [f"scheduler={name}" for name in ("step", "multistep", "onecycle", "cosine_annealing")],
}
TINY = ["model=mlp", "model.width=4", "train.effective_batch_size=1", "eval.max_samples=1", "log.sample_tokens=0"]

figure, panels = plt.subplots(1, len(PANELS), figsize=(12, 3.6), sharey=True, layout="constrained")
for axes, (title, commands) in zip(panels, PANELS.items(), strict=True):
    for command in commands:
        summary, lines = fit_quietly([*TINY, f"train.max_steps={STEPS}", "log.every=1", *command.split()])
        rates = [line["lr"] / summary["lr"] for line in lines]
        axes.plot(range(1, STEPS + 1), rates, label=command.rpartition("=")[2])
    axes.set(title=title, xlabel="update")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3)
panels[0].set_ylabel("rate / peak")
figure.savefig(Path(__file__).resolve().parents[1] / "docs" / "schedules.png", dpi=90)
