"""Your own task, with a second module and a bare parameter: match two views of one thing. In this folder:

trainer-train --config-dir conf experiment=matching
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset


class Views(Dataset):
    """A vector, and candidates for its other view. The first candidate is the right one."""

    def __init__(self, size: int, seed: int) -> None:
        mixing = torch.randn(16, 24, generator=torch.Generator().manual_seed(0)) / 4
        things = torch.randn(size, 8, 16, generator=torch.Generator().manual_seed(seed))
        self.queries, self.candidates = things[:, 0], (things @ mixing).tanh()  # (size, 16), (size, 8, 24)

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"query": self.queries[index], "candidates": self.candidates[index]}


class Matching(nn.Module):
    """Its own parameters are trained and saved beside the model's, under the names task.*."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = nn.Linear(24, width)
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, int, dict[str, Tensor]]:
        queries = model(batch["query"])[:, None]  # (B, 1, width)
        candidates = self.encoder(batch["candidates"])  # (B, 8, width)
        logits = F.cosine_similarity(queries, candidates, dim=2) * self.log_scale.exp()  # (B, 8)
        loss_sum = -logits.log_softmax(1)[:, 0].sum()
        return loss_sum, len(logits), {"accuracy": (logits.argmax(1) == 0).sum()}
