"""The name that stored configs have as a `_target_`."""

from trainer.data.images.sets import cifar10, fashion_mnist

__all__ = ["cifar10", "fashion_mnist"]
