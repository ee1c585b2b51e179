"""Which samples an update takes, and how they are read."""

from trainer.loading.datasets import BatchedDataset, RaggedDataset, Splits

__all__ = ["BatchedDataset", "RaggedDataset", "Splits"]
