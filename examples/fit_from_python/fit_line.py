"""`trainer.fit` from a script or a notebook: python fit_line.py [OVERRIDE ...]"""

import sys

import torch
from torch.utils.data import TensorDataset

import trainer

torch.manual_seed(0)
inputs = torch.randn(1200, 3)
targets = inputs @ torch.tensor([2.0, -1.0, 0.5]) + 0.1 * torch.randn(1200)
model = torch.nn.Linear(3, 1)

summary = trainer.fit(
    ["task=regression", "optimizer.lr=0.05", "train.max_epochs=8", *sys.argv[1:]],
    model=model,
    train_data=TensorDataset(inputs[:1000], targets[:1000]),
    val_data=TensorDataset(inputs[1000:], targets[1000:]),
)
print(f"RMSE {summary['val/rmse']:.1f}, weights {[round(w, 1) for w in model.weight[0].tolist()]}")
