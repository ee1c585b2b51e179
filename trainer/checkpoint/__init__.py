"""Checkpoints: where they lie, what they hold, and what resuming from one may change."""
