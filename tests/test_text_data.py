import codecs
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.data import json_lines, text_files, windows
from trainer.data.text import python_source, text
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
    monkeypatch.setattr(windows, "_MAX_MAPPED_BYTES", 1 << 20 if mapped else 0)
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them_give_the_clean_text(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setattr(text_files, "_READ_BYTES", 3)  # splits characters and CRLF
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
        ("a.txt", "one\r\ntwo\r\ncafé au lait".encode("cp1252"), r"line 3: byte 0xe9 at offset 13 .*UTF-8"),
        ("a.txt", "one\n世".encode()[:-1], "line 2: byte 0xe4"),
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
        monkeypatch.setattr(text_files, "_READ_BYTES", 11)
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
def test_a_streamed_json_line_gives_what_json_does(content, step, ascii_only):
    record = {"meta": [{"text": "no"}], "a": "text", "text": content, "z": content}
    lines = (json.dumps(record, ensure_ascii=ascii_only) + "\n") * 2
    pieces = (lines[start : start + step] for start in range(0, len(lines), step))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_lines, "_LONG_LINE", 20)
        assert ["".join(found) for found in json_lines.json_documents(pieces, "f", "text")] == [content] * 2


@pytest.mark.parametrize("end", ["", '"', r'\x"}', r'\ud83d and more"}', '"} 1', '", "text": "c"}'])
def test_a_bad_streamed_json_line_is_named(tmp_path, monkeypatch, end):
    monkeypatch.setattr(json_lines, "_LONG_LINE", 20)
    monkeypatch.setattr(text_files, "_READ_BYTES", 7)
    with pytest.raises(UsageError, match="line 2"):
        text(write(tmp_path / "a.jsonl", '{"text": "a"}\n{"text": "' + "b" * 99 + end))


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
        patch.setattr(text_files, "_decode", None)
        assert text(file, block_size=8).fingerprint
    before = file.stat()
    for letter in "bcd":
        write(file, letter * 100)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert read(file) == letter * 100
    assert len(list(cache.rglob("tokens.bin"))) == 2
    assert set(ids_of(pickle.loads(pickle.dumps(running.train)))) == {ord("a")}
    assert capfd.readouterr() == ("", "")  # no progress bar off a terminal


@pytest.mark.parametrize(("name", "tokenizer"), [("a.txt", "chars"), ("a.jsonl", "bytes")])
def test_one_giant_line_is_never_held_in_memory(tmp_path, name, tokenizer):
    file = write(tmp_path / name, b'{"text": "' + b"some words " * 6_000_000 + b'"}')
    tracemalloc.start()
    splits = text(file, tokenizer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6
    assert len(splits.train) > 900_000 and len(pickle.dumps(splits.train)) < 1000


def test_reading_all_over_a_large_file_keeps_none_of_it_resident(tmp_path):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(200 << 20)
    dataset = windows.Windows(tmp_path / "a.bin", "uint8", range(200 << 20), 64, pad=False)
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
    other = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"TRAINER_CACHE": tmp_path})
    assert other.decode().strip() == splits.fingerprint


@pytest.fixture
def nanogpt(tmp_path):
    write(tmp_path / "set/train.bin", np.array(random.Random(0).choices(range(5), k=400), np.uint16).tobytes())
    return write(tmp_path / "set/val.bin", np.array([0, 1, 6], np.uint16).tobytes()).parent


def test_tokens_reads_a_nanogpt_folder(nanogpt, tmp_path):
    splits = tokens(nanogpt, block_size=1)
    assert ids_of(splits.train) == np.fromfile(nanogpt / "train.bin", np.uint16).tolist()
    assert ids_of(splits.val) == [0, 1, 6]
    assert splits.sizes["vocab_size"] == 7 and splits.decode is None
    assert tokens(shutil.copytree(nanogpt, tmp_path / "copy"), block_size=1).fingerprint == splits.fingerprint
    assert tokens(nanogpt, vocab_size=64).sizes["vocab_size"] == 64
    assert tokens(nanogpt, val_fraction=0).val is None
    write(nanogpt / "meta.pkl", pickle.dumps({"itos": dict(enumerate("abcdefgh"))}))
    splits = tokens(nanogpt)
    assert splits.sizes["vocab_size"] == 8 and splits.decode([0, 1, 6]) == "abg"


def test_tokens_skips_the_header_of_llm_c(tmp_path):
    header = np.array([20240520, 1, 3] + [0] * 253, np.int32)
    file = write(tmp_path / "a.bin", header.tobytes() + np.array([7, 8, 9], np.uint16).tobytes())
    assert ids_of(tokens(file, block_size=1, val_fraction=0).train) == [7, 8, 9]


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
        (b"", {}, "train.bin is empty"),
        (b"abc", {}, "train.bin has 3 bytes"),
        (np.arange(999, dtype=np.uint16), {"tokenizer": "bytes"}, "token id 998"),
        (np.arange(0, 128_000, 100, dtype=np.uint32), {}, "wider type"),
        (np.arange(1000, dtype=np.uint16), {"dtype": "uint32", "val_fraction": 0}, "written in"),
    ],
)
def test_bad_tokens_are_named(nanogpt, content, keys, message):
    if content is not None:
        write(nanogpt / "train.bin", bytes(content))
    with pytest.raises(UsageError, match=message):
        tokens(**{"path": nanogpt} | keys)
