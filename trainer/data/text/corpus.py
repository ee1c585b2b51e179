"""The data options that start from text: `text` and `python_source`."""

import hashlib
import logging
import re
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data._checks import check
from trainer.data.decoding import Advance
from trainer.data.rows import has_rows
from trainer.data.text.files import find_files, read_documents
from trainer.data.text.token_cache import TOKENS_FILE, Prepared, keep_for, prepared
from trainer.data.text.tokenizers import Bytes, Characters, Tokenizer, named_tokenizer
from trainer.data.text.windows import check_window_keys, hold_out, window_splits
from trainer.errors import UsageError
from trainer.loading.datasets import Splits

_log = logging.getLogger(__name__)


def text(
    path: str | Path | None = None,
    tokenizer: str = "bytes",
    block_size: int = 64,
    val_fraction: float = 0.1,
    text_field: str = "text",
) -> Splits:
    """A file, folder or glob of plain text, JSON Lines, CSV, TSV or Parquet."""
    if path is None or path == "" or isinstance(path, list | dict):
        raise UsageError(f"data=text needs data.path=FILE, FOLDER or 'GLOB', but data.path is {path!r}.")
    check_window_keys(block_size, val_fraction)
    check.require("tokenizer", tokenizer, bool(tokenizer), "bytes, chars or a Hugging Face name")
    source, field = Path(str(path)).expanduser().absolute(), str(text_field)
    files = find_files(source)
    if field != "text" and not any(map(has_rows, files)):
        raise UsageError(
            f"data.text_field={field} has no effect: {path} has no file named *.jsonl, *.csv, *.tsv or *.parquet. "
            "Rename the files if they are such, or drop the key."
        )
    fixed = None if tokenizer == "chars" else named_tokenizer(str(tokenizer))

    def prepare(folder: Path, advance: Advance) -> dict[str, Any]:
        empty = dict.fromkeys(map(str, files))

        def watched(document: Iterable[str], file: str) -> Iterator[str]:
            for piece in document:
                if piece and not piece.isspace():
                    empty.pop(file, None)
                yield piece

        def documents() -> Iterator[Iterable[str]]:
            for file in files:
                for document in read_documents(file, field, advance):
                    yield watched(document, str(file))

        encoder = fixed or Characters.of(documents())
        facts = write_tokens(folder, encoder.encode(documents()), encoder)
        if len(empty) == len(files):
            others = f", and so are the other {len(files) - 1} files" if files[1:] else ""
            raise UsageError(f"{files[0]} is empty{others}. Set data.path to a file with text in it.")
        alphabet = encoder.alphabet if isinstance(encoder, Characters) else None
        return facts | {"alphabet": alphabet, "empty": list(empty)}

    settings = ["text", str(source), fixed.cache_key if fixed else "chars", field]
    folder, facts = prepared(settings, files, prepare, passes=1 if fixed else 2)
    if empty := facts["empty"]:
        _log.warning("Empty files in data.path (%d): %s", len(empty), ", ".join(empty[:5]))
    name = f"{source.name} ({len(files):,} files, " if files[1:] else f"{files[0].name} ("
    encoder = fixed or Characters(facts["alphabet"])
    return corpus_splits(f"{name}{tokenizer})", Prepared(folder, facts), None, encoder, block_size, val_fraction)


def python_source(block_size: int = 64, val_fraction: float = 0.1) -> Splits:
    """The top-level modules of the running interpreter's standard library, as bytes."""
    check_window_keys(block_size, val_fraction)
    library = Path(sysconfig.get_path("stdlib"))
    local = ("_sysconfigdata", "sitecustomize")  # these describe the machine, not the language
    files = sorted(file for file in library.glob("*.py") if not file.name.startswith(local))
    if not files:
        raise UsageError(f"This Python has no source files in {library}. Use data=text data.path=FILE.")

    def prepare(folder: Path, advance: Advance) -> dict[str, Any]:
        # Whole definitions in a fixed shuffle, so that the held-out end draws on all modules.
        boundary = re.compile(rb"(?<=\n\n)(?=def |class |@)")
        parts = [part for file in files for part in boundary.split(file.read_bytes())]
        source = b"".join(sorted(parts, key=zlib.crc32))
        advance(len(source))
        return write_tokens(folder, [np.frombuffer(source, np.uint8)], Bytes())

    folder, facts = prepared(["python_source", str(library)], files, prepare)
    name = f"Python {sys.version_info.major}.{sys.version_info.minor} library (bytes)"
    return corpus_splits(name, Prepared(folder, facts), None, Bytes(), block_size, val_fraction)


def write_tokens(folder: Path, chunks: Iterable[np.ndarray], tokenizer: Tokenizer) -> dict[str, Any]:
    dtype = np.min_scalar_type(max(tokenizer.vocab_size - 1, 0))
    digest, count = hashlib.sha256(tokenizer.identity.encode()), 0
    with (folder / TOKENS_FILE).open("wb") as file:
        for chunk in chunks:
            data = chunk.astype(dtype, copy=False).data
            file.write(data)
            digest.update(data)
            count += len(chunk)
    return {"dtype": dtype.name, "count": count, "digest": digest.hexdigest()}


def corpus_splits(
    name: str, train: Prepared, val: Prepared | None, tokenizer: Tokenizer, block_size: int, val_fraction: float
) -> Splits:
    """Without `val`, the last `val_fraction` of the tokens are held out."""
    parts = [train, val] if val else [train]
    files = [part.file(TOKENS_FILE, part.facts["count"] * np.dtype(part.facts["dtype"]).itemsize) for part in parts]
    kept, held = hold_out(range(train.facts["count"]), 0 if val else val_fraction)
    held = range(val.facts["count"]) if val else held
    splits = window_splits(
        (files[0], kept),
        None if held is None else (files[-1], held),
        source=name,
        dtype=train.facts["dtype"],
        block_size=block_size,
        vocab_size=tokenizer.vocab_size,
        digest=" ".join(part.facts["digest"] for part in parts),
        tokenizer=tokenizer,
    )
    for part in parts:
        keep_for(splits.train, part.folder)
    return splits
