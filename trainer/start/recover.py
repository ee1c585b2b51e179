"""Brings a run back from its mirror, before a command looks at its folder."""

from dataclasses import replace
from pathlib import Path

from trainer.config.changes import Changes
from trainer.config.layers import Request, Typed, last_lines
from trainer.config.resolve import resolve
from trainer.config.roles import role_of
from trainer.config.schema import Role
from trainer.config.stored import restored
from trainer.errors import UsageError
from trainer.files import is_url
from trainer.storage.download import existing_marker, local_copy, one_at_a_time
from trainer.storage.mirror import Marker, Mirror, Unreachable, split_url
from trainer.storage.run_folder import RunFolder, is_run_folder, step_of
from trainer.storage.uploader import check_owner


def _with_local_resume(request: Request, resume: Path) -> Request:
    return replace(request, typed=[*request.typed, Typed("resume", str(resume), "")])


def recovered(request: Request, path: Path, writes: bool) -> Request:
    """The request with a local `resume`, whose folder has caught up with its mirror. `path` is the output folder."""
    resume = request.resume
    if resume is None:
        return request
    typed = {entry.key: entry.value for entry in request.typed}
    only_reads = not writes or typed.get("eval.only")
    if is_url(resume):
        url, name = split_url(resume)
        if name or only_reads:
            return _with_local_resume(request, local_copy(resume))
        mirror = Mirror(url)
        _catch_up(mirror, existing_marker(mirror), RunFolder(path))
        implied = [] if "checkpoint.mirror" in typed else [Typed("checkpoint.mirror", url, "")]
        return _with_local_resume(replace(request, typed=[*implied, *request.typed]), path)
    folder = RunFolder(path if resume == "auto" else Path(resume).expanduser())
    if typed.get("eval.only") or not (resume == "auto" or is_run_folder(folder.path)):
        return request
    if own_url := _mirror_of(folder, request):
        try:
            if marker := (mirror := Mirror(own_url)).marker_soon():
                if not folder.holds_run() and marker.folder != str(folder.path.resolve()):
                    _check_is_same_job(mirror, marker, own_url, request)
                if writes:
                    _catch_up(mirror, marker, folder)
                elif _newest_step(folder) < marker.newest_step:
                    return _with_local_resume(request, local_copy(own_url))
        except Unreachable as error:
            if not folder.has_checkpoint():
                raise UsageError(
                    f"{error} It may hold this run, so try again; to start anew, leave resume out."
                ) from None
    return request


def _mirror_of(folder: RunFolder, request: Request) -> str | None:
    """The typed one, or else the run's own. A folder that is gone has that of the command's config."""
    typed = [entry.value for entry in request.typed if entry.key == "checkpoint.mirror"]
    if typed and "${" not in str(typed[-1]):
        return typed[-1]
    if stored := folder.config():
        return restored(stored)["checkpoint"]["mirror"]
    return resolve(request)[0].checkpoint.mirror if request.resume == "auto" else None


def _check_is_same_job(mirror: Mirror, marker: Marker, url: str, request: Request) -> None:
    """A mirror that was written from another folder is this command's only if the command would start that very run."""
    theirs = RunFolder(local_copy(url, with_checkpoints=False))
    if not theirs.config():  # it died before its first upload
        return
    changes = Changes(theirs.config(), resolve(request)[0])
    differing = [key for key, (_, new) in changes.values.items() if new not in (None, "auto")]
    differing += last_lines(theirs.overrides() or []).keys() - last_lines(request.lines).keys()
    for key in differing:
        if not role_of(key).is_bookkeeping and role_of(key) is not Role.EXECUTION:
            raise UsageError(
                f"checkpoint.mirror={mirror.url} holds another run, which has another {key}"
                f"{f' and lived in {marker.folder}' if marker.folder else ''}. Continue that one with "
                f"resume={mirror.url}, or give this one another mirror, or null."
            )


def _newest_step(folder: RunFolder) -> int:
    return max((step_of(path) or 0 for path in folder.step_checkpoints()), default=0)


def _catch_up(mirror: Mirror, marker: Marker, folder: RunFolder) -> None:
    with one_at_a_time(folder.path):
        if folder.holds_run():
            check_owner(mirror, marker, folder)
        if _newest_step(folder) < marker.newest_step or not (folder.path / folder.CONFIG).exists():
            with folder.lock():
                mirror.fetch(marker, folder.path, marker.needed, needs_best=False)
