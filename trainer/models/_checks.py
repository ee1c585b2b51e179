"""Checks of the models' keys."""

from trainer.errors import UsageError
from trainer.optim.checks import Checks

check = Checks("model.{key}={value!r}", UsageError)


MAX_DEPTH = 4096  # layers; building millions would take hours, even on the meta device


def check_image_model(num_classes: int, in_channels: int, image_size: int, pretrained: bool = False) -> None:
    for key, value in {"num_classes": num_classes, "in_channels": in_channels, "image_size": image_size}.items():
        if value is None:
            raise UsageError(
                f"model.{key} is null, and the data does not give it. Choose image data, such as "
                f"data=fashion_mnist, or with a data set of your own, set model.{key}."
            )
        check.whole(key, value)
    check_pretrained(pretrained)


def check_pretrained(pretrained: bool) -> None:
    check.flag("pretrained", pretrained, " For weights in a file, use train.init_from.")
