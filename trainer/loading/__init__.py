"""Which samples an update takes, and how they are read."""

from trainer.loading.datasets import BatchedDataset, PackedRows, RaggedDataset, Splits

__all__ = ["BatchedDataset", "PackedRows", "RaggedDataset", "Splits"]
