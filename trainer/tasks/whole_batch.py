"""The base of a task whose loss couples the samples of the whole effective batch."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trainer.tasks.batches import Result


class WholeBatch(nn.Module):
    """A contrastive or other coupled loss, which gets the gradient of the whole batch on any split."""

    is_whole_batch = True

    def encode(self, model: nn.Module, batch: Any, context: Any) -> Mapping[str, Tensor]:
        """Returns tensors with one row a sample. It is called once or twice for each micro-batch."""
        raise NotImplementedError

    def loss(self, model: nn.Module, rows: Mapping[str, Tensor], context: Any) -> Result:
        """Returns `(loss_sum, count, {metric: sum})` of all rows. It is called once an update, alike on every rank."""
        raise NotImplementedError

    def forward(self, model: nn.Module, batch: Any, context: Any) -> Result:
        """The loss of one batch by itself."""
        return self.loss(model, self.encode(model, batch, context), context)
