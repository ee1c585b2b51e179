"""Keeps a run's mirror up with its folder, in the background. Training never waits for it."""

import contextlib
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import UsageError
from trainer.storage.mirror import Copied, Marker, Mirror, Unreachable, written_at
from trainer.storage.run_folder import Retention, RunFolder, step_of

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0  # seconds between tries
_LAST_TRIES = 2
_HURRIED_SECONDS = 20


@dataclass
class _Offer:
    """The checkpoints of one moment, as hard links, so that pruning does not take them from under an upload."""

    links: Path
    checkpoints: dict[str, Path]
    summary: bytes | None  # of the same moment, as it must not say more than the checkpoints bear out
    retention: Retention

    @property
    def newest_step(self) -> int:
        return max((step_of(Path(name)) or 0 for name in self.checkpoints), default=0)


def check_owner(mirror: Mirror, marker: Marker | None, folder: RunFolder) -> None:
    known = folder.path / folder.ID
    if marker is not None and (not known.exists() or known.read_text() != marker.run):
        raise UsageError(
            f"checkpoint.mirror={mirror.url} holds another run. Continue that one with resume={mirror.url}, or give "
            "this one another mirror, or null."
        )


class Uploader:
    """Uploads the latest offer. One that a later one overtakes is dropped, and one that fails is tried again."""

    def __init__(self, mirror: Mirror, folder: RunFolder, say: Callable[[str], object]) -> None:
        self._mirror, self._folder, self._say, self._id = mirror, folder, say, folder.own_id()
        self._changed = threading.Condition()
        self._waiting: _Offer | None = None
        self._is_busy = self._is_closed = False
        self._failures, self._error = 0, ""
        self._retention = Retention(None)
        self._mirrored_step = 0
        self._writer = ""  # its name in the marker, once it has put it there
        self._sent: dict[str, tuple[int, int]] = {}  # the other files, with their size and time
        self._arrived: set[tuple[str, int]] = set()  # the files of checkpoints that the marker does not list yet
        self._outdated: set[str] = set()  # places of checkpoints that are still to be deleted
        self._warned_at: int | None = None  # the step
        threading.Thread(target=self._work, daemon=True).start()

    def offer(self, retention: Retention | None = None) -> None:
        """Takes the folder as it is now. No checkpoint may be in the writing meanwhile."""
        self._retention, home = retention or self._retention, self._folder.path / RunFolder.CHECKPOINTS
        home.mkdir(exist_ok=True)
        links, checkpoints = Path(tempfile.mkdtemp(".partial", ".mirror.", home)), {}
        for path in (path for path in home.iterdir() if not path.name.startswith(".") and path.suffix != ".damaged"):
            checkpoints[path.name] = path
            with contextlib.suppress(OSError):  # without hard links, an upload that pruning spoils is tried again
                if path.is_dir():
                    shutil.copytree(path, links / path.name, copy_function=os.link)
                else:
                    os.link(path, links / path.name)
                checkpoints[path.name] = links / path.name
        summary = self._folder.path / RunFolder.SUMMARY
        self._put(_Offer(links, checkpoints, summary.read_bytes() if summary.exists() else None, self._retention))

    def finish(self, hurry: bool) -> None:
        """Waits until the mirror has the folder as it is now, for as long as the store answers. Else says so."""
        self.offer()
        with self._changed:
            failures = self._failures + _LAST_TRIES

            def is_over() -> bool:
                return not (self._waiting or self._is_busy) or self._failures >= failures

            self._is_closed = True
            self._changed.notify_all()
            if not self._changed.wait_for(is_over, 2):
                self._say(f"Waiting for the upload to {self._mirror.url}.")
            self._changed.wait_for(is_over, _HURRIED_SECONDS if hurry else None)
            is_behind = bool(self._waiting or self._is_busy)
        self.close()
        if is_behind:
            steps = [step_of(path) or 0 for path in self._folder.step_checkpoints()]
            has = f"step {self._mirrored_step}" if self._mirrored_step else "no checkpoint that is known here"
            self._say(
                f"Warning: the mirror lacks step {max(steps, default=0)} and the last records; it has {has}. "
                f"{self._error} To upload them, run again with resume={self._folder.path}."
            )

    def close(self) -> None:
        with self._changed:
            self._is_closed, self._id = True, ""
            self._changed.notify_all()
        self._put(None)

    def _put(self, offer: _Offer | None) -> None:
        with self._changed:
            dropped, self._waiting = self._waiting, offer
            self._changed.notify_all()
        if dropped is not None:
            shutil.rmtree(dropped.links, ignore_errors=True)

    def _work(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or not self._id)
                if (offer := self._waiting) is None or not self._id:
                    return
                self._waiting, self._is_busy = None, True
            error = self._try(offer)
            with self._changed:
                self._is_busy, self._failures = False, self._failures + bool(error)
                is_kept = bool(error and self._id) and self._waiting is None
                self._waiting = offer if is_kept else self._waiting
                if not is_kept:
                    shutil.rmtree(offer.links, ignore_errors=True)
                self._changed.notify_all()
                if error:
                    self._changed.wait_for(lambda: self._is_closed, pause)
            if error:
                time.sleep(_FIRST_PAUSE * self._is_closed)
            pause = min(2 * pause, _LONGEST_PAUSE) if error else _FIRST_PAUSE

    def _try(self, offer: _Offer) -> str:
        """Returns what went wrong, if anything."""
        try:
            self._upload(offer)
            error = ""
        except (UsageError, OSError) as failure:
            error = str(failure)
        if error and self._warned_at != offer.newest_step and not self._is_closed:  # once for each checkpoint
            self._say(f"Warning: {error} Training goes on, and the upload will be tried again.")
        elif self._error and not (error or self._is_closed):
            self._say("The mirror has caught up.")
        self._error, self._warned_at = error, offer.newest_step if error else None
        return error

    def _upload(self, offer: _Offer) -> None:
        mirror, marker = self._mirror, self._mirror.marker()
        check_owner(mirror, marker, self._folder)
        if marker is None:
            marker = Marker(self._folder.own_id())
        self._mirrored_step = marker.newest_step
        if self._writer and marker.writer not in (self._writer, ""):
            raise UsageError(
                f"Another process has resumed this run and taken {mirror.url} over, so it is left to that."
            )
        if offer.newest_step < marker.newest_step:
            raise Unreachable(f"{mirror.url} is ahead of this run, at step {marker.newest_step}, and is left as it is.")
        if not (self._writer and marker.writer):
            marker.writer, marker.folder = uuid.uuid4().hex, str(self._folder.path.resolve())
            mirror.commit(marker)
            self._writer = marker.writer
        there = {name: copied.written for name, copied in marker.checkpoints.items()}
        new = [name for name, path in offer.checkpoints.items() if there.get(name) != written_at(path)]
        needed = [name for name in new if step_of(Path(name)) in (None, offer.newest_step)]
        self._send_checkpoints(offer, needed, marker)
        self._send_records(marker)
        self._commit(marker, offer)
        if offer.summary is not None:
            mirror.write(RunFolder.SUMMARY, offer.summary)
        self._mirrored_step = marker.newest_step
        for name in sorted(set(new) - set(needed)):
            if self._waiting is None or offer.retention.spares(Path(name)):  # the others can wait for the next offer
                self._send_checkpoints(offer, [name], marker)
                self._commit(marker, offer)
        self._remove_outdated(marker)

    def _send_checkpoints(self, offer: _Offer, names: list[str], marker: Marker) -> None:
        for name in names:
            path = offer.checkpoints[name]
            files = {file.name: file for file in path.iterdir()} if path.is_dir() else {"": path}
            # Until the marker moves, the one that it lists must stay whole.
            listed = marker.checkpoints.get(name)
            where = f"{name}.next" if listed and listed.where == name else name
            for inner, file in files.items():
                if (key := (_inside(where, inner), written_at(path))) not in self._arrived:
                    self._mirror.write(key[0], file)
                    self._arrived.add(key)
            marker.checkpoints[name] = Copied(
                where, written_at(path), {n: file.stat().st_size for n, file in files.items()}
            )

    def _send_records(self, marker: Marker) -> None:
        """After the checkpoints, so that the metrics reach at least as far."""
        for path in self._records():
            with contextlib.suppress(FileNotFoundError):
                name, stat = path.relative_to(self._folder.path).as_posix(), path.stat()
                if self._sent.get(name) != (stat.st_size, stat.st_mtime_ns):
                    self._mirror.write(name, path.read_bytes() if name == RunFolder.METRICS else path)  # that one grows
                    self._sent[name] = stat.st_size, stat.st_mtime_ns
        marker.files = sorted(name for name in self._sent if (self._folder.path / name).exists())

    def _records(self) -> Iterator[Path]:
        """Of W&B's folder, only what names the run there."""
        for top in self._folder.path.iterdir():
            if top.name not in (RunFolder.CHECKPOINTS, RunFolder.SUMMARY):
                inner = top.glob("*.json" if top.name == RunFolder.WANDB else "**/*") if top.is_dir() else [top]
                yield from (path for path in inner if path.is_file() and path.name[0] != "." and top.name[0] != ".")

    def _commit(self, marker: Marker, offer: _Offer) -> None:
        """Moves the marker. What it no longer lists is removed later."""
        gone = {path.name for path in offer.retention.outdated(marker.steps)}
        by_age = sorted(marker.checkpoints, key=lambda name: marker.checkpoints[name].written)
        latest = {name.removesuffix(".pt"): name for name in by_age}  # a file may have replaced a folder
        gone |= marker.checkpoints.keys() - {*latest.values()}
        self._outdated |= {marker.checkpoints.pop(name).where for name in gone}
        self._mirror.commit(marker)
        self._arrived.clear()
        for name, copied in marker.checkpoints.items():
            path = offer.checkpoints.get(name)
            if copied.where != name and path and written_at(path) == copied.written:
                with contextlib.suppress(Unreachable):  # it takes its own name, now that nothing counts on that
                    self._mirror.remove(_inside(name))
                for inner in copied.sizes:
                    self._mirror.copy(_inside(copied.where, inner), _inside(name, inner), path / inner)
                self._outdated.add(copied.where)
                copied.where = name
                self._mirror.commit(marker)

    def _remove_outdated(self, marker: Marker) -> None:
        """A store that refuses still gets the new checkpoints."""
        self._outdated -= {copied.where for copied in marker.checkpoints.values()}
        try:
            for place in sorted(self._outdated):
                self._mirror.remove(_inside(place))
                self._outdated.remove(place)
        except Unreachable as error:
            self._say(f"Warning: {error} It keeps {len(self._outdated)} old checkpoint(s). Allow deleting there.")


def _inside(checkpoint: str, file: str = "") -> str:
    return f"{RunFolder.CHECKPOINTS}/{checkpoint}/{file}".rstrip("/")
