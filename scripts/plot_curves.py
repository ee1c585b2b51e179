"""Draws a metric of some runs against the updates, for the gallery.

python scripts/plot_curves.py docs/gallery/ppo.png val/return runs/seed_*
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

picture, metric, *runs = sys.argv[1:]
figure, axes = plt.subplots(figsize=(6, 2.8), layout="constrained")
for run in runs:
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    axes.plot(*zip(*((line["step"], line[metric]) for line in lines if metric in line), strict=True), marker=".")
axes.set(xlabel="updates", ylabel=metric, ylim=0)
axes.grid(alpha=0.3)
figure.savefig(picture, dpi=90)
