"""The only code that knows where checkpoints lie and in what format.

They are written whole or not at all, and read without running any code. torch is imported only to read or write one.
"""

import pickle
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from trainer.errors import RunError, UsageError
from trainer.files import write_atomically

FORMAT_VERSION = 1


class Damaged(UsageError):
    pass


def has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("checkpoints/*.pt"))


def is_checkpoint(path: Path) -> bool:
    """Whether `path` names one checkpoint, and not a run folder."""
    return path.suffix == ".pt"


def best_checkpoint(folder: Path) -> Path | None:
    path = folder / "checkpoints" / "best.pt"
    return path if path.exists() else None


def tidy(folder: Path, damaged: list[Path]) -> None:
    """Removes what a killed writer left, and sets the `damaged` checkpoints aside."""
    for partial in folder.glob("checkpoints/.*.partial"):
        partial.unlink()
    for path in damaged:
        path.replace(path.with_suffix(".damaged"))


def _step_files(folder: Path) -> list[Path]:
    """Oldest first."""
    files = [path for path in (folder / "checkpoints").glob("step_*.pt") if path.stem[5:].isdigit()]
    return sorted(files, key=lambda path: int(path.stem[5:]))


def load(path: Path, verify: bool = True) -> dict[str, Any]:
    import torch

    try:
        if verify:  # torch writes checksums, but does not look at them
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile("a checksum is wrong")
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=not verify)
    except (FileNotFoundError, PermissionError) as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except pickle.UnpicklingError:
        raise Damaged(f"{path} holds more than tensors and plain values, and loading it could run code.") from None
    except MemoryError:
        raise
    except Exception as error:
        raise Damaged(f"{path} is damaged or is no checkpoint ({str(error).splitlines()[0]}).") from None
    if not isinstance(state, dict):
        raise Damaged(f"{path} is no checkpoint.")
    version = state.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format_version {version}, and this hydra-trainer reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return state


def load_ours(path: Path, verify: bool = True) -> dict[str, Any]:
    state = load(path, verify)
    if not {"format_version", "step", "model", "config", "progress"} <= state.keys():
        raise Damaged(f"{path} is no checkpoint of hydra-trainer. To start from bare weights, use train.init_from.")
    return state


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
            "Restore one from a copy, or remove them to start the run again."
        )
    return None, None, []


class Writer:
    """Writes a run's checkpoints in the background, one at a time, and only then removes old ones."""

    def __init__(self, folder: Path, keep: int | None) -> None:
        self._folder, self._keep = folder, keep
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, state: dict[str, Any], regular: bool, best: bool) -> None:
        """Starts writing `state`, which nothing may change any more, as its step's checkpoint, the best, or both."""
        self.wait()
        names = [name for name, wanted in (("best.pt", best), (f"step_{state['step']:08d}.pt", regular)) if wanted]
        self._writing = self._thread.submit(self._write, {"format_version": FORMAT_VERSION, **state}, names)

    def wait(self) -> None:
        """Returns once the last checkpoint is on disk, or raises what went wrong with it."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, state: dict[str, Any], names: list[str]) -> None:
        import torch

        for name in names:
            path = self._folder / "checkpoints" / name
            try:
                path.parent.mkdir(exist_ok=True)
                with write_atomically(path) as file:
                    torch.save(state, file)
            except (OSError, RuntimeError) as error:
                cause = error if isinstance(error, OSError) else error.__context__ or error
                raise RunError(
                    f"Cannot write {path}: {cause}. The earlier checkpoints are whole: free some disk space and resume."
                ) from None
        if self._keep is not None:
            for old in _step_files(self._folder)[: -self._keep]:
                old.unlink()
