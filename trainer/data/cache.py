"""The folder of downloads and prepared data, which ranks and parallel jobs share."""

import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from trainer.errors import UsageError


def cache_root() -> Path:
    if named := os.environ.get("TRAINER_CACHE"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hydra-trainer"


def cached(name: str, prepare: Callable[[Path], None]) -> Path:
    """The cache's folder `name`, which `prepare(empty_folder)` fills once, however many processes ask."""
    folder = cache_root() / name
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_name(f"{folder.name}.lock").open("w")
    except OSError as error:
        raise UsageError(
            f"Cannot write to the cache folder {cache_root()} ({error.strerror}). "
            "Set TRAINER_CACHE to a writable folder."
        ) from None
    with lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            partial = folder.with_name(f"{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                prepare(partial)
                for file in filter(Path.is_file, partial.rglob("*")):
                    with file.open("rb") as written:
                        os.fsync(written.fileno())
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
