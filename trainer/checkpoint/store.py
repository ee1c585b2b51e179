"""The only code that knows where checkpoints lie and in what format.

A checkpoint is a file, or for a sharded run a folder.
They are written whole or not at all, and read without running any code. torch is imported only to read or write one.
"""

import errno
import pickle
import re
import shutil
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from trainer.errors import UsageError
from trainer.files import read_error, sync_folder, write_atomically, write_error

FORMAT_VERSION = 1
_FOLDER = "checkpoints"
_INDEX = "index.pt"  # in a sharded checkpoint
# A folder cannot take another's place in one move, so the old one steps aside first, under the last of these names.
_BEST = ("best.pt", "best", ".best.replaced")
_BEFORE_ZIP = bytes.fromhex("6cfc9c46f9206aa85019")  # near the start of a file in the format of torch 1.5 and older


class Damaged(UsageError):
    """A file whose bytes are provably not those that were written. Nothing else is ever set aside."""


def has_checkpoint(folder: Path) -> bool:
    return bool(_step_files(folder) or best_checkpoint(folder))


def is_checkpoint(path: Path) -> bool:
    """Whether `path` names one checkpoint, and not a run folder."""
    return path.suffix == ".pt" or (path / _INDEX).is_file() or (not path.exists() and path.parent.name == _FOLDER)


def is_run_folder(path: Path) -> bool:
    return path.is_dir() and not (path / _INDEX).is_file()


def run_folder(checkpoint: Path) -> Path | None:
    """The folder of the run that wrote `checkpoint`, if it still lies there."""
    return checkpoint.parent.parent if checkpoint.parent.name == _FOLDER else None


def best_checkpoint(folder: Path) -> Path | None:
    """If a kill has left two, it is the later."""
    found = [path for path in _files(folder) if path.name in _BEST]
    return max(found, key=lambda path: (path.name != _BEST[-1], path.stat().st_mtime_ns), default=None)


def tidy(folder: Path, damaged: list[Path]) -> None:
    """Removes what a killed writer left, and sets the `damaged` checkpoints aside."""
    for path in _files(folder):
        if path.match(".*.partial"):
            _erase(path)
        elif path in damaged:
            _erase(path.with_suffix(".damaged"))
            path.replace(path.with_suffix(".damaged"))
    for aside in [path for path in _files(folder) if path.match(".*.replaced")]:
        path = aside.with_name(aside.stem[1:])
        _remove(aside) if path.exists() or path.with_suffix(".pt").exists() else aside.replace(path)


def load(path: Path, verify: bool = True) -> dict[str, Any]:
    """Any dict that `torch.save` wrote. Unless `verify`, tensors are read from the file only when they are used.

    In a sharded checkpoint they always are: `shards.placed` reads them.
    """
    import torch

    if path.is_dir():
        return _load_sharded(path, verify)
    is_zip = _check_archive(path, verify)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip and not verify)
    except pickle.UnpicklingError:
        raise UsageError(f"{path} holds more than tensors and plain values, and loading it could run code.") from None
    except OSError as error:
        raise read_error(path, error) from None
    except MemoryError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise UsageError(f"Cannot load {path} ({cause}). Try again; if it fails again, move the file away.") from None
    if not isinstance(state, dict):
        raise UsageError(f"{path} is no checkpoint.")
    version = state.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format_version {version}, and this hydra-trainer reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return state


def _load_sharded(folder: Path, verify: bool) -> dict[str, Any]:
    from trainer.checkpoint import shards

    try:
        (folder / _INDEX).stat()
        state, tensors = shards.opened(load(folder / _INDEX, verify), folder)
        for tensor in tensors if verify else ():
            for piece in tensor.contents():
                _check_archive(folder, verify, piece)
    except FileNotFoundError as error:
        raise Damaged(f"{folder} is damaged: it lacks {Path(error.filename).name}.") from None
    except OSError as error:
        raise read_error(folder, error) from None
    return state


def load_ours(path: Path, verify: bool = True) -> dict[str, Any]:
    """A checkpoint of a run, with all of today's keys however old it is."""
    state = load(path, verify)
    if not {"format_version", "step", "model", "config", "progress"} <= state.keys():
        raise UsageError(f"{path} is no checkpoint of hydra-trainer. To start from bare weights, use train.init_from.")
    return _with_later_keys(state)


def newest_whole(folder: Path) -> tuple[Path | None, dict[str, Any] | None, list[Path]]:
    """The newest checkpoint that loads, its content, and the damaged ones that are newer."""
    damaged: list[Path] = []
    for path in filter(None, reversed([best_checkpoint(folder), *_step_files(folder)])):
        try:
            return path, load_ours(path), damaged
        except Damaged:
            damaged.append(path)
    if damaged:
        raise UsageError(
            f"Every checkpoint in {folder} is damaged ({', '.join(path.name for path in damaged)}). "
            "Restore one from a copy, or start a new run in another folder."
        )
    return None, None, []


def _with_later_keys(state: dict[str, Any]) -> dict[str, Any]:
    """Fills in the keys that format 1 has gained since release 0.1."""
    if "inference" not in state:
        # The config names the tokenizer, but the table of `chars` was never saved.
        data = state["config"]["data"]
        target = str(data.get("_target_"))
        named = {"tokenizer": "bytes" if target.endswith(".python_source") else None} | data
        keys = ("tokenizer", "block_size", "image_size") if target.startswith("trainer.") else ()
        state["inference"] = {key: named[key] for key in keys if named.get(key)}
    if "window" not in state:
        # The sums since the last line of metrics had one count, and the loss was summed over the ranks already.
        progress, step = state["progress"], state["step"]
        count, loss_sum, ranks = progress.pop("count"), progress.pop("loss_sum"), progress.pop("metrics")
        sums = {name: sum(rank.get(name, 0.0) for rank in ranks) for own in ranks for name in own} | {"loss": loss_sum}
        state["window"] = [{f"train/{name}": (total, count) for name, total in sums.items() if count}]
        state["tally"] = {"updates": step, **{key: progress.pop(key) for key in ("skipped", "skipped_in_a_row")}}
        state |= {"phases": {}, "hooks": {"names": [], "done": {}, "ranks": [{}]}}
    return state


def _files(folder: Path) -> list[Path]:
    try:
        return list((folder / _FOLDER).iterdir())  # glob would take a folder that it cannot read for an empty one
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise read_error(folder / _FOLDER, error) from None


def _step_files(folder: Path) -> list[Path]:
    """Oldest first."""
    found = (re.fullmatch(r"step_(\d+)(\.pt)?|\.step_(\d+)\.replaced", path.name) for path in _files(folder))
    ordered = sorted((int(match[1] or match[3]), not match[3], match[0]) for match in found if match)
    return [folder / _FOLDER / name for *_, name in ordered]


def _erase(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _remove(checkpoint: Path) -> None:
    """At once, as seen by a run that resumes after a kill."""
    _erase(checkpoint.replace(checkpoint.with_name(".removed.partial")))


def _check_archive(path: Path, verify: bool, content: IO[bytes] | None = None) -> bool:
    """Returns whether the file is a zip archive, whose checksums torch writes but does not look at."""
    try:
        with content or path.open("rb") as file:
            if _BEFORE_ZIP in file.read(32):
                return False
            with zipfile.ZipFile(file) as archive:
                has_checksums = any(entry.CRC for entry in archive.infolist())  # a script can switch them off
                if verify and has_checksums and archive.testzip() is not None:
                    raise zipfile.BadZipFile("a checksum is wrong")
    except MemoryError:
        raise
    except Exception as error:
        for cause in (error, error.__context__):  # zipfile reports some read errors as bad files
            if isinstance(cause, OSError) and cause.errno != errno.EINVAL:  # that is a seek to a damaged offset
                raise read_error(path, cause) from None
        raise Damaged(f"{path} is damaged or is no checkpoint ({error}).") from None
    return True


class Writer:
    """Writes a run's checkpoints in the background, one at a time, and only then removes old ones.

    With a process `group`, which must be its alone, all ranks save together, each its shards. Otherwise one saves.
    """

    def __init__(self, folder: Path, keep: int | None, group: Any = None) -> None:
        self._folder, self._keep, self._group = folder, keep, group
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, state: dict[str, Any], regular: bool, best: bool) -> None:
        """Starts writing `state`, which nothing may change any more, as its step's checkpoint, the best, or both."""
        self.wait()
        names = [name for name, wanted in (("best", best), (f"step_{state['step']:08d}", regular)) if wanted]
        self._writing = self._thread.submit(self._write, {"format_version": FORMAT_VERSION, **state}, names)

    def wait(self) -> None:
        """Returns once the last checkpoint is on disk, or raises what went wrong with it."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, state: dict[str, Any], names: list[str]) -> None:
        is_first = self._group is None or self._group.rank() == 0
        for name in names:
            path = self._folder / _FOLDER / (name if self._group else f"{name}.pt")
            try:
                path.parent.mkdir(exist_ok=True)
                self._write_folder(state, path) if self._group else _write_file(state, path)
            except (OSError, RuntimeError) as error:
                cause = error if isinstance(error, OSError) else error.__context__  # torch wraps a failed write
                raise write_error(path, cause if isinstance(cause, OSError) else OSError(error)) from None
            for other in _files(self._folder) if is_first else ():  # the same checkpoint in its other or earlier form
                if other != path and other.name in (name, f"{name}.pt", f".{name}.replaced"):
                    _remove(other)
        if self._keep is not None and is_first:
            for old in _step_files(self._folder)[: -self._keep]:
                _remove(old)

    def _write_folder(self, state: dict[str, Any], path: Path) -> None:
        from trainer.checkpoint import shards

        partial = path.with_name(f".{path.name}.{state['step']}.partial")
        if (index := shards.write(state, partial, self._group)) is not None:
            _write_file(index, partial / _INDEX)
            if path.exists():
                _erase(replaced := path.with_name(f".{path.name}.replaced"))
                path.replace(replaced)
            partial.replace(path)
            sync_folder(path.parent)


def _write_file(state: dict[str, Any], path: Path) -> None:
    import torch

    with write_atomically(path) as file:
        torch.save(state, file)
