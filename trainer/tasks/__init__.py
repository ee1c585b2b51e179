"""A task is called as `task(model, batch)` and returns `(loss_sum, count, {metric: sum})`."""

from trainer.tasks.supervised import Classification, LanguageModel, Regression

__all__ = ["Classification", "LanguageModel", "Regression"]
