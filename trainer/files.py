"""Files and folders that are never half there."""

import contextlib
import errno
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import yaml

from trainer.errors import RunError, UsageError

_WRITE_FIXES = {
    errno.ENOSPC: "Free some disk space",
    errno.EDQUOT: "Free some disk space",
    errno.EACCES: "Correct the folder's permissions",
    errno.EPERM: "Correct the folder's permissions",
    errno.EROFS: "Move the run to a disk that can be written",
}


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(re.match(r"[A-Za-z][\w+.:-]*://", text))


def local_path(text: object, key: str) -> Path:
    """A place to write to. `Path` would turn s3://bucket/run into a local folder named `s3:`."""
    if url := re.match(r"([A-Za-z][\w+.-]+):/", str(text)):
        raise UsageError(
            f"{key} is a URL ({url[1]}://…), and must be a local path. Write there, and set checkpoint.mirror or copy "
            "the result."
        )
    return Path(str(text)).expanduser()


def make_unique(path: Path) -> Path:
    """Makes `path`, or `path_2` and so on if another run was quicker."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        candidate = path if number == 1 else path.with_name(f"{path.name}_{number}")
        with contextlib.suppress(FileExistsError):
            candidate.mkdir()
            break
    return candidate


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Makes a new name in the folder outlast a power cut."""
    directory = os.open(path, os.O_RDONLY)
    with contextlib.suppress(OSError):  # some network file systems cannot sync a directory
        os.fsync(directory)
    os.close(directory)


def read_file(path: Path) -> Any:
    """A run's JSON or YAML file, or None if it is missing or damaged."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except (FileNotFoundError, NotADirectoryError, ValueError, yaml.YAMLError):
        return None
    except OSError as error:
        raise read_error(path, error) from None


def read_error(path: Path, error: OSError) -> UsageError:
    """For a file that could not be read, which says nothing of its content."""
    fix = "Correct its permissions" if isinstance(error, PermissionError) else "Check the path and the disk"
    return UsageError(f"Cannot read {path}: {error.strerror or error}. {fix}, and try again.")


def write_error(path: Path, error: OSError) -> RunError:
    """For a run's file that could not be written, with the fix that suits the cause."""
    fix = _WRITE_FIXES.get(error.errno or 0, "Check the folder and its disk")
    return RunError(f"Cannot write {path}: {error.strerror or error}. {fix}, and resume.")


@contextlib.contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from None


def cache_root() -> Path:
    if named := os.environ.get("TRAINER_CACHE"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hydra-trainer"
