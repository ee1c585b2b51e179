import bz2
import codecs
import errno
import fcntl
import gzip
import io
import json
import lzma
import os
import pickle
import random
import shutil
import tarfile
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import safetensors.numpy
import torch
from forked import Forked
from helpers import fit
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.data import decoding
from trainer.data.cache import cached
from trainer.data.text import files, python_source, text, windows
from trainer.data.text.token_formats import locate_ids
from trainer.data.text.tokenizers import stored_tokenizer
from trainer.data.tokens import tokens
from trainer.errors import UsageError

PROSE = "Zoë said “hello” 😀\nto 世界,\n\nand left.\n" * 8


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TRAINER_CACHE", str(folder))
    return folder


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def everything(dataset):
    return dataset.batch(np.arange(len(dataset)), np.zeros(len(dataset), np.uint64))


def ids_of(dataset):
    inputs, targets = everything(dataset)
    return [inputs[0, 0].item(), *targets[targets != -100].tolist()]


def read(path, **keys):
    splits = text(path, block_size=1, val_fraction=0, **keys)
    assert splits.val is None
    return splits.decode(ids_of(splits.train))


@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.parametrize("count", [80, 81, 82, 100, 130])
def test_windows_follow_the_formula_and_validation_covers_the_rest(tmp_path, monkeypatch, mapped, count):
    monkeypatch.setattr("trainer.data.text.token_files._MAX_MAPPED_BYTES", 1 << 20 if mapped else 0)
    ids = list(range(1000, 1000 + count))
    splits = tokens(write(tmp_path / "a.bin", np.array(ids, np.uint16).tobytes()), block_size=4)
    cut = int(count * 0.9)
    assert len(splits.train) == (cut - 1) // 4
    order = np.arange(len(splits.train))[::-1]
    inputs, targets = splits.train.batch(order, order)
    assert inputs.dtype == targets.dtype == torch.int64
    assert inputs.tolist() == [ids[4 * i : 4 * i + 4] for i in order]
    assert targets.tolist() == [ids[4 * i + 1 : 4 * i + 5] for i in order]
    inputs, targets = everything(splits.val)
    padding = -(count - cut - 1) % 4
    assert inputs.flatten().tolist() == ids[cut:-1] + [0] * padding
    assert targets.flatten().tolist() == ids[cut + 1 :] + [-100] * padding


def test_characters_are_numbered_in_sorted_order(tmp_path):
    content = PROSE + "".join(map(chr, range(0x400, 0x600)))  # more than one byte can number
    splits = text(write(tmp_path / "a.txt", content), "chars", block_size=1, val_fraction=0)
    alphabet = sorted(set(content))
    assert splits.sizes == {"vocab_size": len(alphabet), "block_size": 1}
    assert ids_of(splits.train) == [alphabet.index(character) for character in content]


@pytest.mark.parametrize("tokenizer", ["bytes", "chars"])
def test_the_stored_tokenizer_gives_a_prompt_the_ids_of_the_training_text(tmp_path, tokenizer):
    splits = text(write(tmp_path / "a.txt", PROSE), tokenizer, block_size=1, val_fraction=0)
    stored = stored_tokenizer(json.loads(json.dumps(splits.inference)))
    assert stored.encode_prompt(PROSE) == ids_of(splits.train)
    assert splits.sizes.items() <= splits.inference.items()
    if tokenizer == "chars":
        with pytest.raises(UsageError, match="The prompt has 'Q'"):
            stored.encode_prompt("ZoQ")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them_give_the_clean_text(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setattr(decoding, "_READ_CHARACTERS", 3)  # splits characters and CRLF
    mark = "\ufeff" if "16" in encoding else ""
    lines = f"\n{json.dumps({'id': 1, 'text': PROSE}, ensure_ascii=False)}\n \n" + '{"text": "a\u2028b"}'
    for name, content, clean in [("a.txt", PROSE, PROSE), ("a.JSONL", lines, f"{PROSE}\n\na\u2028b")]:
        assert read(write(tmp_path / name, (mark + content.replace("\n", newline)).encode(encoding))) == clean


def test_folders_and_globs_are_sorted_and_skip_junk(tmp_path, caplog):
    root = tmp_path / "my [old] books"
    for junk in [".DS_Store", "._a.txt", "__MACOSX/a.txt", ".ipynb_checkpoints/a.txt", "Thumbs.db", "a.txt~"]:
        write(root / junk, b"\0\xff")
    write(root / "sub/é.txt", "third")
    write(root / "b.jsonl", '{"body": "second"}\n{"body": ""}\n')
    write(root / "a.txt", "first")
    write(root / "blank.txt", "")
    assert read(root / "**/*.txt") == "first\n\nthird"
    assert read(root / "*", text_field="body") == "first\n\nsecond\n\nthird"
    (root / "sub/loop").symlink_to(root)
    assert read(root, text_field="body", tokenizer="chars") == "first\n\nsecond\n\nthird"
    assert "blank.txt" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\r\ntwo\r\ncafé au lait".encode("cp1252"), r"line 3: byte 0xe9 .*UTF-8"),
        ("a.txt", "one\n世".encode()[:-1], "line 2: byte 0xe4"),
        ("a.txt", "one".encode("utf-16")[:-1], "not valid UTF-16"),
        ("a.txt", "one".encode("utf-32"), "UTF-32"),
        ("a.txt", "one".encode("utf-16-le"), "line 1: .*without a byte-order mark"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0", "binary"),
        ("a.txt", b"", "is empty"),
        ("a.txt", codecs.BOM_UTF8 + b"\r\n", "is empty"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"body": "a"}', r"line 1: no field 'text' among \['body'\].*data.text_field"),
        ("a.jsonl", '{"text": null}', "line 1: .* null, not a string"),
        ("a.jsonl", r'{"text": "a\ud83d"}', "line 1: .*surrogate"),
        ("a.json", '[\n{"text": "a"}\n]', "line 1: an array"),
        ("a.jsonl", '"a"', "line 1: .*not a JSON object"),
    ],
)
@pytest.mark.parametrize("tiny_reads", [False, True])
def test_a_bad_file_is_named_with_the_place(tmp_path, monkeypatch, name, content, message, tiny_reads):
    if tiny_reads:
        monkeypatch.setattr(decoding, "_READ_CHARACTERS", 11)
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        text(write(tmp_path / name, content))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": None}, "needs data.path"),
        ({"path": "book.text"}, "does not exist. Did you mean book.txt"),
        ({"path": "*.md"}, "has no files"),
        ({"tokenizer": None}, "data.tokenizer=None must be"),
        ({"block_size": 0}, "data.block_size=0"),
        ({"block_size": 4096}, "data.block_size=4096"),
        ({"val_fraction": 10}, "data.val_fraction=10"),
        ({"val_fraction": 1e-6}, "Raise data.val_fraction"),
        ({"text_field": "body"}, "data.text_field=body has no effect"),
    ],
)
def test_a_bad_key_is_named(tmp_path, monkeypatch, keys, message):
    monkeypatch.chdir(write(tmp_path / "book.txt", PROSE).parent)
    with pytest.raises(UsageError, match=message):
        text(**{"path": "book.txt"} | keys)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text('ab"\\/u{[:\n\t😀é', max_size=300), st.integers(1, 9), st.booleans())
def test_a_json_line_longer_than_one_read_gives_its_field(tmp_path_factory, content, step, ascii_only):
    record = {"meta": [{"text": "no"}], "a": "text", "text": content, "z": content}
    file = write(tmp_path_factory.getbasetemp() / "a.jsonl", (json.dumps(record, ensure_ascii=ascii_only) + "\n") * 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_READ_CHARACTERS", step)
        assert ["".join(found) for found in files.read_documents(file, "text", int)] == [content] * 2


@pytest.mark.parametrize("end", ["", '"', r'\x"}', r'\ud83d and more"}', '"} 1'])
def test_a_bad_json_line_longer_than_one_read_is_named(tmp_path, monkeypatch, end):
    monkeypatch.setattr(decoding, "_READ_CHARACTERS", 7)
    with pytest.raises(UsageError, match="line 2"):
        text(write(tmp_path / "a.jsonl", '{"text": "a"}\n{"text": "' + "b" * 99 + end))


def test_a_repeated_field_is_read_as_json_reads_it_at_any_length(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_READ_CHARACTERS", 7)
    assert read(write(tmp_path / "a.jsonl", '{"text": "' + "b" * 99 + '", "text": "last"}')) == "last"


def test_fingerprints_are_those_that_saved_runs_hold(tmp_path, nanogpt):
    write(tmp_path / "both/a.txt", PROSE)
    write(tmp_path / "both/b.jsonl", '{"text": "a\\r\\nb"}\n{"text": "c"}')
    found = [text(tmp_path / "both"), text(tmp_path / "both", "chars"), tokens(nanogpt)]
    assert [splits.fingerprint for splits in found] == ["5afdc0aa24de5466", "d974e851f893fcc2", "bb20cda2e7fe547f"]


@pytest.mark.parametrize("path", [".", "*", "**/*"])
def test_the_outputs_of_runs_and_sweeps_are_not_data(tmp_path, monkeypatch, path):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "prepared"))
    write(tmp_path / "a.txt", "first")
    write(tmp_path / "notes/config.yaml", "second")  # one such name does not make a run
    assert read(tmp_path / path) == "first\n\nsecond"
    for output in ("x/1/overrides.yaml", "x/1/summary.json", "x/1/media/a.txt", "y/multirun.yaml", "y/0/log.txt"):
        write(tmp_path / output, "output")
    assert read(tmp_path / path) == "first\n\nsecond"


@pytest.mark.parametrize("folder", ["outputs/run", "."])
def test_a_run_on_the_working_directory_resumes(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(write(tmp_path / "a.txt", PROSE).parent)
    run = ["data=text", "data.path=.", "data.block_size=4", "model=mlp", "model.width=4", "resume=auto"]
    assert fit(folder, *run, "train.max_steps=1")["step"] == 1
    assert fit(folder, *run, "train.max_steps=2")["step"] == 2


@pytest.mark.parametrize("fault", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_jobs_share_one_whole_cache_entry_even_without_locks(tmp_path, cache, monkeypatch, fault):
    def no_locks(*_):
        raise OSError(fault, os.strerror(fault))

    if fault:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    prepared, both = [], threading.Barrier(2 if fault else 1)

    def prepare(folder):
        prepared.append(write(folder / "file", "whole"))
        both.wait(timeout=60)
        time.sleep(0.05)

    with ThreadPoolExecutor(2) as pool:
        folders = list(pool.map(lambda _: cached("entry", prepare), range(2)))
    assert [(folder / "file").read_text() for folder in folders] == ["whole"] * 2
    assert len(prepared) == (2 if fault else 1) and not list(cache.glob("*partial*"))
    running = text(write(tmp_path / "a.txt", "a" * 100))
    assert read(write(tmp_path / "a.txt", "changed")) == "changed"
    assert set(ids_of(pickle.loads(pickle.dumps(running.train)))) == {ord("a")}


def test_the_fingerprint_follows_content_and_settings_but_not_the_path(tmp_path):
    file = write(tmp_path / "a.txt", PROSE)
    original = text(file).fingerprint
    assert text(write(tmp_path / "copy.txt", PROSE.replace("\n", "\r\n"))).fingerprint == original
    others = [text(file, "chars"), text(file, block_size=8), text(file, val_fraction=0.2)]
    others.append(text(write(tmp_path / "b.txt", PROSE.replace("left", "went"))))
    assert len({original, *(splits.fingerprint for splits in others)}) == 5


def test_the_cache_is_reused_notices_a_change_and_spares_tokens_in_use(tmp_path, cache, monkeypatch, capfd):
    file = write(tmp_path / "a.txt", "a" * 100)
    running = text(file)
    with monkeypatch.context() as patch:
        patch.setattr(files, "read_pieces", None)
        assert text(file, block_size=8).fingerprint
    before = file.stat()
    for letter in "bcd":
        write(file, letter * 100)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert read(file) == letter * 100
    assert len(list(cache.rglob("tokens.bin"))) == 2
    assert set(ids_of(pickle.loads(pickle.dumps(running.train)))) == {ord("a")}
    assert capfd.readouterr() == ("", "")  # no progress bar off a terminal


@pytest.mark.parametrize(("name", "tokenizer", "lines"), [("a.txt", "chars", 1), ("a.jsonl", "bytes", 60)])
def test_a_giant_file_or_plain_line_is_never_held_in_memory(tmp_path, name, tokenizer, lines):
    file = write(tmp_path / name, (b'{"text": "' + b"some words " * (6_000_000 // lines) + b'"}\n') * lines)
    tracemalloc.start()
    splits = text(file, tokenizer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6
    assert len(splits.train) > 900_000 and len(pickle.dumps(splits.train)) < 1000


def test_reading_all_over_a_large_file_keeps_none_of_it_resident(tmp_path):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(200 << 20)
    dataset = windows.Windows(
        windows.TokenSpan(windows.TokenFiles.whole(tmp_path / "a.bin", "uint8"), range(200 << 20)), 64, pad=False
    )
    before = psutil.Process().memory_info().rss
    indices = np.arange(0, len(dataset), 512)
    dataset.batch(indices, indices)
    assert psutil.Process().memory_info().rss - before < 50e6


def test_python_source_is_the_same_everywhere_and_its_splits_are_alike(tmp_path):
    splits = python_source()
    train, val = (np.bincount(everything(part)[0].flatten(), minlength=256) for part in (splits.train, splits.val))
    assert 2e6 < train.sum() < 10e6
    assert np.abs(train / train.sum() - val / val.sum()).sum() < 0.1
    assert "    def __init__(self" in splits.decode(ids_of(splits.val))
    code = "from trainer.data.text import python_source; print(python_source().fingerprint)"
    other, _ = Forked(["-c", code], {"TRAINER_CACHE": str(tmp_path)}).communicate(timeout=120)
    assert other.strip() == splits.fingerprint


@pytest.fixture
def nanogpt(tmp_path):
    write(tmp_path / "set/train.bin", np.array(random.Random(0).choices(range(5), k=400), np.uint16).tobytes())
    return write(tmp_path / "set/val.bin", np.array([0, 1, 6], np.uint16).tobytes()).parent


def test_tokens_reads_a_nanogpt_folder(nanogpt, tmp_path):
    splits = tokens(nanogpt, block_size=1)
    assert ids_of(splits.train) == np.fromfile(nanogpt / "train.bin", np.uint16).tolist()
    assert ids_of(splits.val) == [0, 1, 6]
    assert splits.sizes["vocab_size"] == 7 and splits.decode is None and "tokenizer" not in splits.inference
    assert tokens(shutil.copytree(nanogpt, tmp_path / "copy"), block_size=1).fingerprint == splits.fingerprint
    assert tokens(nanogpt, vocab_size=64).sizes["vocab_size"] == 64
    assert tokens(nanogpt, val_fraction=0).val is None
    write(nanogpt / "meta.pkl", pickle.dumps({"itos": dict(enumerate("abcdefgh"))}))
    splits = tokens(nanogpt)
    assert splits.sizes["vocab_size"] == 8 and splits.decode([0, 1, 6]) == "abg"
    assert splits.inference["alphabet"] == "abcdefgh"


def llm_c(magic, ids, count=None):
    return np.array([magic, 1, count or len(ids)] + [0] * 253, np.int32).tobytes() + ids.tobytes()


@pytest.mark.parametrize(
    ("magic", "ids", "count"),
    [
        (20240520, np.uint16([7, 8, 9]), 3),
        (20240520, np.uint16([7, 8, 9]), 1000),  # shortened with head -c
        (20240801, np.uint32([7, 128_000, 9]), 3),
        (20250211, np.uint32([7, 128_000, 9]), 3),  # another project's own magic number
    ],
)
def test_tokens_follows_the_header_of_llm_c(tmp_path, magic, ids, count):
    file = write(tmp_path / "a.bin", llm_c(magic, ids, count))
    assert ids_of(tokens(file, block_size=1, val_fraction=0).train) == ids.tolist()


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def as_tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("train.bin"))


IDS = np.random.default_rng(0).integers(0, 50_000, 500, np.uint16)
NOT_IDS = {
    r"\.npy": [saved(lambda file: np.save(file, IDS))],
    r"\.npz": [saved(lambda file: np.savez(file, IDS)), saved(lambda file: np.savez_compressed(file, IDS))],
    r"torch\.save": [saved(lambda file: torch.save(torch.tensor(IDS), file))],
    "pickle": [pickle.dumps(ids, protocol) for ids in (IDS, IDS.tolist(), {"a": IDS}) for protocol in (2, 3, 4, 5)],
    "safetensors": [safetensors.numpy.save({"ids": IDS})],
    "compressed": [module.compress(IDS.tobytes()) for module in (gzip, bz2, lzma)],
    "tar archive": [saved(as_tar)],
    "floating-point": [IDS.astype(dtype).tobytes() for dtype in (np.float32, np.float64)],
    "text, not token ids": [
        PROSE.encode(),
        f"\x1b[32m{PROSE}\0".encode(),
        PROSE.encode("utf-16"),
        " ".join(map(str, IDS)).encode(),
    ],
    "header like llm.c's": [llm_c(20240326, np.zeros(100, np.float32), count=7)],
}


@pytest.mark.parametrize("name", NOT_IDS)
def test_a_file_that_is_not_raw_ids_is_refused_by_name(tmp_path, name):
    for content in NOT_IDS[name]:
        with pytest.raises(UsageError, match=rf"train\.bin .*{name}"):
            tokens(write(tmp_path / "train.bin", content + b" " * (len(content) % 2)))


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_no_first_id_makes_raw_ids_look_like_another_format(tmp_path, dtype):
    starts = [0, 640, 896, 1152, 1408, 19280, 20115, 23106, 35615, 65279, 65534, 65535]  # as signatures begin
    for first in starts:
        ids = np.array([first, *IDS], dtype)
        assert locate_ids(write(tmp_path / "a.bin", ids.tobytes()), dtype) == (dtype, range(len(ids)))


def test_bytes_of_text_are_ids_of_one_byte(tmp_path):
    splits = tokens(write(tmp_path / "a.bin", PROSE), "uint8", block_size=1, val_fraction=0)
    assert bytes(ids_of(splits.train)) == PROSE.encode()


def test_meta_pkl_cannot_run_code(nanogpt, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(nanogpt / "meta.pkl", pickle.dumps({"itos": MakesFolder()}))
    assert tokens(nanogpt).decode is None
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (None, {"path": None}, "needs data.path"),
        (None, {"vocab_size": 6}, "data.vocab_size=6 is too small"),
        (None, {"val_fraction": 0.2}, "no effect"),
        (None, {"dtype": "float32"}, "data.dtype='float32'"),
        (None, {"tokenizer": "chars"}, "meta.pkl"),
        (llm_c(20240801, np.uint32([7, 8, 9])), {}, "train.bin holds uint32 ids and .*val.bin holds uint16"),
        (b"", {}, "train.bin is empty"),
        (b"abc", {}, "train.bin has 3 bytes"),
        (np.arange(999, dtype=np.uint16), {"tokenizer": "bytes"}, "token id 998"),
        (np.arange(0, 128_000, 100, dtype=np.uint32), {}, "wider type"),
        (np.arange(1000, dtype=np.uint16), {"dtype": "uint32", "val_fraction": 0}, "written in"),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)
def test_bad_tokens_are_named(nanogpt, content, keys, message):
    if content is not None:
        write(nanogpt / "train.bin", bytes(content))
    with pytest.raises(UsageError, match=message):
        tokens(**{"path": nanogpt} | keys)
