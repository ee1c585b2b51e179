import itertools

import numpy as np
import research
import torch
import toys
from helpers import POINTS, fit


def with_task(monkeypatch, task):
    monkeypatch.setattr(research, "denoising", task)
    return [*POINTS, "task=denoising"]


def test_a_metric_of_some_batches_is_the_mean_over_those_and_a_vector_is_logged_by_parts(monkeypatch):
    calls = itertools.count()

    def task(model, batch):
        size = len(batch[0])
        is_due = next(calls) % 5 == 1 if model.training else size != 8
        rare = {"rare": torch.tensor(1.75 * size)} if is_due else {}
        return toys.plain_task(model, batch)[0], size, {"pair": np.array([size, 2 * size]), **rare}

    result = fit("run", *with_task(monkeypatch, task), "log.every=10", "train.max_steps=10")
    for kind in ("train", "val"):
        assert [result[f"{kind}/{name}"] for name in ("rare", "pair/0", "pair/1")] == [1.75, 1, 2]
