"""Finds the files of a corpus, and reads them as documents."""

import functools
import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainer.data._checks import check
from trainer.data.decoding import Advance, read_pieces
from trainer.data.folders import entries, walk
from trainer.data.held_out import mentioned_split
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


def training_files(path: Path, val_path: Any, held_out: Iterable[Any], all_files: bool) -> list[Path]:
    """The files of `data.path`, less those of `val_path` and the `held_out` paths. It asks about any named as held out.

    Whoever gives the very same path twice wants to validate on the training data, as in a check that a model can learn.
    """
    is_same = val_path and Path(str(val_path)).expanduser().absolute() == path
    held_out = held_out if is_same else [val_path, *held_out]
    check.flag("all_files", all_files)
    others = [Path(str(other)).expanduser().absolute() for other in held_out if other]
    # A path that names no files is its own set's to report, and may be a name on the Hub.
    others = [other for other in others if other.exists() or glob.has_magic(str(other))]
    taken = {file.resolve() for other in others for file in find_files(other, "the held-out path")}
    if not (files := [file for file in find_files(path) if file.resolve() not in taken]):
        raise UsageError(
            f"Every file of data.path={path} is also in a validation or test set. Give those sets files of their own."
        )
    if not all_files:
        ask_about_names(path, files)
    return files


def ask_about_names(path: Any, files: list[Path]) -> None:
    root = Path(os.path.commonpath(files))
    splits = {file: mentioned_split(file.relative_to(root)) for file in files}
    if len(set(splits.values())) > 1:
        named = [str(file.relative_to(root)) for file, split in splits.items() if split]
        raise UsageError(
            f"data.path={path} has files that are named as held out, and would be trained on: {', '.join(named[:4])}"
            f"{', …' if named[4:] else ''}. Name the training files alone, or give the others as data.val_path and "
            "data.test_path. If all are for training, set data.all_files=true."
        )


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
