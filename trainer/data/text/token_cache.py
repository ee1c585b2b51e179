"""Cache entries that are made from files, and made again when those files change."""

import contextlib
import itertools
import json
import shutil
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import Timeout
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from trainer.data.cache import cached, entry_name, file_lock
from trainer.data.decoding import Advance
from trainer.errors import UsageError
from trainer.files import cache_root

TOKENS_FILE = "tokens.bin"
_FORMAT = 4  # raise it when the same input would give other tokens


class Prepared(NamedTuple):
    """An entry of the cache, and what its maker has said of it."""

    folder: Path
    facts: dict[str, Any]

    def file(self, name: str, size: int) -> Path:
        """Returns the path of one of its files, which must have `size` bytes."""
        if not (path := self.folder.absolute() / name).is_file() or path.stat().st_size != size:
            raise UsageError(f"The prepared tokens in {self.folder} are damaged. Delete that folder and run again.")
        return path


def prepared(
    settings: Sequence[str],
    files: Sequence[Path],
    prepare: Callable[[Path, Advance], dict[str, Any]],
    passes: int = 1,
) -> Prepared:
    """The folder that `prepare` filled and the facts that it returned, for `files` as they are now.

    A new entry replaces those with the same `settings`. `prepare` reads the files `passes` times.
    """
    family = f"text/{entry_name(settings)}"

    def fill(folder: Path) -> None:
        _remove_outdated(folder.parent)
        console = Console(stderr=True)
        columns = TextColumn("Preparing tokens"), BarColumn(), DownloadColumn(), TimeRemainingColumn()
        with Progress(*columns, console=console, transient=True, disable=not console.file.isatty()) as bar:
            task = bar.add_task("", total=passes * sum(file.stat().st_size for file in files if file.exists()))
            facts = prepare(folder, lambda count: bar.advance(task, count))
        (folder / "facts.json").write_text(json.dumps(facts))

    try:
        folder = cached(f"{family}/{entry_name(_FORMAT, files)}", fill)
        return Prepared(folder, json.loads((folder / "facts.json").read_text()))
    except OSError as error:
        raise UsageError(
            f"Cannot prepare tokens in {cache_root() / family} ({error.strerror}). "
            "Free some space, delete that folder, or set TRAINER_CACHE to another folder."
        ) from None


def keep_for(user: object, folder: Path) -> None:
    """Keeps an entry from being replaced while `user` lives, since loader workers may open its files again."""
    with contextlib.suppress(OSError):  # the cache is read-only, or has no locks
        for number in itertools.count():
            lock = file_lock(folder / f"user{number}.lock", wait=False)
            with contextlib.suppress(Timeout):
                lock.acquire()
                weakref.finalize(user, lock.release)
                return


def _remove_outdated(family: Path) -> None:
    for entry in family.iterdir():
        if entry.suffix:  # a lock, or an entry that is being prepared
            continue
        with contextlib.suppress(OSError):  # Timeout is one: the entry is in use
            for user in entry.glob("user*.lock"):
                with file_lock(user, wait=False):
                    pass
            shutil.rmtree(entry)
            entry.with_suffix(".lock").unlink()
