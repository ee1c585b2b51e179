"""What a run leaves behind. To add a tracker of your own, subclass `Tracker`."""

from trainer.tracking.tracker import RunInfo, Tracker

__all__ = ["RunInfo", "Tracker"]
