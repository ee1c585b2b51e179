"""A task is called as `task(model, batch[, context])`, and returns `(loss_sum, count, {metric: sum})`."""

from trainer.tasks.segmentation import Segmentation
from trainer.tasks.supervised import Classification, LanguageModel, MultiLabel, Regression
from trainer.tasks.whole_batch import WholeBatch

__all__ = ["Classification", "LanguageModel", "MultiLabel", "Regression", "Segmentation", "WholeBatch"]
