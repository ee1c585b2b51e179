"""The run folder, its checkpoints, and what resuming from one may change."""
