"""Which samples an update takes, and how they are read."""

from trainer.loading.datasets import BatchedDataset, JoinedRows, PackedRows, PaddedRows, RaggedDataset, Splits

__all__ = ["BatchedDataset", "JoinedRows", "PackedRows", "PaddedRows", "RaggedDataset", "Splits"]
