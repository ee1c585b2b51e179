"""Finds plain text and JSON Lines files, and reads them as documents in pieces of bounded size."""

import codecs
import functools
import glob
import io
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from trainer.data.folders import entries, walk
from trainer.errors import UsageError, suggest

Documents = Iterable[Iterable[str]]  # each one is a series of pieces of text

SEPARATOR = "\n\n"  # between documents
_READ_CHARACTERS = 1 << 20
_SAVE_AS_UTF8 = "Save it as UTF-8, for example with `iconv -f ITS_ENCODING -t UTF-8`."
_ONE_PER_LINE = 'JSON Lines has one object on each line, such as {"text": "..."}.'


def find_files(path: Path) -> list[Path]:
    """The file `path`, or in sorted order the files in that folder or matching that glob."""
    if path.is_file():
        return [path]
    if path.is_dir():
        root, found = path, [Path(entry) for entry in walk(path)]
    elif path.exists():
        raise UsageError(f"data.path={path} is a pipe or a device. Save the text to a file first.")
    else:
        root = next(parent for parent in path.parents if parent.is_dir())
        found = list(_matches(root, path.relative_to(root)))
    files = {file for file in found if not any(part.endswith("~") for part in file.relative_to(root).parts)}
    if not files:
        raise UsageError(f"data.path={path} has no files. Give a text file, a folder of them or a glob.")
    return sorted(files)


def _matches(root: Path, pattern: Path) -> Iterator[Path]:
    if not glob.has_magic(str(pattern)):
        nearest = suggest(pattern.parts[0], (entry.name for entry in root.glob("*")))
        raise UsageError(f"data.path={root / pattern} does not exist.{nearest}")
    listed = functools.cache(lambda folder: {entry.name for entry in entries(root / folder, is_top=not folder.parts)})
    for match in map(Path, glob.glob(str(pattern), root_dir=root, recursive=True)):  # noqa: PTH207
        if all(step.name in listed(step.parent) for step in (match, *match.parents[:-1])):
            file = root / match
            yield from map(Path, walk(file, [root.resolve()])) if file.is_dir() else [file]


def is_json_lines(file: Path) -> bool:
    return file.suffix.lower() in (".jsonl", ".ndjson", ".jsonlines", ".json")


def read_documents(file: Path, text_field: str, advance: Callable[[int], None]) -> Documents:
    """Each document of `file` as pieces of text, which must be used up before the next document."""
    pieces = _decode(file, advance)
    if not is_json_lines(file):
        yield pieces
        return
    lines = (line for piece in pieces for line in piece.removesuffix("\n").split("\n"))
    for number, line in enumerate(lines, 1):
        line = line.lstrip("\ufeff")  # files joined with `cat` keep their byte-order marks
        if line.strip():
            yield [_field(line, text_field, f"{file}, line {number}")]


def _decode(file: Path, advance: Callable[[int], None]) -> Iterator[str]:
    """The file's text without its byte-order mark, and with every line ending as \\n. JSON lines come whole."""
    line, column, position = 1, 1, 0
    try:
        with file.open("rb") as raw:
            is_utf16 = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            stream = io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape")
            while text := stream.read(_READ_CHARACTERS):
                if is_json_lines(file) and not text.endswith("\n"):
                    text += stream.readline()
                _check_text(text, file, line, column)
                advance(raw.tell() - position)
                (line, column), position = _place_after(text, line, column), raw.tell()
                yield text
    except UnicodeDecodeError:
        raise UsageError(f"{file} starts like UTF-16, but is not valid UTF-16. {_SAVE_AS_UTF8}") from None
    except OSError as error:
        raise UsageError(f"Cannot read {file} ({error.strerror}).") from None


def _place_after(text: str, line: int, column: int) -> tuple[int, int]:
    return (line + text.count("\n"), len(text) - text.rindex("\n")) if "\n" in text else (line, column + len(text))


def _check_text(text: str, file: Path, line: int, column: int) -> None:
    if "\0" in text:
        line += text.count("\n", 0, text.index("\0"))
        raise UsageError(
            f"{file}, line {line}: NUL bytes, as in binary data, UTF-32, or UTF-16 without a byte-order mark. "
            "Unpack the file or save it as UTF-8 text without them, leave it out with a glob such as "
            "FOLDER/*.txt, or use data=tokens for token ids."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:  # at a byte that the decoder escaped
        line, column = _place_after(text[: error.start], line, column)
        byte = ord(text[error.start]) & 0xFF
        raise UsageError(
            f"{file}, line {line}: byte 0x{byte:02x} in column {column} is not valid UTF-8. {_SAVE_AS_UTF8}"
        ) from None


def _field(line: str, field: str, place: str) -> str:
    if line.lstrip().startswith("["):
        raise UsageError(f"{place}: an array is not a JSON object. {_ONE_PER_LINE} `jq -c '.[]'` converts it.")
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        detail = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UsageError(f"{place}: not valid JSON ({detail}). {_ONE_PER_LINE}") from None
    if not isinstance(record, dict):
        raise UsageError(f"{place}: {line[:40]!r} is not a JSON object. {_ONE_PER_LINE}")
    if field not in record:
        raise UsageError(
            f"{place}: no field {field!r} among {list(record)[:12]}. "
            "Set data.text_field to the one that holds the text, or correct the line."
        )
    if not isinstance(text := record[field], str):
        raise UsageError(
            f"{place}: the field {field!r} is {json.dumps(text)[:40]}, not a string. "
            "Correct the line, or set data.text_field to another field."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{place}: {text[error.start]!a} is half of a surrogate pair. Remove it.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")  # as in a plain file
