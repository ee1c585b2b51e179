"""Fashion-MNIST and CIFAR-10: their files, their download and their batches."""

import functools
import gzip
import hashlib
import pickle
import shutil
import socket
import struct
import subprocess
import sys
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT
from torchvision import datasets
from torchvision.transforms.v2 import functional as TF

from trainer.data import image_sets
from trainer.data.image_sets import cifar10, fashion_mnist
from trainer.data.images.batches import InMemoryImages
from trainer.errors import UsageError

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def random_seeds(count):
    return np.random.default_rng(0).integers(0, 2**64, count, dtype=np.uint64)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def write_fashion(folder, spell=lambda name: f"{name}.gz", pack=gzip.compress):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for prefix, count in (("train", 100), ("t10k", 20)):
        images = rng.integers(0, 256, (count, 28, 28), dtype=np.uint8)
        labels = np.arange(count, dtype=np.uint8) % 10
        (folder / spell(f"{prefix}-images-idx3-ubyte")).write_bytes(pack(idx(images)))
        (folder / spell(f"{prefix}-labels-idx1-ubyte")).write_bytes(pack(idx(labels)))
    return folder


def python2_pickle(rows, labels):
    """A batch as Python 2 and numpy 1 wrote it, which is how the original files are."""
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
        + struct.pack("<cHcH", b"M", len(rows), b"M", 3072)
        + b"\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        + b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<I", rows.size)
        + rows.tobytes()
        + b"tbU\x06labels]("
        + b"".join(b"K" + bytes([label]) for label in labels)
        + b"eu."
    )


def write_cifar(folder, form="python2"):
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name in BATCHES:
        rows, labels = rng.integers(0, 256, (4, 3072), dtype=np.uint8), rng.integers(0, 10, 4).tolist()
        if form == "binary":
            (folder / f"{name}.bin").write_bytes(np.column_stack([np.uint8(labels), rows]).tobytes())
        elif form == "python2":
            (folder / name).write_bytes(python2_pickle(rows, labels))
        else:
            (folder / name).write_bytes(pickle.dumps({"data": rows, "labels": labels}, protocol=form))
    return folder


def pack_cifar(folder, archive):
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(folder, "cifar-10-batches-py")
    return archive


def md5(file):
    return hashlib.md5(file.read_bytes()).hexdigest()


@pytest.mark.parametrize("channels", [1, 3])
def test_augmentation_is_every_crop_and_flip_of_torchvision_equally_often(monkeypatch, channels):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    images = np.random.default_rng(0).integers(1, 256, (3, 6, 5, channels), dtype=np.uint8)
    mean, std = [0.4, 0.5, 0.6][:channels], [0.2, 0.3, 0.4][:channels]
    data = InMemoryImages(images, np.array([7, 8, 9]), mean, std, crop_padding=2, flip=True)
    indices = np.arange(6000) % 3
    inputs, targets = data.batch(indices, random_seeds(6000))
    assert inputs.dtype == torch.float32 and inputs.stride() == (30 * channels, 1, 5 * channels, channels)
    assert targets.dtype == torch.int64 and targets.tolist() == (indices + 7).tolist()

    padded = TF.pad(torch.from_numpy(images).permute(0, 3, 1, 2), [2]) / 255
    crops = [TF.crop(padded, top, left, 6, 5) for top in range(5) for left in range(5)]
    expected = TF.normalize(torch.stack(crops + [TF.horizontal_flip(crop) for crop in crops]), mean, std)
    matches = (expected[:, indices] - inputs).abs().amax((2, 3, 4)) < 1e-5  # (variants, B)
    assert (matches.sum(0) == 1).all()
    assert matches.sum(1).min() > 75 and matches.sum(1).max() < 165  # 120 ± 4 standard deviations


@pytest.mark.parametrize("channels", [1, 3])
def test_batches_are_not_channels_last_on_a_machine_with_an_apple_gpu(monkeypatch, channels):
    def batch():
        images = np.random.default_rng(0).integers(0, 256, (2, 6, 5, channels), dtype=np.uint8)
        return InMemoryImages(images, np.arange(2), [0.5], [0.5], 1, True).batch(np.arange(2), random_seeds(2))[0]

    usual = batch()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert batch().stride() == (30 * channels, 30, 5, 1) and torch.equal(batch(), usual)


def test_a_sample_does_not_depend_on_its_batch(tmp_path):
    train = cifar10(write_cifar(tmp_path / "c"), val_fraction=0).train
    indices, seeds = np.array([3, 1, 3, 19, 0, 7, 5]), random_seeds(7)
    whole = train.batch(indices, seeds)[0]
    parts = [train.batch(indices[part], seeds[part])[0] for part in (slice(0, 1), slice(1, 1), slice(1, 7))]
    assert torch.equal(whole, torch.cat(parts))
    assert not torch.equal(whole[0], whole[2])


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_real_fashion_mnist_agrees_with_torchvision(tmp_path):
    splits = fashion_mnist(str(DEBIAN))
    assert (len(splits.train), len(splits.val), len(splits.test)) == (54_000, 6_000, 10_000)
    assert splits.sizes == {"num_classes": 10, "in_channels": 1, "image_size": 28}
    assert splits.class_names == datasets.FashionMNIST.classes
    for name in ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"):
        (tmp_path / name).write_bytes(gzip.decompress((DEBIAN / f"{name}.gz").read_bytes()))
    inputs, targets = splits.test.batch(np.arange(10_000), random_seeds(10_000))
    expected = datasets.mnist.read_image_file(tmp_path / "t10k-images-idx3-ubyte")[:, None] / 255
    torch.testing.assert_close(inputs, (expected - 0.286) / 0.353)
    assert torch.equal(targets, datasets.mnist.read_label_file(tmp_path / "t10k-labels-idx1-ubyte"))
    assert abs(inputs.mean()) < 0.01 and abs(inputs.std() - 1) < 0.01


def test_fashion_mnist_is_the_same_however_it_was_unpacked(tmp_path):
    write_fashion(tmp_path / "torchvision/FashionMNIST/raw", str, bytes)
    folders = [
        write_fashion(tmp_path / "packed"),
        write_fashion(tmp_path / "unpacked by a browser", pack=bytes),
        write_fashion(tmp_path / "dotted", lambda name: name.replace("-idx", ".idx"), bytes),
        tmp_path / "torchvision",
    ]
    before = sorted(tmp_path.rglob("*"))
    assert len({fashion_mnist(folder).fingerprint for folder in folders}) == 1
    assert sorted(tmp_path.rglob("*")) == before
    original = fashion_mnist(folders[0]).fingerprint
    (folders[0] / "train-labels-idx1-ubyte.gz").write_bytes(idx(np.zeros(100, np.uint8)))
    assert fashion_mnist(folders[0]).fingerprint != original


def test_reading_local_files_does_not_import_torchvision(tmp_path):
    code = (
        "import sys, trainer.models.convnet; from trainer.data.image_sets import *;"
        "fashion_mnist(sys.argv[1]); cifar10(sys.argv[2]); sys.exit('torchvision' in sys.modules)"
    )
    folders = write_fashion(tmp_path / "f"), write_cifar(tmp_path / "c")
    subprocess.run([sys.executable, "-c", code, *folders], check=True, cwd=ROOT)


def test_validation_can_come_from_the_training_images(tmp_path):
    folder = write_fashion(tmp_path)
    splits = fashion_mnist(folder, val_fraction=0.2)
    assert (splits.inference["mean"], splits.inference["std"]) == ([0.286], [0.353])
    assert not splits.val_is_test and np.bincount(splits.val.labels).tolist() == [2] * 10
    assert len({image.tobytes() for image in (*splits.train.images, *splits.val.images)}) == 100
    assert splits.fingerprint == fashion_mnist(folder, val_fraction=0.2).fingerprint
    assert splits.fingerprint != fashion_mnist(folder, val_fraction=0.2, split_seed=1).fingerprint
    assert fashion_mnist(folder, val_fraction=0).val is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Sign in</html>", "not an IDX file"),
        (gzip.compress(idx(np.zeros(100, np.uint8)))[:-9], "Cannot read"),
        (idx(np.zeros(100, np.uint8))[:-1], "should hold 100 values and has 99"),
        (idx(np.zeros(99, np.uint8)), "99 labels for 100 images"),
        (idx(np.full(100, 10, np.uint8)), "labels other than 0 to 9"),
    ],
    ids=["html", "cut archive", "cut file", "too few", "unknown label"],
)
def test_a_damaged_file_is_named(tmp_path, content, message):
    file = write_fashion(tmp_path) / "train-labels-idx1-ubyte.gz"
    file.write_bytes(content)
    with pytest.raises(UsageError, match=message) as raised:
        fashion_mnist(tmp_path)
    assert str(file) in str(raised.value)


@pytest.mark.parametrize(
    "bad",
    [
        {"crop_padding": -1},
        {"crop_padding": 1.5},
        {"flip": "no"},
        {"mean": [0.5, 0.5, 0.5]},
        {"mean": [127.5]},
        {"std": [0]},
        {"val_fraction": 10},
        {"path": "no/such/folder"},
    ],
    ids=str,
)
def test_a_bad_key_is_named(tmp_path, bad):
    with pytest.raises(UsageError, match=f"data.{next(iter(bad))}="):
        fashion_mnist(**{"path": write_fashion(tmp_path)} | bad)


@pytest.mark.parametrize(("read", "file"), [(fashion_mnist, "train-images"), (cifar10, "data_batch_1")])
def test_a_missing_file_is_named(tmp_path, read, file):
    with pytest.raises(UsageError, match=f"has no {file}"):
        read(tmp_path)


@pytest.mark.filterwarnings("ignore:dtype", "ignore:numpy.core")
def test_every_form_of_cifar10_agrees_with_torchvision(tmp_path, monkeypatch):
    original = write_cifar(tmp_path / "root/cifar-10-batches-py")
    monkeypatch.setattr(datasets.CIFAR10, "_check_integrity", lambda self: True)
    monkeypatch.setattr(datasets.CIFAR10, "_load_meta", lambda self: None)
    train, test = (datasets.CIFAR10(original.parent, train=flag) for flag in (True, False))
    archive = pack_cifar(original, tmp_path / "cifar-10-python.tar.gz")
    others = [write_cifar(tmp_path / str(form), form) for form in ("binary", 2, 4, 5)]
    for path in (original, original.parent, archive, archive.parent, *others):
        splits = cifar10(path, val_fraction=0)
        for ours, theirs in ((splits.train, train), (splits.test, test)):
            assert np.array_equal(ours.images, theirs.data) and ours.labels.tolist() == theirs.targets
    archive.write_bytes(archive.read_bytes()[:-4])
    with pytest.raises(UsageError, match=r"cifar-10-python\.tar\.gz: it is not a whole"):
        cifar10(archive)


def test_a_cifar_pickle_cannot_run_code(tmp_path):
    marker = tmp_path / "ran"
    (write_cifar(tmp_path / "c") / "test_batch").write_bytes(f"cos\nmkdir\n(V{marker}\ntR.".encode())
    with pytest.raises(UsageError, match=r"test_batch.*os\.mkdir"):
        cifar10(tmp_path / "c")
    assert not marker.exists()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The folder that a loopback server serves in place of the data sets' hosts."""
    served = write_fashion(tmp_path / "served")
    archive = pack_cifar(write_cifar(tmp_path / "cifar"), served / "cifar-10-python.tar.gz")
    server = HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=served))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [url])
    resources = [(name, md5(served / name)) for name, _ in datasets.FashionMNIST.resources]
    monkeypatch.setattr(datasets.FashionMNIST, "resources", resources)
    monkeypatch.setattr(datasets.CIFAR10, "url", url + archive.name)
    monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", md5(archive))
    for split in ("train_list", "test_list"):
        batches = [(name, md5(tmp_path / "cifar" / name)) for name, _ in getattr(datasets.CIFAR10, split)]
        monkeypatch.setattr(datasets.CIFAR10, split, batches)
    monkeypatch.setattr(datasets.CIFAR10, "_load_meta", lambda self: None)
    yield served
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("read", [fashion_mnist, cifar10])
def test_downloads_once_and_keeps_nothing_of_a_bad_download(mirror, read):
    expected = read(mirror).fingerprint
    files = {file: file.read_bytes() for file in mirror.glob("*.gz") if "train" not in file.name}
    for file in files:
        file.write_bytes(b"<html>Sign in</html>")
    with pytest.raises(UsageError, match="Cannot download"):
        read()
    for file, content in files.items():
        file.write_bytes(content)
    assert read().fingerprint == expected
    shutil.rmtree(mirror)
    assert read().fingerprint == expected


@pytest.mark.parametrize("silent", [False, True], ids=["refused", "no answer"])
def test_offline_says_what_to_do(mirror, monkeypatch, silent):
    monkeypatch.setattr(image_sets, "_SILENT_SERVER_SECONDS", 0.05)
    with socket.socket() as host:
        host.bind(("127.0.0.1", 0))
        if silent:
            host.listen()
        url = f"http://127.0.0.1:{host.getsockname()[1]}/"
        monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [url])
        with pytest.raises(UsageError, match=r"offline.*data\.path") as raised:
            fashion_mnist()
    assert f"{url}t10k-labels-idx1-ubyte.gz" in str(raised.value)
    assert socket.getdefaulttimeout() is None
