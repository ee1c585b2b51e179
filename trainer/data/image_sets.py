"""`data=fashion_mnist` and `data=cifar10`."""

import socket
import zlib
from collections.abc import Callable, Mapping, Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data._checks import check
from trainer.data.cache import cached
from trainer.data.images.batches import InMemoryImages
from trainer.data.images.formats import Labelled, read_cifar10, read_fashion_mnist
from trainer.data.images.options import draw_by_class, facts, normalisation
from trainer.errors import UsageError
from trainer.loading.datasets import Splits

_FASHION_MNIST_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_CIFAR10_CLASSES = "airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck"
_SILENT_SERVER_SECONDS = 30


def fashion_mnist(
    path: str | None = None,
    crop_padding: int = 2,
    flip: bool = True,
    mean: Sequence[float] = (0.286,),
    std: Sequence[float] = (0.353,),
    val_fraction: float | None = 0.1,
    split_seed: int = 0,
    train_transform: Any = None,
    erase_probability: float | None = None,
    test_path: str | None = None,
    like: Mapping[str, Any] | None = None,
) -> Splits:
    mean, std = normalisation(mean, std, like)
    folder = cached("fashion_mnist", _download_fashion_mnist) if path is None else _existing(path)
    data = _with_test(read_fashion_mnist, folder, test_path)
    pipeline = _pipeline(data[0], train_transform, erase_probability, mean, std)
    return _splits(*data, _FASHION_MNIST_CLASSES, crop_padding, flip, pipeline, mean, std, val_fraction, split_seed)


def cifar10(
    path: str | None = None,
    crop_padding: int = 4,
    flip: bool = True,
    mean: Sequence[float] = (0.4914, 0.4822, 0.4465),
    std: Sequence[float] = (0.247, 0.2435, 0.2616),
    val_fraction: float | None = 0.1,
    split_seed: int = 0,
    train_transform: Any = None,
    erase_probability: float | None = None,
    test_path: str | None = None,
    like: Mapping[str, Any] | None = None,
) -> Splits:
    mean, std = normalisation(mean, std, like)
    data = _with_test(
        read_cifar10, cached("cifar10", _download_cifar10) if path is None else _existing(path), test_path
    )
    pipeline = _pipeline(data[0], train_transform, erase_probability, mean, std)
    return _splits(*data, _CIFAR10_CLASSES, crop_padding, flip, pipeline, mean, std, val_fraction, split_seed)


def _with_test(
    read: Callable[[Path], tuple[Labelled, Labelled]], path: Path, test_path: str | None
) -> tuple[Labelled, Labelled]:
    train, test = read(path)
    return train, read(_existing(test_path))[1] if test_path else test


def _existing(path: str) -> Path:
    found = Path(str(path)).expanduser()
    if not found.exists():
        raise UsageError(
            f"data.path={path} does not exist. Name a folder of the data set's original files, "
            "or leave data.path out to download them."
        )
    return found


def _pipeline(
    train: Labelled, transform: Any, erase_probability: float | None, mean: Sequence[float], std: Sequence[float]
) -> Any:
    if not transform and not erase_probability:
        return None
    from trainer.data.images.transforms import Pipeline  # torchvision takes seconds to import

    _, size, _, channels = train.images.shape
    pipeline = Pipeline(
        "train_transform", transform, size, mean, std, erase_probability, "L" if channels == 1 else "RGB"
    )
    if not pipeline.normalises or pipeline.channels != channels:
        raise UsageError(f"data.train_transform must leave an image of bytes with {channels} channel(s), as it gets.")
    return pipeline


def _splits(
    train: Labelled,
    test: Labelled,
    classes: str,
    crop_padding: int,
    flip: bool,
    pipeline: Any,
    mean: Sequence[float],
    std: Sequence[float],
    val_fraction: float | None,
    split_seed: int,
) -> Splits:
    _, size, _, channels = train.images.shape
    check.whole("crop_padding", crop_padding, 0, size // 2)
    check.flag("flip", flip)
    val = test
    if val_fraction is not None:
        mask = draw_by_class(train.labels, val_fraction, split_seed)
        train, val = (Labelled(train.images[part], train.labels[part]) for part in (~mask, mask))
    class_names = classes.split(",")
    return Splits(
        train=InMemoryImages(*train, mean, std, crop_padding, flip, pipeline),
        val=InMemoryImages(*val, mean, std) if len(val.labels) else None,
        test=None if val is test else InMemoryImages(*test, mean, std),
        fingerprint="".join(f"{zlib.crc32(np.ascontiguousarray(part).data):08x}" for part in (*train, *val)),
        description=f"{len(class_names)} classes of {size} × {size} images, in memory",
        val_is_test=val_fraction is None,
        **facts(class_names, channels, size, (mean, std)),
    )


def _download_fashion_mnist(folder: Path) -> None:
    from torchvision.datasets import FashionMNIST

    urls = [FashionMNIST.mirrors[0] + name for name, _ in FashionMNIST.resources]
    debian = (
        " On Debian or Ubuntu: apt install dataset-fashion-mnist, then data.path=/usr/share/datasets/fashion-mnist."
    )
    _download(FashionMNIST, folder, urls, debian)


def _download_cifar10(folder: Path) -> None:
    from torchvision.datasets import CIFAR10

    _download(CIFAR10, folder, [CIFAR10.url])


def _download(dataset: Any, folder: Path, urls: list[str], advice: str = "") -> None:
    # torchvision sets no timeout, and would wait for ever behind a firewall that drops packets.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_SILENT_SERVER_SECONDS)
    try:
        dataset(folder, download=True)
    except (OSError, HTTPException, RuntimeError) as error:
        files = "".join(f"\n  {url}" for url in urls)
        raise UsageError(
            f"Cannot download the data set ({error}). If this machine is offline, fetch the following "
            f"on another, copy it into a folder here, and set data.path to that folder.{advice}{files}"
        ) from None
    finally:
        socket.setdefaulttimeout(timeout)
