"""Writes a run's checkpoints in the background, one at a time, and only then removes old ones."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from trainer.files import write_atomically, write_error
from trainer.storage import shards
from trainer.storage.checkpoint import FORMAT_VERSION
from trainer.storage.run_folder import SHARD_INDEX, Retention, RunFolder
from trainer.storage.snapshot import snapshot


class CheckpointWriter:
    """All ranks call `save`. With a process `group`, used for nothing else, each writes its shards; else rank 0."""

    def __init__(
        self,
        folder: RunFolder,
        retention: Retention,
        rank: int,
        group: Any,
        former_best_step: int | None = None,
        on_written: Callable[[Retention], object] | None = None,
    ) -> None:
        """`former_best_step` is that of a best checkpoint by another measure, which is kept beside the new one."""
        self._former_best_step = former_best_step
        self._on_written = on_written
        self._folder, self._retention, self._rank, self._group = folder, retention, rank, group
        self._thread = ThreadPoolExecutor(1)
        if torch.cuda.is_initialized():  # a new thread starts on GPU 0
            self._thread.submit(torch.cuda.set_device, torch.cuda.current_device())
        self._writing: Future[None] | None = None

    def save(self, state: Mapping[str, Any], step_checkpoint: bool, best: bool) -> list[str]:
        """Copies `state`, and starts writing it as its step's checkpoint, the best, or both. Returns what it lacks."""
        if self._rank > 0 and self._group is None:
            return []
        self.wait()  # one copy in memory at a time
        copy, left_out = snapshot({"format_version": FORMAT_VERSION, **state})
        copy |= {"unsaved": [], "left_out": left_out}
        steps = [step for step, wanted in ((None, best), (state["step"], step_checkpoint)) if wanted]
        paths = [self._folder.checkpoint_path(step, is_sharded=self._group is not None) for step in steps]
        self._writing = self._thread.submit(self._write, copy, paths)
        return left_out

    def wait(self) -> None:
        """Returns once the last checkpoint is on disk, or raises what went wrong with it."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, state: dict[str, Any], paths: list[Path]) -> None:
        for path in paths:
            try:
                path.parent.mkdir(exist_ok=True)
                if path.stem == "best" and self._former_best_step is not None and self._rank == 0:
                    self._folder.keep_best(self._former_best_step)
                    self._former_best_step = None
                _write_file(state, path) if self._group is None else self._write_shards(state, path)
            except (OSError, RuntimeError) as error:
                cause = error if isinstance(error, OSError) else error.__context__  # torch wraps a failed write
                raise write_error(path, cause if isinstance(cause, OSError) else OSError(error)) from None
            if self._rank == 0:
                self._folder.remove_superseded(path)
        if self._rank == 0:
            self._folder.prune(retention := self._retention._replace(spared=state["progress"]["finished_at"]))
            if self._on_written is not None:
                self._on_written(retention)

    def _write_shards(self, state: dict[str, Any], path: Path) -> None:
        partial = self._folder.partial_path(path, state["step"])
        if (index := shards.write(state, partial, self._group)) is not None:
            _write_file(index, partial / SHARD_INDEX)
            self._folder.commit_folder(partial, path)


def _write_file(state: dict[str, Any], path: Path) -> None:
    with write_atomically(path) as file:
        torch.save(state, file)
