"""TensorBoard as a tracker, through torch's own writer."""

import html
import importlib.util
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from trainer.errors import UsageError
from trainer.storage.run_folder import RunFolder
from trainer.tracking.tracker import RunInfo, Tracker

_EVENT_FILES = "events.out.tfevents."


class TensorBoard(Tracker):
    """Writes event files to `tensorboard/` in the run folder. A resumed run continues its curves, each step once."""

    def __init__(self) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise UsageError(
                "tracker=tensorboard needs the tensorboard package: run `pip install tensorboard`, "
                'or `pip install ".[tensorboard]"` in the checkout.'
            )

    def start(self, run: RunInfo) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._folder = run.folder.absolute() / RunFolder.TENSORBOARD
        self._resumed_at = run.step if run.resumed else None
        # Readers take the files in the order of their names, which tell the time only to the second.
        while any(self._folder.glob(f"{_EVENT_FILES}{int(time.time())}.*")):
            time.sleep(0.05)
        # A new run needs the purge mark too, as readers ignore the first one that they meet.
        self._writer = SummaryWriter(str(self._folder), purge_step=run.step + 1)
        if not (run.resumed and run.step):
            self.log_text(run.step, "config", yaml.safe_dump(dict(run.config), sort_keys=False, allow_unicode=True))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        # An evaluation's line has the time too, which would double the step on that curve.
        names = [name for name in metrics if name != "train_seconds" or "train/loss" in metrics]
        self._retract(step, names)
        for name in names:
            self._writer.add_scalar(name, metrics[name], step)

    def log_text(self, step: int, name: str, text: str) -> None:
        fence = "```" + max(re.findall("`+", text), key=len, default="")  # longer than any inside
        self._log_markdown(step, name, f"{fence}\n{text}\n{fence}")

    def log_image(self, step: int, name: str, image: Any) -> None:
        self._retract(step, [name])
        self._writer.add_image(name, image, step, dataformats="HWC")

    def log_table(self, step: int, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Logs the table as a text. That cannot hold images, so each is logged by itself and named in its cell."""
        lines = ["".join(f"<th>{_escape(column)}</th>" for column in columns)]
        for number, row in enumerate(rows):
            cells = ""
            for column, cell in zip(columns, row, strict=True):
                if getattr(cell, "ndim", 0) == 3:
                    self.log_image(step, tag := f"{name}/{column}/{number}", cell)
                    cell = tag
                cells += f"<td>{_escape(f'{cell:.6g}' if isinstance(cell, float) else cell)}</td>"
            lines.append(cells)
        self._log_markdown(step, name, "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>")

    def flush(self) -> None:
        self._writer.flush()
        with max(self._folder.glob(f"{_EVENT_FILES}*")).open("rb") as file:
            os.fsync(file.fileno())

    def finish(self, summary: Mapping[str, Any], best_checkpoint: Path | None, hurry: bool) -> None:
        self._writer.close()

    def _log_markdown(self, step: int, name: str, source: str) -> None:
        self._retract(step, [f"{name}/text_summary"])
        self._writer.add_text(name, source.encode(errors="replace").decode(), step)

    def _retract(self, step: int, tags: Collection[str]) -> None:
        """Takes back what an earlier attempt logged under `tags` at the checkpoint's own step, such as an evaluation.

        The format can only purge a whole step, so the rest of that step is written again.
        """
        if step != self._resumed_at:
            return
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        self._writer.flush()
        events: list[Any] = []
        for file in sorted(self._folder.glob(f"{_EVENT_FILES}*")):
            for event in LegacyEventFileLoader(str(file)).Load():
                if event.HasField("session_log") and event.step <= step:
                    events.clear()
                elif event.HasField("summary") and event.step == step:
                    events.append(event)
        kept = [event for event in events if event.summary.value[0].tag not in tags]
        if len(kept) < len(events):
            assert self._writer.file_writer is not None
            for event in (Event(step=step, session_log=SessionLog(status=SessionLog.START)), *kept):
                self._writer.file_writer.add_event(event, walltime=event.wall_time or None)


def _escape(value: Any) -> str:
    return "<br>".join(html.escape(str(value)).splitlines())
