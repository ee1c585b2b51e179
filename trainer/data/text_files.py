"""Finds text files and reads them as documents, in pieces of bounded size."""

import codecs
import glob
import io
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from trainer.data.json_lines import json_documents
from trainer.errors import UsageError, suggest

_READ_BYTES = 1 << 20
_JUNK = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}
_SAVE_AS_UTF8 = "Save it as UTF-8, for example with `iconv -f ITS_ENCODING -t UTF-8`."


def find_files(path: Path) -> list[Path]:
    """The file `path`, or in sorted order the files in that folder or matching that glob."""
    if path.is_file():
        return [path]
    if path.is_dir():
        files = list(_walk(path))
    elif path.exists():
        raise UsageError(f"data.path={path} is a pipe or a device. Save the text to a file first.")
    else:
        root = next(parent for parent in path.parents if parent.is_dir())
        pattern = path.relative_to(root)
        if not glob.has_magic(str(pattern)):
            nearest = suggest(pattern.parts[0], (entry.name for entry in root.glob("*")))
            raise UsageError(f"data.path={path} does not exist.{nearest}")
        matches = [
            root / match
            for match in glob.glob(str(pattern), root_dir=root, recursive=True)  # noqa: PTH207
            if not any(map(_is_junk, Path(match).parts))
        ]
        files = [file for match in matches for file in (_walk(match) if match.is_dir() else [match])]
    if not files:
        raise UsageError(f"data.path={path} has no files. Give a text file, a folder of them or a glob.")
    return sorted(set(files))


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name.endswith("~") or name.lower() in _JUNK


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # a symbolic link back up the tree
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise UsageError(f"Cannot read the folder {folder} ({error.strerror}).") from None
    for entry in entries:
        if _is_junk(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(Path(entry), (*above, real))
        elif entry.is_file() or entry.is_symlink():  # a broken link is reported when it is read
            yield Path(entry)


def is_json_lines(file: Path) -> bool:
    return file.suffix.lower() in (".jsonl", ".ndjson", ".jsonlines", ".json")


def read_documents(file: Path, text_field: str, advance: Callable[[int], None]) -> Iterator[Iterable[str]]:
    """Each document of `file` as pieces of text, which must be used up before the next document."""
    pieces = _decode(file, advance)
    return json_documents(pieces, file, text_field) if is_json_lines(file) else iter([pieces])


def _decode(file: Path, advance: Callable[[int], None]) -> Iterator[str]:
    """The file's text without its byte-order mark, and with every line ending as \\n."""
    line = 1
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        with file.open("rb") as stream:
            encoding = _skip_byte_order_mark(stream, file)
            decoder = codecs.getincrementaldecoder(encoding)()
            while True:
                data = stream.read(_READ_BYTES)
                advance(len(data))
                try:
                    text = newlines.decode(decoder.decode(data, final=not data), final=not data)
                except UnicodeDecodeError as error:
                    line += newlines.decode(error.object[: error.start].decode(encoding), True).count("\n")
                    offset = stream.tell() - len(error.object) + error.start
                    if encoding == "utf-8" and b"\0" in data:
                        raise _binary(file, line) from None
                    raise UsageError(
                        f"{file}, line {line}: byte 0x{error.object[error.start]:02x} at offset {offset} "
                        f"is not valid {encoding.upper()}. {_SAVE_AS_UTF8}"
                    ) from None
                if "\0" in text:
                    raise _binary(file, line + text.count("\n", 0, text.index("\0")))
                line += text.count("\n")
                yield text
                if not data:
                    return
    except OSError as error:
        raise UsageError(f"Cannot read {file} ({error.strerror}).") from None


def _skip_byte_order_mark(stream: io.BufferedReader, file: Path) -> str:
    """The encoding that the mark stands for."""
    head = stream.peek(4)
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        raise UsageError(f"{file}, line 1: the file is UTF-32. {_SAVE_AS_UTF8}")
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        if head.startswith(mark := "\ufeff".encode(encoding)):
            stream.seek(len(mark))
            return encoding
    return "utf-8"


def _binary(file: Path, line: int) -> UsageError:
    return UsageError(
        f"{file}, line {line}: NUL bytes, as in binary data or in UTF-16 without a byte-order mark. "
        "Unpack the file or save it as UTF-8 text without them, leave it out with a glob such as "
        "FOLDER/*.txt, or use data=tokens for token ids."
    )
