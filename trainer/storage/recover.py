"""Brings a run back from its mirror, before a command looks at its folder."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import filelock

from trainer.config.layers import Request, Typed, merge
from trainer.config.schema import Config
from trainer.errors import UsageError
from trainer.files import cache_root
from trainer.storage.mirror import Marker, Mirror, Unreachable, is_url, split_url
from trainer.storage.resume import asked_resume
from trainer.storage.run_folder import RunFolder, is_run_folder, step_of
from trainer.storage.stored_config import restored
from trainer.storage.uploader import check_owner


def local_copy(source: str | Path, with_checkpoints: bool = True) -> Path:
    """`source`, or for the URL of a mirror or of a checkpoint in one, what it takes of that, in the cache."""
    if not is_url(source):
        return Path(source).expanduser()
    url, name = split_url(str(source))
    marker = _existing(mirror := Mirror(url))
    if name is not None and name not in marker.checkpoints:
        raise UsageError(f"{mirror.url} has no whole {name}. It has {', '.join(marker.checkpoints) or 'none'}.")
    folder = cache_root() / "mirrors" / hashlib.sha256(f"{url} {marker.run}".encode()).hexdigest()[:24]
    with _one_at_a_time(folder):
        mirror.fetch(marker, folder, [name] if name else _needed(marker) * with_checkpoints)
    return folder if name is None else folder / RunFolder.CHECKPOINTS / name


def with_local_resume(request: Request, resume: Path) -> Request:
    return replace(request, typed=[*request.typed, Typed("resume", str(resume), "")])


def recovered(request: Request, path: Path, config_of: Callable[[Request], Config]) -> Request:
    """The request with a local `resume`, whose folder has caught up with its mirror. `path` is the output folder."""
    resume = asked_resume(request)
    if resume is None:
        return request
    typed = {entry.key: entry.value for entry in request.typed}
    only_reads = merge(request, strict=False).values["dry_run"] or typed.get("eval.only")
    if is_url(resume):
        url, name = split_url(resume)
        if name or only_reads:
            return with_local_resume(request, local_copy(resume))
        mirror = Mirror(url)
        _catch_up(mirror, _existing(mirror), RunFolder(path))
        implied = [] if "checkpoint.mirror" in typed else [Typed("checkpoint.mirror", url, "")]
        return with_local_resume(replace(request, typed=[*implied, *request.typed]), path)
    folder = RunFolder(path if resume == "auto" else Path(resume).expanduser())
    if only_reads or not (resume == "auto" or is_run_folder(folder.path)):
        return request
    stored, typed_url = folder.config(), typed.get("checkpoint.mirror")
    if "checkpoint.mirror" in typed and "${" not in str(typed_url):
        url = typed_url or ""
    elif stored:
        url = restored(stored)["checkpoint"]["mirror"]
    else:
        url = (resume == "auto" and config_of(request).checkpoint.mirror) or ""
    if url:
        try:
            if marker := (mirror := Mirror(url)).marker_soon():
                _catch_up(mirror, marker, folder)
        except Unreachable as error:
            if not folder.has_checkpoint():
                raise UsageError(
                    f"{error} It may hold this run, so try again; to start anew, leave resume out."
                ) from None
    return request


def _catch_up(mirror: Mirror, marker: Marker, folder: RunFolder) -> None:
    with _one_at_a_time(folder.path):
        if folder.holds_run():
            check_owner(mirror, marker, folder)
        own = max((step_of(path) or 0 for path in folder.step_checkpoints()), default=0)
        if own < marker.newest_step or not (folder.path / folder.CONFIG).exists():
            with folder.lock():
                mirror.fetch(marker, folder.path, _needed(marker))


def _needed(marker: Marker) -> list[str]:
    """The best and the newest, which comes last: a folder that has it has all."""
    return [name for name in marker.checkpoints if Path(name).stem == "best"] + [
        path.name for path in marker.steps[-1:]
    ]


def _existing(mirror: Mirror) -> Marker:
    if (marker := mirror.marker_soon()) is None:
        raise UsageError(
            f"{mirror.url} holds no run. Give the checkpoint.mirror of one; a sweep's jobs lie below theirs."
        )
    return marker


def _one_at_a_time(folder: Path) -> filelock.BaseFileLock:
    """The ranks of a launcher all come here, and the first downloads."""
    folder.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(folder / ".fetch.lock")
