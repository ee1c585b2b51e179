"""Reads from a mirror: a copy in the cache, or whole checkpoints in place of damaged ones."""

import contextlib
import hashlib
from pathlib import Path

import filelock

from trainer.errors import UsageError
from trainer.files import cache_root, is_url
from trainer.storage import checkpoint
from trainer.storage.mirror import Marker, Mirror, split_url
from trainer.storage.run_folder import RunFolder
from trainer.storage.uploader import check_owner


def local_copy(source: str | Path, with_checkpoints: bool = True) -> Path:
    """`source`, or for the URL of a mirror or of a checkpoint in one, what it takes of that, in the cache."""
    if not is_url(source):
        return Path(source).expanduser()
    url, name = split_url(str(source))
    marker = existing_marker(mirror := Mirror(url))
    if name is not None and name not in marker.checkpoints:
        raise UsageError(f"{mirror.url} has no whole {name}. It has {', '.join(marker.checkpoints) or 'none'}.")
    folder = cache_root() / "mirrors" / hashlib.sha256(f"{url} {marker.run}".encode()).hexdigest()[:24]
    with one_at_a_time(folder):
        mirror.fetch(marker, folder, [name] if name else marker.needed if with_checkpoints else [])
    return folder if name is None else folder / RunFolder.CHECKPOINTS / name


def replace_damaged(folder: RunFolder, url: str) -> None:
    """Fetches the mirror's checkpoints that the folder does not have whole, newest first, until one is."""
    marker = existing_marker(mirror := Mirror(url))
    check_owner(mirror, marker, folder)
    for name in (path.name for path in reversed(marker.steps)):
        if _is_whole(path := folder.path / RunFolder.CHECKPOINTS / name):
            return
        with contextlib.suppress(UsageError):  # an earlier one may do
            mirror.fetch_checkpoint(marker.checkpoints[name], path)
        if _is_whole(path):
            return


def _is_whole(path: Path) -> bool:
    try:
        return path.exists() and bool(checkpoint.load_run_state(path))
    except checkpoint.Damaged:
        return False


def existing_marker(mirror: Mirror) -> Marker:
    if (marker := mirror.marker_soon()) is None:
        raise UsageError(
            f"{mirror.url} holds no run. Give the checkpoint.mirror of one; a sweep's jobs lie below theirs."
        )
    return marker


def one_at_a_time(folder: Path) -> filelock.BaseFileLock:
    """For separate commands on one machine. The ranks of one run take turns without it."""
    folder.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(folder / ".fetch.lock")
