"""A user's code, as written against commit 7943b0c. The runs in fixtures/release_7943b0c name it: do not change it."""

import torch
import torch.nn.functional as F
from torch import nn

from trainer.tasks import WholeBatch


class Matching(WholeBatch):
    """Each sample must pick its own first features out of the batch."""

    def __init__(self):
        super().__init__()
        self.log_scale, self.smoothing = nn.Parameter(torch.zeros(())), 0.0

    def encode(self, model, batch, context):
        return {"queries": model(batch[0]), "keys": batch[0][:, :3]}

    def loss(self, model, rows, context):
        logits = rows["queries"] @ rows["keys"].T * self.log_scale.exp()
        own = torch.arange(len(logits), device=logits.device)
        return F.cross_entropy(logits, own, reduction="sum", label_smoothing=self.smoothing), len(logits), {}
