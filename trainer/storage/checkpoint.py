"""Reads a checkpoint, which is a file or for a sharded run a folder, without running any code from it."""

import errno
import pickle
import shutil
import zipfile
from pathlib import Path
from typing import IO, Any

from trainer.config import secrets
from trainer.errors import UsageError
from trainer.files import read_error
from trainer.storage import migrate
from trainer.storage.run_folder import SHARD_INDEX, RunFolder

FORMAT_VERSION = 1
_BEFORE_ZIP = bytes.fromhex("6cfc9c46f9206aa85019")  # near the start of a file in the format of torch 1.5 and older


class Damaged(UsageError):
    """A file whose bytes are provably not those that were written. Nothing else is ever set aside."""


def load(path: Path, verify: bool = True) -> dict[str, Any]:
    """Any dict that `torch.save` wrote. Unless `verify`, tensors are read from the file only when they are used.

    In a sharded checkpoint they always are: `shards.materialize` reads them.
    """
    import torch

    from trainer.storage import legacy_pth

    if path.is_dir():
        return _load_sharded(path, verify)
    is_zip = _check_archive(path, verify)
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=not verify) if is_zip else legacy_pth.load(path)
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
    from trainer.storage import shards

    try:
        (folder / SHARD_INDEX).stat()
        state, tensors = shards.opened(load(folder / SHARD_INDEX, verify), folder)
        checksums = state.pop("checksums", {})
        for name, expected in checksums.items() if verify else ():
            if shards.checksum(folder / Path(name).name) != expected:
                raise Damaged(f"{folder} is damaged: {name} is not the file that was written with it.")
        for tensor in tensors if verify and not checksums else ():
            for piece in tensor.pieces:
                _check_archive(folder, verify, tensor.content(piece))
    except FileNotFoundError as error:
        raise Damaged(f"{folder} is damaged: it lacks {Path(error.filename).name}.") from None
    except OSError as error:
        raise read_error(folder, error) from None
    return state


def load_run_state(path: Path, verify: bool = True) -> dict[str, Any]:
    """A checkpoint of a run, with all of today's keys however old it is."""
    state = load(path, verify)
    if not {"format_version", "step", "model", "config", "progress"} <= state.keys():
        raise UsageError(f"{path} is no checkpoint of hydra-trainer. To start from bare weights, use train.init_from.")
    return migrate.checkpoint(state)


def newest_whole(folder: RunFolder, verify: bool = True) -> tuple[Path | None, dict[str, Any] | None, list[Path]]:
    """The newest checkpoint that loads, its content, and the damaged ones that are newer."""
    damaged: list[Path] = []
    for path in filter(None, reversed([folder.best_checkpoint(), *folder.step_checkpoints()])):
        try:
            return path, load_run_state(path, verify), damaged
        except Damaged:
            damaged.append(path)
    if damaged:
        raise UsageError(
            f"Every checkpoint in {folder.path} is damaged ({', '.join(path.name for path in damaged)}). "
            "Restore one from a copy, or start a new run in another folder."
        )
    return None, None, []


def for_upload(path: Path, folder: Path) -> Path:
    """The checkpoint `path`, or if its config has a URL to cut, a copy of it in `folder`."""
    import torch

    file = path / SHARD_INDEX if path.is_dir() else path
    state = load(file, verify=False)
    private = {key: state[key] for key in ("config", "overrides")}
    if (public := {key: secrets.for_upload(value) for key, value in private.items()}) == private:
        return path
    copy = folder / path.name
    if path.is_dir():
        shutil.copytree(path, copy, dirs_exist_ok=True)
    torch.save(state | public, copy / SHARD_INDEX if path.is_dir() else copy)
    return copy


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
