"""A copy of a run folder in any store of fsspec. A checkpoint counts only once the marker, mirror.json, lists it."""

import concurrent.futures
import contextlib
import os
import re
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trainer.config.secrets import redact
from trainer.errors import UsageError
from trainer.storage.run_folder import SHARD_INDEX, RunFolder, step_of

_T = TypeVar("_T")
MARKER = "mirror.json"
_WRITTEN = {*RunFolder.RECORDS, *RunFolder.SUBFOLDERS, RunFolder.ERROR}
_ANSWER_SECONDS = 20


class Unreachable(UsageError):
    """The store does not answer, or refuses."""


class Incomplete(UsageError):
    """A checkpoint in the store lacks a file, or a part of one."""


class Copied(msgspec.Struct):
    """One checkpoint in the store."""

    where: str  # its name there, which is another while it replaces one of the same name
    written: int  # when it was, in nanoseconds, which tells it from another of its name
    sizes: dict[str, int]  # of a folder's files, or under "" of the one file


class Marker(msgspec.Struct):
    run: str  # its id
    checkpoints: dict[str, Copied] = {}
    files: list[str] = []  # all else of the run folder
    writer: str = ""  # the process that has last begun to upload
    folder: str = ""  # from which it does

    @property
    def steps(self) -> list[Path]:
        """The names of the checkpoints of steps, oldest first."""
        return sorted(
            (path for path in map(Path, self.checkpoints) if step_of(path)), key=lambda path: step_of(path) or 0
        )

    @property
    def needed(self) -> list[str]:
        """The best checkpoint and the newest, which comes last: a folder that has it has all."""
        best = [name for name in self.checkpoints if Path(name).stem == "best"]
        return [*best, *(path.name for path in self.steps[-1:])]

    @property
    def newest_step(self) -> int:
        return max((step_of(path) or 0 for path in self.steps), default=0)


def split_url(url: str) -> tuple[str, str | None]:
    """A mirror's URL, and the name of a checkpoint in it if `url` is that of one."""
    match = re.fullmatch(rf"(.+)/{RunFolder.CHECKPOINTS}/((?:step_|best)[^/]*)/?", url)
    return (match[1], match[2]) if match else (url.rstrip("/"), None)


def written_at(checkpoint: Path) -> int:
    return (checkpoint / SHARD_INDEX if checkpoint.is_dir() else checkpoint).stat().st_mtime_ns


class Mirror:
    """The files at a URL. Every error of the store comes as `Unreachable`."""

    def __init__(self, url: str) -> None:
        from fsspec.core import get_filesystem_class, split_protocol

        self.url, self._url = redact(url), url
        protocol = split_protocol(url.rpartition("::")[2])[0] or "file"
        try:
            get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            raise UsageError(
                f"Cannot use {self.url}: {str(error).rstrip('.')}. For s3://, install the s3 extra."
            ) from None
        self._is_local = protocol in ("file", "local")
        self._opened: tuple[Any, str] | None = None

    @property
    def _store(self) -> Any:
        return self._open()[0]

    @property
    def _root(self) -> str:
        return self._open()[1].rstrip("/")

    def _open(self) -> tuple[Any, str]:
        import fsspec

        self._opened = self._opened or fsspec.url_to_fs(self._url, use_listings_cache=False, skip_instance_cache=True)
        return self._opened

    def refuse_if_inside(self, folder: Path) -> None:
        if self._is_local and Path(self._root).resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"checkpoint.mirror={self.url} lies in the run folder. Choose a place outside it.")

    def marker(self) -> Marker | None:
        """None if nothing is mirrored here."""
        with self._asking():
            try:
                content = self._store.cat_file(f"{self._root}/{MARKER}")
            except FileNotFoundError:
                there = self._store.ls(self._root, detail=False) if self._store.isdir(self._root) else []
                if not {path.rstrip("/").rpartition("/")[2] for path in there} & _WRITTEN:
                    return None
                content = b""
        try:
            return msgspec.json.decode(content, type=Marker)
        except msgspec.DecodeError:
            raise UsageError(
                f"{self.url} holds files that a mirror would write over, and no whole {MARKER} that makes them a "
                "run's. Choose another checkpoint.mirror."
            ) from None

    def marker_soon(self) -> Marker | None:
        """The same, but a store that takes long counts as unreachable."""
        try:
            return in_background(self.marker).result(_ANSWER_SECONDS)
        except TimeoutError:
            raise Unreachable(f"{self.url} has not answered in {_ANSWER_SECONDS} seconds.") from None

    def write(self, name: str, content: bytes | Path) -> None:
        """Whole or not at all. An object store does that by itself."""
        with self._asking():
            first = target = f"{self._root}/{name}"
            if not self._is_object_store():
                folder, _, last = target.rpartition("/")
                self._store.makedirs(folder, exist_ok=True)
                first = f"{folder}/.{last}.partial"
            if isinstance(content, Path):
                self._store.put_file(str(content), first)
            else:
                self._store.pipe_file(first, content)
            if first != target:
                if "smb" in self._store.protocol and self._store.exists(target):  # where a move replaces nothing
                    self._store.rm_file(target)
                self._store.mv(first, target)

    def commit(self, marker: Marker) -> None:
        self.write(MARKER, msgspec.json.encode(marker))

    def remove(self, name: str) -> None:
        with self._asking():
            if self._store.isdir(path := f"{self._root}/{name}"):
                self._store.rm(path, recursive=True)
            elif self._store.exists(path):
                self._store.rm_file(path)
            if self._store.exists(path):  # s3fs does not report it
                raise PermissionError(f"it has not deleted {name}")

    def copy(self, source: str, target: str, content: Path) -> None:
        """`content` is the same file here, for a store that cannot copy."""
        try:
            with self._asking(passing=NotImplementedError):
                if not self._is_object_store():
                    self._store.makedirs(f"{self._root}/{target}".rpartition("/")[0], exist_ok=True)
                self._store.cp_file(f"{self._root}/{source}", f"{self._root}/{target}")
        except NotImplementedError:
            self.write(target, content)

    def fetch(self, marker: Marker, folder: Path, checkpoints: list[str], needs_best: bool = True) -> None:
        """Downloads those checkpoints that `folder` lacks, and the other files. The summary comes last."""
        (folder / RunFolder.CHECKPOINTS).mkdir(parents=True, exist_ok=True)
        self._check_names([*marker.files, *checkpoints])
        (folder / RunFolder.ID).write_text(marker.run)
        for name in [name for name in marker.files if name != RunFolder.SUMMARY]:
            self._download(name, folder / name)
        for name in checkpoints:
            copied, path = marker.checkpoints[name], folder / RunFolder.CHECKPOINTS / name
            if not (path.exists() and written_at(path) == copied.written):
                with contextlib.suppress(*() if needs_best or step_of(path) else (Incomplete,)):
                    self.fetch_checkpoint(copied, path)
        with contextlib.suppress(FileNotFoundError):  # the run was killed before its first
            self._download(RunFolder.SUMMARY, folder / RunFolder.SUMMARY)

    def fetch_checkpoint(self, copied: Copied, path: Path) -> None:
        """Downloads it, in place of what is at `path`."""
        self._check_names(list(copied.sizes))
        partial = path.with_name(f".{path.name}.fetched.partial")
        for name, size in copied.sizes.items():
            with contextlib.suppress(FileNotFoundError):
                self._download(f"{RunFolder.CHECKPOINTS}/{copied.where}/{name}".rstrip("/"), partial / name)
            if not (partial / name).exists() or (partial / name).stat().st_size != size:
                shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)
                raise Incomplete(
                    f"{path.name} in {self.url} is damaged. Try again, or give an earlier checkpoint's URL."
                )
            os.utime(partial / name, ns=(copied.written, copied.written))
        if path.is_dir():
            shutil.rmtree(path)
        partial.replace(path)

    def _download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")  # machines may share a cache
        try:
            with self._asking(passing=FileNotFoundError):
                self._store.get_file(f"{self._root}/{name}", str(partial))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _check_names(self, names: list[str]) -> None:
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise UsageError(f"The {MARKER} of {self.url} names files outside the run's folder, so it is not used.")

    def _is_object_store(self) -> bool:
        """Those have no folders, and asking for one would make a bucket."""
        return bool(self._store.async_impl)

    @contextlib.contextmanager
    def _asking(self, passing: Any = ()) -> Iterator[None]:
        try:
            yield
        except passing:
            raise
        except Exception as error:  # each store has its own
            self._opened = None  # its connection may be cut, or its credentials may have been renewed
            raise Unreachable(
                f"Cannot reach {self.url} ({redact(str(error)).rstrip('.') or type(error).__name__})."
            ) from None


def in_background(function: Callable[[], _T]) -> "concurrent.futures.Future[_T]":
    """In a thread that does not keep the process from ending."""
    future: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
