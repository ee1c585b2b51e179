"""data=image_folder, on folders as people have them."""

import pickle
import shutil
import struct
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT
from hydra.utils import instantiate
from omegaconf import OmegaConf
from PIL import Image, ImageOps
from torchvision import datasets
from torchvision.transforms import v2

from trainer.data.images import files as image_files
from trainer.data.images.files import load_image
from trainer.errors import RunError, UsageError

CONF = ROOT / "conf/data/image_folder.yaml"


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path_factory.mktemp("cache")))


def read(path, **keys):
    """The shipped option, at a small size."""
    config = OmegaConf.create({"data": OmegaConf.load(CONF)})
    del config.data.defaults
    config.data.image_size = 8
    return instantiate(config.data, _convert_="all", _partial_=True)(path=path, **keys)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def write(root, counts):
    for folder, count in counts.items():
        (root / folder).mkdir(parents=True)
        for number in range(count):
            pixels = noise(9 + number, 14, 3, seed=[number, *folder.encode()])
            Image.fromarray(pixels).save(root / folder / f"{number:02}.png")
    return root


def contents(dataset):
    samples = []
    with torch.random.fork_rng(devices=[]):
        for index in range(len(dataset)):
            torch.manual_seed(index)
            image, label = dataset[index]
            samples.append((image.numpy().tobytes(), label))
    return samples


def assert_same(first, second):
    assert (first.class_names, first.sizes) == (second.class_names, second.sizes)
    assert contents(first.train) == contents(second.train) and contents(first.val) == contents(second.val)


def test_a_clean_folder_agrees_with_torchvision(tmp_path):
    splits = read(write(tmp_path, {"train/cat": 3, "train/dog": 2, "val/cat": 1, "val/dog": 2}))
    assert splits.sizes == {"num_classes": 2, "in_channels": 3, "image_size": 8}
    assert (splits.inference["class_names"], splits.inference["std"]) == (["cat", "dog"], [0.229, 0.224, 0.225])
    finish = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    finish.append(v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    for name, steps in {
        "train": [v2.RandomResizedCrop(8, scale=(0.35, 1)), v2.RandomHorizontalFlip()],
        "val": [v2.Resize(8), v2.CenterCrop(8)],
    }.items():
        ours = pickle.loads(pickle.dumps(getattr(splits, name)))
        theirs = datasets.ImageFolder(tmp_path / name, v2.Compose(steps + finish))
        assert splits.class_names == theirs.classes
        for (image, label), (expected, expected_label) in zip(contents(ours), contents(theirs), strict=True):
            assert type(label) is int and label == expected_label
            np.testing.assert_allclose(*(np.frombuffer(x, np.float32) for x in (image, expected)), atol=1e-5)


def test_a_messy_folder_gives_the_same_as_a_clean_one(tmp_path):
    clean = write(tmp_path / "clean", {"crème brûlée": 6, "crumble": 5, "tart": 7})
    messy = shutil.copytree(clean, tmp_path / "my [photos]")
    (messy / "crème brûlée").rename(messy / unicodedata.normalize("NFD", "crème brûlée"))
    write(messy, {".ipynb_checkpoints": 1, "__MACOSX/tart": 1, "tart/.ipynb_checkpoints": 1, "New folder": 0})
    for junk in (".DS_Store", "Thumbs.db", "labels.csv", "tart/._00.jpg", "tart/Thumbs.db", "tart/.DS_Store"):
        (messy / junk).write_bytes(b"\0\5\26\7")
    (messy / "crumble").rename(tmp_path / "elsewhere")
    (messy / "crumble").symlink_to(tmp_path / "elsewhere")
    (messy / "tart/01.png").unlink()
    (messy / "tart/01.png").symlink_to(clean / "tart/01.png")
    (messy / "tart/up").symlink_to("..")
    (messy / "tart/here").symlink_to(".")
    assert read(messy).fingerprint == read(clean).fingerprint
    (messy / "tart/02.png").rename(messy / "tart/02 été (1).JPG")
    (messy / "tart/03.png").rename(messy / "tart/03 caf\udce9.png")
    assert_same(read(messy), read(clean))
    assert read(messy).description == read(clean).description


def test_the_fingerprint_notices_other_images_and_another_split(tmp_path):
    original = read(write(tmp_path, {"a": 10, "b": 10})).fingerprint
    assert read(tmp_path, split_seed=1).fingerprint != original
    shutil.copy(tmp_path / "a/00.png", tmp_path / "a/09.png")
    assert read(tmp_path).fingerprint != original


def picture(kind):
    """An image, how to save it, and the RGB values that it shows."""
    grey, rgb = noise(5, 7), noise(5, 7, 3)
    three = np.stack([grey] * 3, -1)
    palette = Image.fromarray(grey % 4)
    palette.putpalette(rgb[0, :4].tobytes())
    alpha = np.where(grey > 127, 255, 0).astype(np.uint8)
    deep = grey.astype(np.uint16) * 257
    return {
        "grey.png": (Image.fromarray(grey), {}, three),
        "bilevel.png": (Image.fromarray(grey > 127), {}, (three > 127) * 255),
        "16-bit.png": (Image.fromarray(deep), {}, three),
        "16-bit.pgm": (Image.fromarray(deep.astype(np.int32)), {}, three),
        "16-bit big-endian.tif": (Image.fromarray(deep.astype(">u2")), {}, three),
        "float.tif": (Image.fromarray(np.float32(grey / 255)), {}, three),
        "palette.gif": (palette, {}, rgb[0][grey % 4]),
        "palette.png": (palette, {"transparency": 0}, np.where(three % 4, rgb[0][grey % 4], 255)),
        "rgba.png": (Image.fromarray(np.dstack([rgb, alpha])), {}, np.where(three > 127, rgb, 255)),
        "grey alpha.png": (Image.fromarray(np.dstack([grey, alpha])), {}, np.where(three > 127, three, 255)),
        "cmyk.tif": (Image.fromarray(rgb).convert("CMYK"), {}, rgb),
        "cmyk.jpg": (Image.new("CMYK", (7, 5), (0, 255, 255, 0)), {}, np.full((5, 7, 3), [255, 0, 0])),
        "bad exif.png": (Image.fromarray(rgb), {"exif": b"Exif\0\0nonsense"}, rgb),
        "lossless.webp": (Image.fromarray(rgb), {"lossless": True}, rgb),
    }[kind]


@pytest.mark.parametrize(
    "kind",
    [
        *("grey.png", "bilevel.png", "16-bit.png", "16-bit.pgm", "16-bit big-endian.tif", "float.tif"),
        *("palette.gif", "palette.png", "rgba.png", "grey alpha.png", "cmyk.tif", "cmyk.jpg"),
        *("bad exif.png", "lossless.webp"),
    ],
)
def test_every_kind_of_image_shows_its_true_colours(tmp_path, kind):
    image, options, expected = picture(kind)
    image.save(tmp_path / kind, **options)
    np.testing.assert_array_equal(load_image(str(tmp_path / kind), 100), expected)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_rotation_agrees_with_pillow(tmp_path, suffix):
    file, exif = tmp_path / f"photo.{suffix}", Image.Exif()
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        Image.fromarray(noise(5, 7, 3)).save(file, exif=exif)
        with Image.open(file) as stored:
            np.testing.assert_array_equal(load_image(str(file), 100), ImageOps.exif_transpose(stored))
        assert load_image(str(file), 100).size == ((5, 7) if orientation > 4 else (7, 5))


def test_a_photo_with_unsound_metadata_is_still_turned_upright(tmp_path):
    # The orientation, and a resolution that is text where Pillow would write a fraction.
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc", 0)
    Image.fromarray(noise(5, 7, 3)).save(tmp_path / "a.png", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    np.testing.assert_array_equal(load_image(str(tmp_path / "a.png"), 100), np.rot90(noise(5, 7, 3), -1))


def test_the_split_leaves_every_class_in_training(tmp_path):
    write(tmp_path, {"a": 20, "b": 10, "c": 2, "d": 1})
    for seed in range(10):
        splits = read(tmp_path, val_fraction=0.5, split_seed=seed)
        assert set(splits.train.labels) == {0, 1, 2, 3} and 6 < len(splits.val) < 26
        assert len({*splits.train.paths, *splits.val.paths}) == len(splits.train) + len(splits.val) == 33
    assert read(tmp_path, val_fraction=0).val is None


def test_validation_uses_the_training_classes(tmp_path):
    write(tmp_path, {"Train/ant": 1, "Train/bee": 1, "Train/cat": 1, "valid/cat": 2, "test/other": 1})
    assert [label for _, label in read(tmp_path).val] == [2, 2]
    with pytest.raises(UsageError, match=r"data\.val_fraction=0\.2 has no effect"):
        read(tmp_path, val_fraction=0.2)
    write(tmp_path, {"valid/bees": 1})
    with pytest.raises(UsageError, match=r"no training images: bees\. Did you mean bee\?"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("counts", "classes", "note"),
    [
        ({"bus": 2, "train": 2, "train/old": 1}, ["bus", "train"], "held out"),
        ({"train/a": 2, "train/b": 2, "test": 3}, ["a", "b"], "held out"),
        ({"train": 1, "train/a/2020": 2, "train/b": 2}, ["a", "b"], "1 outside any class"),
        ({"a/images": 2, "b/images": 2}, ["a", "b"], "2 classes (a, b)"),
        ({"cat/persian": 1, "cat/siamese": 1, "dog/pug": 1, "dog/collie": 1}, ["cat", "dog"], "held out"),
    ],
)
def test_layouts(tmp_path, counts, classes, note):
    splits = read(write(tmp_path, counts))
    assert splits.class_names == classes and note in splits.description


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({}, "no class folders"),
        ({"train": 2, "test": 2}, "train has no class folders"),
        ({"train/a": 2, "train/b": 2, "val": 2}, "val has no class folders"),
        ({"pets/a": 2, "pets/b": 2}, "one folder only, pets/"),
        ({"learn/a": 2, "val/a": 2}, "no train/"),
        ({"train/a": 2, "val/a": 2, "valid/a": 2}, "both val/ and valid/"),
        ({"a": 2, "b": 2, "Test_set": 2}, "Test_set would be trained on as a class"),
        ({"train/a": 2, "train/b": 2, "train/more/a": 1, "train/more/b": 1}, "more would be trained on as a class"),
        ({"all/a": 2, "all/b": 2, "few/a": 1}, "all/ and few/ look like splits"),
        ({"x/x/a": 2, "x/x/b": 2, "y/y/a": 1, "y/y/b": 1, "z/z": 1}, "x/ and y/ look like splits"),
        ({f"fold{n}/{name}": 1 for n in range(5) for name in "ab"}, "look like splits"),
    ],
)
def test_a_layout_that_cannot_work_is_explained(tmp_path, counts, message):
    with pytest.raises(UsageError, match=message):
        read(write(tmp_path, counts))


def test_splits_with_other_names_are_not_taken_for_classes(tmp_path):
    write(tmp_path, {"training_set/cat": 2, "training_set/dog": 2, "test_set/cat": 1, "test_set/dog": 1})
    splits = read(tmp_path)
    assert (splits.class_names, len(splits.train) + len(splits.val)) == (["cat", "dog"], 4)
    splits = read(tmp_path, train_folder="training_set", val_folder="test_set")
    assert (splits.class_names, len(splits.train), len(splits.val)) == (["cat", "dog"], 4, 2)
    assert read(tmp_path, train_folder=".").class_names == ["test_set", "training_set"]


def test_files_with_unknown_suffixes_are_counted(tmp_path):
    for name in ("a/1.tga", "a/2.TGA", "c/3.dcm"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(UsageError, match=r"no class folders with images; 3 with an unknown suffix"):
        read(tmp_path)
    assert "3 with an unknown suffix not read (.tga, .dcm)" in read(write(tmp_path, {"b": 2, "d": 2})).description


def test_the_images_in_a_run_folder_are_no_class(tmp_path):
    before = read(write(tmp_path, {"a": 2, "b": 2}))
    write(tmp_path, {"outputs/run/media": 2})
    for name in ("overrides.yaml", "summary.json"):
        (tmp_path / "outputs/run" / name).touch()
    after = read(tmp_path)
    assert (after.fingerprint, after.description) == (before.fingerprint, before.description)


def test_the_fingerprint_is_the_one_that_saved_runs_hold(tmp_path):
    for name in ("é/2.png", "é/deep/1.png", "é/10.JPG", "b/1.png", "b/2.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name, "utf-8")
    assert read(tmp_path, check_images=False, _old_split=True).fingerprint == "fed4292dad955651ee8423d625c1c32b"


def test_a_broken_link_to_a_class_is_not_passed_over(tmp_path):
    (write(tmp_path, {"a": 2, "c": 2}) / "b").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UsageError, match=f"{tmp_path / 'b'} leads nowhere"):
        read(tmp_path)


def test_damaged_images_are_named_or_skipped_and_counted(tmp_path):
    clean = write(tmp_path / "clean", {"a": 5, "b": 5})
    messy = shutil.copytree(clean, tmp_path / "messy")
    Image.fromarray(noise(64, 64, 3)).save(messy / "a/00 cut.jpg")
    (messy / "a/00 cut.jpg").write_bytes((messy / "a/00 cut.jpg").read_bytes()[:-500])
    (messy / "a/empty.png").touch()
    (messy / "a/page.jpg").write_text("<html>404</html>")
    (messy / "b/gone.png").symlink_to("nowhere.png")
    Image.new("1", (9000, 9000)).save(messy / "b/huge.png")
    Image.new("1", (1, 5000)).save(messy / "b/strip.png")
    with pytest.raises(UsageError, match=r"6 of the images.*data\.skip_damaged=true") as raised:
        read(messy)
    for name in ("a/00 cut.jpg", "a/empty.png", "a/page.jpg", "b/gone.png", "b/huge.png", "b/strip.png"):
        assert f"{messy / name}: " in str(raised.value)
    skipping = read(messy, skip_damaged=True)
    assert_same(skipping, read(clean))
    assert "6 damaged" in skipping.description
    with pytest.raises(RunError, match=r"00 cut\.jpg"):
        read(messy, check_images=False, val_fraction=0).train[0]


def test_only_a_class_that_changed_is_checked_again(tmp_path, monkeypatch):
    read(write(tmp_path, {"a": 3, "b": 3}))
    decoded = []
    monkeypatch.setattr(image_files, "load_image", lambda path, *_, **__: decoded.append(Path(path)))
    read(tmp_path)
    assert not decoded
    (tmp_path / "b/01.png").write_bytes(b"changed")
    read(tmp_path)
    assert sorted(decoded) == sorted((tmp_path / "b").iterdir())


def test_own_transforms_decide_the_channels_and_are_not_normalised_twice(tmp_path):
    write(tmp_path, {"a": 2, "b": 2})
    own = v2.Compose([v2.Resize((8, 8)), v2.Grayscale(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    state = torch.get_rng_state()
    splits = read(tmp_path, train_transform=[v2.RandomHorizontalFlip(), own], val_transform=own)
    assert torch.equal(torch.get_rng_state(), state)
    assert splits.sizes["in_channels"] == 1 and "mean" not in splits.inference
    assert torch.equal(splits.val[0][0], own(load_image(splits.val.paths[0].decode(), 1000)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train_transform": [v2.Resize(9)]}, r"data.train_transform must give .* \(3, 9, 9\)"),
        ({"val_transform": ["Resize"]}, "data.val_transform holds 'Resize'"),
        ({"val_transform": [v2.Grayscale()], "mean": 0.5, "std": 0.5}, "3 and 1 channels"),
        ({"val_transform": [v2.ToImage(), v2.ToDtype(torch.float32)]}, "val_transform converts to floats"),
        ({"skip_damaged": True, "check_images": False}, "needs data.check_images=true"),
        ({"val_fraction": 1}, "data.val_fraction=1 "),
        ({"train_folder": "aa"}, "data.train_folder=aa is not a folder.*Did you mean a"),
        ({"train_folder": ".", "val_folder": "a"}, "would be trained on too"),
        ({"path": None}, "data.path=null"),
    ],
)
def test_a_bad_key_is_named(tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        read(**{"path": write(tmp_path, {"a": 2, "b": 2})} | keys)
