"""Finds the files of a corpus, and reads them as documents."""

import functools
import glob
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainer.data.decoding import Advance, read_pieces
from trainer.data.folders import entries, walk
from trainer.data.rows import has_rows, read_rows
from trainer.errors import UsageError, suggest

Documents = Iterable[Iterable[str]]  # each one is a series of pieces of text

SEPARATOR = "\n\n"  # between documents


def find_files(path: Path, key: str = "data.path") -> list[Path]:
    """The file `path`, or in sorted order the files in that folder or matching that glob."""
    if path.is_file():
        return [path]
    if path.is_dir():
        root, found = path, [Path(entry) for entry in walk(path)]
    elif path.exists():
        raise UsageError(f"{key}={path} is a pipe or a device. Save the text to a file first.")
    else:
        root = next(parent for parent in path.parents if parent.is_dir())
        found = list(_matches(root, path.relative_to(root), key))
    files = {file for file in found if not any(part.endswith("~") for part in file.relative_to(root).parts)}
    if not files:
        raise UsageError(f"{key}={path} has no files. Give a file, a folder of them or a glob.")
    return sorted(files)


def _matches(root: Path, pattern: Path, key: str) -> Iterator[Path]:
    if not glob.has_magic(str(pattern)):
        nearest = suggest(pattern.parts[0], (entry.name for entry in root.glob("*")))
        raise UsageError(f"{key}={root / pattern} does not exist.{nearest}")
    listed = functools.cache(lambda folder: {entry.name for entry in entries(root / folder, is_top=not folder.parts)})
    for match in map(Path, glob.glob(str(pattern), root_dir=root, recursive=True)):  # noqa: PTH207
        if all(step.name in listed(step.parent) for step in (match, *match.parents[:-1])):
            file = root / match
            yield from map(Path, walk(file, [root.resolve()])) if file.is_dir() else [file]


def read_documents(file: Path, text_field: str, advance: Advance) -> Documents:
    """Each document of `file` as pieces of text, which must be used up before the next document."""
    if not has_rows(file):
        return [read_pieces(file, advance)]
    return ([row.text(text_field, "data.text_field")] for row in read_rows(file, advance, [text_field]))
