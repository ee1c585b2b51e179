"""A multilayer perceptron."""

from torch import Tensor, nn

from trainer.models._checks import MAX_DEPTH, check


class MLP(nn.Module):
    """Flattens each sample; or, given `vocab_size`, embeds tokens and treats each position alone."""

    capturable = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int = 256,
        depth: int = 2,
        dropout: float = 0.0,
        vocab_size: int | None = None,
    ) -> None:
        super().__init__()
        check.counts(in_features=in_features, out_features=out_features, width=width)
        check.whole("depth", depth, low=0, high=MAX_DEPTH)
        self.embedding = nn.Embedding(vocab_size, width) if vocab_size else None
        self.hidden = nn.Sequential()
        features = width if vocab_size else in_features
        for _ in range(depth):
            self.hidden.extend([nn.Linear(features, width), nn.ReLU(), nn.Dropout(dropout)])
            features = width
        self.head = nn.Linear(features, out_features)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.embedding is not None:
            x = self.embedding(inputs)  # (B, T, width)
        else:
            x = inputs.reshape(len(inputs), -1).to(self.head.weight.dtype)  # (B, in_features)
        return self.head(self.hidden(x))
