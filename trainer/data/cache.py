"""The folder of downloads and prepared data, which ranks and parallel jobs share."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from trainer.errors import UsageError
from trainer.files import cache_root


def entry_name(settings: object, files: Iterable[str | Path] = ()) -> str:
    """A name that changes with `settings`, and whenever one of `files` does."""
    digest = hashlib.sha256(json.dumps(settings).encode())
    for file in files:
        digest.update(os.fsencode(file))
        with contextlib.suppress(OSError):  # it is reported when it is read
            stat = Path(file).stat()
            # ctime also moves when a tool puts the old mtime back, as `cp -p` and `rsync -t` do.
            digest.update(f" {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} ".encode())
    return digest.hexdigest()[:24]


def file_lock(path: Path, wait: bool = True) -> FileLock:
    """A lock that dies with its process. Acquiring it raises OSError on a file system without locks."""
    return FileLock(path, blocking=wait, thread_local=False, fallback_to_soft=False)


def cached(name: str, prepare: Callable[[Path], None]) -> Path:
    """The cache's folder `name`, which `prepare(empty_folder)` fills once, however many processes ask."""
    folder = cache_root() / name
    if folder.is_dir():
        return folder
    with contextlib.ExitStack() as cleanup:
        # Without locks each process prepares a copy, and the first to finish wins.
        with contextlib.suppress(OSError):
            cleanup.enter_context(file_lock(folder.with_suffix(".lock")))
            for abandoned in folder.parent.glob(f"{folder.name}.partial*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        if folder.is_dir():
            return folder
        partial = folder.with_suffix(f".partial-{uuid.uuid4().hex}")
        try:
            partial.mkdir(parents=True)
        except OSError as error:
            raise UsageError(
                f"Cannot write to the cache folder {cache_root()} ({error.strerror}). "
                "Set TRAINER_CACHE to a writable folder."
            ) from None
        cleanup.callback(shutil.rmtree, partial, ignore_errors=True)
        prepare(partial)
        for file in filter(Path.is_file, partial.rglob("*")):
            with file.open("rb") as written:
                os.fsync(written.fileno())
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    return folder
