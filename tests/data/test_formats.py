"""The same documents in every format, written by the libraries that users write them with."""

import bz2
import gzip
import lzma
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from trainer.data.hf.dataset import hf_dataset
from trainer.data.rows import read_rows
from trainer.data.text import text
from trainer.data.text.chat import chat
from trainer.errors import UsageError

DOCUMENTS = ['Zoë said "hello", twice;\n\tand left', '"quoted" first', "", "007", "NA", " 世界 ", "x" * 200_000, "text"]
TABLE = pd.DataFrame({"id": range(len(DOCUMENTS)), "text": DOCUMENTS, "score": 0.5})
CONTENTS = {
    "txt": "\n\n".join(filter(None, DOCUMENTS)),
    "jsonl": TABLE.to_json(orient="records", lines=True),
    "csv": TABLE.to_csv(index=False),
    "tsv": TABLE.to_csv(sep="\t"),
}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path_factory.mktemp("cache")))


def saved(file, content):
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


@pytest.fixture
def plain(tmp_path):
    return text(saved(tmp_path / "plain.txt", CONTENTS["txt"])).fingerprint


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_every_format_gives_the_tokens_of_the_plain_text(tmp_path, plain, compression):
    compress = COMPRESSORS[compression]
    for suffix, content in CONTENTS.items():
        halves = content.encode()[:50], content.encode()[50:]  # as parallel compressors and `cat` leave them
        file = saved(tmp_path / f"a.{suffix}{compression}", b"".join(map(compress, halves)))
        assert text(file).fingerprint == plain, file.name


def test_parquet_gives_the_tokens_of_the_plain_text(tmp_path, plain):
    TABLE.rename(columns={"text": "body"}).to_parquet(tmp_path / "a.parquet", row_group_size=3)
    assert text(tmp_path / "a.parquet", text_field="body").fingerprint == plain
    with pytest.raises(UsageError, match=r"a.parquet, row 1: no field 'text' among \['id', 'body', 'score'\]"):
        text(tmp_path / "a.parquet")


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8-sig"), (";", "utf-8-sig"), ("\t", "utf-16")])
def test_a_csv_as_excel_saves_it_gives_the_same_tokens(tmp_path, plain, separator, encoding):
    content = TABLE.to_csv(index=False, sep=separator, decimal=",", lineterminator="\r\n") + f"{separator * 2}\r\n" * 3
    assert text(saved(tmp_path / "A.CSV", content.encode(encoding))).fingerprint == plain


def test_each_row_knows_where_it_starts(tmp_path):
    rows = read_rows(saved(tmp_path / "a.csv", '\na, b\n1,"x\ny"\n\na, b\n2,z,\n'))
    assert [row[:2] for row in rows] == [
        ({"a": "1", "b": "x\ny"}, f"{tmp_path}/a.csv, line 3"),
        ({"a": "2", "b": "z"}, f"{tmp_path}/a.csv, line 7"),
    ]
    pd.DataFrame({"text": ["a"] * 299 + [None]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(UsageError, match="row 300: the field 'text' is null"):
        text(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,café\n".encode("cp1252"), "line 2: byte 0xe9 .*CSV UTF-8"),
        ("a.csv", "id,text\n1,one, two\n", "line 2: 3 cells, but the first line names 2"),
        ("a.csv", "id,text\n1,one\n2", "line 3: 1 cells"),
        ("a.csv", 'id,text\n1,"one\n2,two\n', "line 2: a quoted cell does not end"),
        ("a.tsv", 'id\ttext\n1\t"one" and two\n', "line 2: a quoted cell"),
        ("a.csv", "Reviews,\nid,text\n1,one\n", "no field 'text' .*first line must name the columns"),
        ("a.csv", "id,texts\n1,one\n", "Did you mean texts"),
        ("a.csv", "text,text\none,two\n", "line 1: 2 columns are named 'text'"),
        ("a.csv", "id,text\n", "is empty"),
        ("a.parquet", "version https://git-lfs", "as Parquet"),
        *((f"a.txt{suffix}", "not compressed", "damaged") for suffix in COMPRESSORS if suffix),
        *((f"a.txt{suffix}", pack(b"ab" * 999)[:-4], "cut short") for suffix, pack in COMPRESSORS.items() if suffix),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        text(saved(tmp_path / name, content))


def test_a_missing_pyarrow_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert text(saved(tmp_path / "a.csv.gz", gzip.compress(CONTENTS["csv"].encode())))
    for name in ("a.parquet", "a.jsonl.zst"):
        with pytest.raises(UsageError, match=f"{name} needs the pyarrow package"):
            text(saved(tmp_path / name, "x"))


def typed_text(option, name, content):
    Path(name).write_text(content)
    splits = option(name, block_size=1, val_fraction=0)
    return splits.decode([splits.train[0][0].item(), *(target.item() for _, target in splits.train)])


@pytest.mark.parametrize("option", [text, hf_dataset])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,text\n1,None\n2,NA\n3,1.50\n"),
        ("a.csv", "id,TEXT\n1,None\n2,NA\n3,1.50\n"),
        ("a.csv", "sep=;\nid,a,b;Text\n1;None\n2;NA\n3;1.50\n"),
        ("a.tsv", 'id\ttext\n1\t"None\n\nNA"\n3\t1.50\n'),
    ],
)
def test_cells_are_read_as_typed(option, name, content):
    assert typed_text(option, name, content) == "None\n\nNA\n\n1.50"


@pytest.mark.parametrize("option", [text, hf_dataset])
@pytest.mark.parametrize("first", ["", "7\t"])
def test_quotes_that_would_join_the_rows_of_a_tsv_are_named(option, first):
    cells = ["text", "one", '"Two, he said', "three", 'a screen of 27"', "five"]
    with pytest.raises(UsageError, match="line 3: a cell starts with a quote that ends in line 5"):
        typed_text(option, "a.tsv", "".join(f"{first}{cell}\n" for cell in cells))


def test_the_case_of_a_chat_header_does_not_matter():
    Path("a.csv").write_text("Prompt,COMPLETION\nWhy?,So.\n")
    assert bytes(chat("a.csv", val_fraction=0).train[0].inputs.tolist()) == b"Why?So.\n"


@pytest.mark.parametrize(("header", "cell"), [("a, b", "x"), ("a,b", " x")])
def test_a_space_after_the_separator_is_text_unless_the_header_has_it_too(tmp_path, header, cell):
    assert [row.fields for row in read_rows(saved(tmp_path / "a.csv", f"{header}\n1, x\n"))] == [{"a": "1", "b": cell}]
