"""All trackers of a run as one."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.config.secrets import redact
from trainer.storage.run_folder import RunFolder
from trainer.tracking.folder import FolderTracker
from trainer.tracking.tracker import RunInfo, Tracker


def _to_all(method: str) -> Callable[..., None]:
    return lambda trackers, *arguments: trackers._tell_all(method, *arguments)


class Trackers(Tracker):
    """Passes everything on to the run folder and to the other trackers. On ranks other than 0 there are none.

    An error of the run folder fails the run. Any other tracker that raises is dropped with a warning.
    `facts` are added to every summary.
    """

    def __init__(
        self, info: RunInfo, recorder: FolderTracker | None, others: Sequence[Any], facts: Mapping[str, Any]
    ) -> None:
        self.folder = RunFolder(info.folder)
        self._recorder, self._others, self._facts, self._say = recorder, list(others), facts, info.say
        self._said: set[str] = set()
        self._passed_over: list[Any] = []

    start, advance, flush = _to_all("start"), _to_all("advance"), _to_all("flush")
    log, log_text, log_image, log_table = map(_to_all, ("log", "log_text", "log_image", "log_table"))

    def update_summary(self, summary: Mapping[str, Any]) -> None:
        self._tell_all("update_summary", self.with_facts(summary))

    def finish(self, summary: Mapping[str, Any], best_checkpoint: Path | None, hurry: bool) -> None:
        self._tell_all("finish", self.with_facts(summary), best_checkpoint, hurry)

    def with_facts(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        return dict(redact({**summary, **self._facts}))

    def write_predictions(self, name: str, tensors: Mapping[str, Any]) -> None:
        if self._recorder is not None:
            self._recorder.write_predictions(name, tensors)

    @contextlib.contextmanager
    def logging_samples(self) -> Iterator[None]:
        """What is logged meanwhile shows the user's data, and goes only to the trackers that take that."""
        self._passed_over = [tracker for tracker in self._others if not getattr(tracker, "takes_samples", True)]
        try:
            yield
        finally:
            self._passed_over = []

    def say(self, text: str) -> None:
        if self._recorder is not None:
            self._say(redact(text))

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def _tell_all(self, method: str, *arguments: Any) -> None:
        if self._recorder is not None:
            getattr(self._recorder, method)(*arguments)
        for tracker in self._others:
            try:
                if hasattr(tracker, method) and tracker not in self._passed_over:
                    getattr(tracker, method)(*arguments)
            except Exception as error:
                self._others = [other for other in self._others if other is not tracker]
                name = f"{type(tracker).__name__}.{method}"
                self.say(f"Warning: {name} failed ({type(error).__name__}: {error}). Training goes on without it.")
