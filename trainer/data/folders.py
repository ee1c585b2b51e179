"""Lists the user's files in a folder, without the clutter of operating systems or the outputs of runs."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from trainer.errors import UsageError
from trainer.files import cache_root
from trainer.storage.run_folder import RunFolder

_CLUTTER = {
    *("__macosx", "__pycache__", "thumbs.db", "desktop.ini"),
    *("@eadir", "$recycle.bin", "system volume information", "lost+found"),
}
_RUN_MARKS = {RunFolder.LOCK, RunFolder.OVERRIDES, RunFolder.SUMMARY, RunFolder.METRICS}
_SWEEP_MARK = "multirun.yaml"
_OUTPUTS = {*RunFolder.RECORDS, *RunFolder.SUBFOLDERS, RunFolder.ERROR, _SWEEP_MARK, "optimization_results.yaml"}


def entries(folder: Path, is_top: bool = True) -> list[os.DirEntry[str]]:
    """What is directly in `folder`, in order of name.

    Of a run's or a sweep's folder that is nothing, unless the user named it: then its outputs are left out.
    """
    try:
        with os.scandir(folder) as listing:
            found = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        raise UsageError(f"Cannot list {folder} ({error.strerror}). Check data.path and its permissions.") from None
    names = {entry.name for entry in found}
    holds_outputs = len(names & _RUN_MARKS) >= 2 or _SWEEP_MARK in names
    if not is_top and (holds_outputs or folder.resolve() == cache_root().resolve()):
        return []
    unwanted = _CLUTTER | _OUTPUTS if holds_outputs else _CLUTTER
    return [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in unwanted]


def walk(folder: Path, above: Collection[Path] = ()) -> Iterator[os.DirEntry[str]]:
    """The files and broken links at any depth. `above` holds the real paths of the folders that lead here."""
    if (real := folder.resolve()) in above:  # a link back up the tree
        return
    for entry in entries(folder, is_top=not above):
        if is_folder(entry):
            yield from walk(Path(entry), {*above, real})
        elif entry.is_file() or entry.is_symlink():  # a broken link is reported when it is read
            yield entry


def is_folder(entry: os.DirEntry[str]) -> bool:
    if entry.is_symlink() and not Path(entry).exists():
        if not Path(entry).suffix:  # it may have been a whole class, on a disk that is not mounted
            raise UsageError(f"The link {entry.path} leads nowhere. Repair or remove it.")
        return False
    return entry.is_dir()
