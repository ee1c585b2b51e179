"""Readers for the original files of Fashion-MNIST and CIFAR-10.

torchvision's need them unpacked under its own folder names, and unpickle CIFAR-10. These write nothing and run no code.
"""

import gzip
import math
import struct
import tarfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer.data.pickles import load_inert
from trainer.errors import UsageError

CIFAR_ARCHIVES = ("cifar-10-python.tar.gz", "cifar-10-binary.tar.gz")
_CIFAR_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_CIFAR_BYTES = 3 * 32 * 32
_CLASSES = 10


class Labelled(NamedTuple):
    images: np.ndarray  # (N, H, W, C), uint8
    labels: np.ndarray  # (N,)


def read_fashion_mnist(folder: Path) -> tuple[Labelled, Labelled]:
    """The training and the test split."""

    def split(prefix: str) -> Labelled:
        images_file = _find_idx(folder, f"{prefix}-images", 3)
        labels_file = _find_idx(folder, f"{prefix}-labels", 1)
        images = _read_idx(images_file, 3)[..., None]
        if images.shape[1:] != (28, 28, 1):
            raise _damaged(images_file, "its images are not 28 × 28")
        return _labelled(images, _read_idx(labels_file, 1), labels_file)

    return split("train"), split("t10k")


def read_cifar10(path: Path) -> tuple[Labelled, Labelled]:
    """The training and the test split, from the Python or the binary version, packed or not."""
    archives = [file for file in (path, *(path / name for name in CIFAR_ARCHIVES)) if file.is_file()]
    folders = [path / name for name in ("", "cifar-10-batches-py", "cifar-10-batches-bin")]
    files = {file.stem: file for folder in folders for file in folder.glob("*_batch*") if _is_batch(file)}
    if archives and len(files) < len(_CIFAR_BATCHES):
        batches = _read_cifar_archive(archives[0])
    else:
        batches = {name: _parse_cifar(_read(file), file) for name, file in files.items()}
    if missing := [name for name in _CIFAR_BATCHES if name not in batches]:
        raise UsageError(
            f"{path} has no {missing[0]}. Set data.path to a folder with {CIFAR_ARCHIVES[0]} or its "
            "unpacked files, or to null to download them."
        )
    *train, test = (batches[name] for name in _CIFAR_BATCHES)
    return Labelled(*map(np.concatenate, zip(*train, strict=True))), test


def _damaged(file: Path, reason: object) -> UsageError:
    return UsageError(f"Cannot read {file}: {reason}. Replace it with the data set's original file.")


def _read(file: Path) -> bytes:
    try:
        content = file.read_bytes()
        # By content, since some browsers unpack a download and keep its name.
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise _damaged(file, error) from None


def _labelled(images: np.ndarray, labels: np.ndarray, file: Path) -> Labelled:
    if labels.shape != (len(images),) or not len(images):
        raise _damaged(file, f"it has {labels.size} labels for {len(images)} images")
    if not np.isin(labels, range(_CLASSES)).all():
        raise _damaged(file, f"it has labels other than 0 to {_CLASSES - 1}")
    return Labelled(images, labels.astype(np.uint8))


def _find_idx(folder: Path, stem: str, dimensions: int) -> Path:
    kind = f"idx{dimensions}-ubyte"
    for subfolder in ("", "raw", "FashionMNIST/raw"):
        for name in (f"{stem}-{kind}", f"{stem}.{kind}", f"{stem}-{kind}.gz"):
            if (file := folder / subfolder / name).is_file():
                return file
    raise UsageError(
        f"{folder} has no {stem}-{kind}.gz. Set data.path to a folder with Fashion-MNIST's four files, "
        "packed or not, or to null to download them."
    )


def _read_idx(file: Path, dimensions: int) -> np.ndarray:
    content = _read(file)
    header = 4 + 4 * dimensions
    if len(content) < header or content[:4] != bytes([0, 0, 8, dimensions]):
        raise _damaged(file, "it is not an IDX file of bytes")
    shape = struct.unpack(f">{dimensions}I", content[4:header])
    if len(content) != header + math.prod(shape):
        raise _damaged(file, f"it should hold {math.prod(shape)} values and has {len(content) - header}")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


def _is_batch(file: Path) -> bool:
    return file.name.removesuffix(".bin") in _CIFAR_BATCHES


def _read_cifar_archive(archive: Path) -> dict[str, Labelled]:
    batches = {}
    try:
        with tarfile.open(archive) as members:
            for member in members:
                name = Path(member.name)
                if member.isfile() and _is_batch(name) and (content := members.extractfile(member)):
                    batches[name.stem] = _parse_cifar(content.read(), archive / name.name)
            # gzip compares its checksum only at the end of the stream.
            while members.fileobj and members.fileobj.read(2**20):
                pass
    except (OSError, EOFError, zlib.error, tarfile.TarError):
        raise _damaged(archive, "it is not a whole tar archive") from None
    return batches


def _parse_cifar(content: bytes, file: Path) -> Labelled:
    try:
        if file.suffix == ".bin":
            records = np.frombuffer(content, np.uint8).reshape(-1, 1 + _CIFAR_BYTES)
            labels, pixels = records[:, 0], records[:, 1:]
        else:
            loaded = load_inert(content, encoding="bytes")
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in loaded.items()}
            labels, pixels = np.array(batch["labels"], np.int64), np.frombuffer(batch["data"].raw, np.uint8)
        planes = pixels.reshape(-1, 3, 32, 32)
    except Exception as error:  # a damaged pickle can raise almost anything
        raise _damaged(file, f"it is not a CIFAR-10 batch ({error})") from None
    return _labelled(np.stack([planes[:, channel] for channel in range(3)], axis=-1), labels, file)
